// What a scheduler keeps for one device from step to step, and the lock that guards it.
//
// The training thread, autograd's threads and the worker all come in through `run`, and hold the GIL except
// while a kernel runs. Finalizers use `run_soon`: they fire at any allocation, also in the middle of the
// engine's own work, so they never wait for the lock.
#pragma once

#include <mutex>
#include <set>
#include <thread>

#include "ledger.h"

namespace recomputed {

// The weights that a scheduler has met, by storage. Each has a number that its values' keys start from.
class Weights {
 public:
  struct Entry {
    int64_t number = 0;
    // For each parameter on the storage, by its offset, whether it is freed and gathered between uses.
    std::map<int64_t, bool> is_gathered;
  };

  Entry* find(const Storage& storage) { return entries_.find(storage); }

  Entry& add(const Storage& storage) {
    Entry& entry = entries_[storage];
    if (!entry.number) entry.number = unused_.empty() ? ++count_ : unused_.extract(unused_.begin()).value();
    return entry;
  }

  // A model that is built anew gets the numbers of the old one, and so its plan too.
  void forget_the_dead() {
    size_t alive = 0;
    entries_.for_each([&](const Storage&, const Entry&) { ++alive; });
    if (alive == entries_.size()) return;
    entries_.retain([&](bool is_alive, const Entry& entry) {
      if (!is_alive) unused_.insert(entry.number);
      return is_alive;
    });
  }

  // A further tensor on a weight's memory may have a version counter of its own, as one from `.data` has.
  // Ask when no graph is alive, as that holds views of weights.
  bool have_alias() {
    bool found = false;
    entries_.for_each([&](const Storage& storage, const Entry& entry) {
      // The parameter and `storage` are the other two.
      found |= count_owners(storage) > 2 && !entry.is_gathered.begin()->second;
    });
    return found;
  }

 private:
  StorageMap<Entry> entries_;
  std::set<int64_t> unused_;
  int64_t count_ = 0;
};

class Engine : public Counted {
 public:
  Engine(py::object host, Ref<Limits> limits, std::array<uint64_t, 3> keys)
      : device(host.attr("device"), keys),
        settings(host.attr("settings")),
        table(device, host.attr("streams")),
        ledger(table, host, std::move(limits)) {}

  const Device device;
  Settings settings;
  Table table;
  Ledger ledger;
  Weights weights;

  // What Python has found out about the place in the program that a key stands for. Asking takes a walk up
  // the stack.
  struct Origin {
    uint64_t stack = 0;
    py::object module;
  };
  ska::flat_hash_map<uint64_t, Origin> origins;
  // The keys of the regions that need not be watched. See `spans.h`.
  ska::flat_hash_set<uint64_t> plain_regions;
  // By op and shapes.
  ska::flat_hash_map<uint64_t, double> flops;

  // Rises whenever the program comes back, which tells background work to stop.
  int64_t activity = 0;
  // Rises when all is thrown away. The graphs of earlier steps then raise.
  int64_t generation = 0;
  // Ctrl-C can land in any call of Python, and after that the counts cannot be trusted.
  bool is_interrupted = false;
  // Whether this is a forked child's copy, whose lock and threads belong to the parent.
  bool is_inherited = false;
  // Whether a hook or a Function has ever run a forward inside a backward.
  bool has_saved_in_backward = false;

  // Whether the calling thread is inside `run`.
  bool is_working() const { return owner_ == std::this_thread::get_id(); }

  template <class Work>
  void run(const Work& work) {
    locked([&] {
      if (is_interrupted) ledger.host.attr("raise_interrupted")();
      const Device::Unobserved hidden(device);
      try {
        if (depth_ == 1) run_deferred();
        work();
      } catch (const py::error_already_set& error) {
        is_interrupted |= !error.matches(PyExc_Exception);
        throw;
      }
    });
    if (is_working()) return;
    try_deferred();
    if (!table.events.empty() && !is_true(listeners_.attr(NAME(hooks)))) table.events.clear();
    if (std::exchange(table.has_used_tiers, false) || !table.events.empty())
      ledger.host.attr(NAME(tell))(std::exchange(table.events, {}));
  }

  // For work that only reads, or that repairs.
  template <class Work>
  void locked(const Work& work) {
    if (!is_working() && !mutex_.try_lock()) {
      // Its holder needs the GIL to finish.
      py::gil_scoped_release others_may_run;
      mutex_.lock();
    }
    holding(work);
  }

  // Waits for nothing, and throws nothing.
  void run_soon(std::function<void()> work) {
    if (is_inherited) return;
    deferred_.push_back(std::move(work));
    if (is_working()) return;
    const py::error_scope pending_exception;
    try {
      try_deferred();
    } catch (const std::exception&) {
      listeners_.attr("failures").attr("append")(current_error());
    }
  }

  // Raises what has gone wrong in the background: in a hook, on the worker or in a finalizer.
  void raise_failure() const {
    if (is_true(listeners_.attr(NAME(failures)))) listeners_.attr("raise_failure")();
  }

  // In a forked child. The thread that held the lock, if it was another, is not there to release it.
  void inherit() {
    is_inherited = true;
    if (is_working()) return;
    std::construct_at(&mutex_);
    owner_ = {};
    depth_ = 0;
  }

  void recover() {
    locked([&] {
      ++generation;
      deferred_.clear();
      ledger.clear();
      is_interrupted = false;
    });
  }

  void check_invariants(const std::function<std::vector<Ref<Value>>()>& saved) {
    if (!is_working()) locked([&] { is_interrupted || !deferred_.empty() ? void() : table.check(saved()); });
  }

 private:
  template <class Work>
  void holding(const Work& work) {
    owner_ = std::this_thread::get_id();
    ++depth_;
    auto unlock = c10::make_scope_exit([&] {
      if (--depth_) return;
      owner_ = {};
      mutex_.unlock();
    });
    const WithoutDynamo uncompiled;
    work();
  }

  void try_deferred() {
    if (!deferred_.empty() && !is_interrupted && mutex_.try_lock()) holding([&] { run_deferred(); });
  }

  void run_deferred() {
    while (!deferred_.empty()) {
      const auto work = std::move(deferred_.front());
      deferred_.pop_front();
      // If it throws, the counts are half changed.
      auto give_up = c10::make_scope_exit([&] { is_interrupted = true; });
      work();
      give_up.release();
    }
  }

  const py::object listeners_ = ledger.host.attr("listeners");
  std::mutex mutex_;
  // The GIL guards these.
  std::thread::id owner_;
  int depth_ = 0;
  std::deque<std::function<void()>> deferred_;
};
}  // namespace recomputed
