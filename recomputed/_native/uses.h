// Tells Python when an op is about to get a storage that is being watched, and on request what it has made.
//
// It listens where the profiler does, so it sees ops on every thread, in forward, backward and replays, and
// outside any block. Unlike a dispatch mode, it changes nothing about how they run.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>

#include <mutex>

#include "tensors.h"

namespace recomputed {

class Uses {
 public:
  // Never destroyed: ops outlive static objects.
  static Uses& instance() {
    static Uses* uses = new Uses;
    return *uses;
  }

  // Whether this thread's ops are reported even if they get no watched storage.
  static inline thread_local bool reports_all = false;

  // Whether its ops are the listener's own, so that none is reported.
  static inline thread_local bool is_muted = false;

  void watch(uintptr_t storage, bool is_watched) {
    std::lock_guard lock(mutex_);
    if (!(watched_[storage] += is_watched ? 1 : -1)) watched_.erase(storage);
  }

  bool is_watched(const Storage& storage) {
    std::lock_guard lock(mutex_);
    return watched_.count(address_of(storage));
  }

  // `listener` is the module `uses.py`, or `None`.
  void listen(py::handle listener, bool includes_reads) {
    includes_reads_ = includes_reads;
    if (listener.is_none() == !handle_) return;
    if (handle_) return at::removeCallback(std::exchange(handle_, 0));
    listener_ = listener;
    auto callback = at::RecordFunctionCallback(on_start, on_end).needsInputs(true).needsOutputs(true);
    handle_ = at::addGlobalCallback(callback.scopes({at::RecordScope::FUNCTION}));
  }

 private:
  // As in `uses.py`.
  enum class Interest { NONE, READ, ALWAYS };
  static constexpr int64_t kLargeBytes = 64 << 10;

  // An op that has been reported, and is running.
  struct Call : at::ObserverContext {
    ~Call() override {
      if (!on_results) return;
      py::gil_scoped_acquire gil;
      on_results = {};
    }

    // Whether the ops that it calls need not be reported.
    bool covers = false;
    py::object on_results;
    std::vector<uintptr_t> given;
    // Its large arguments on the host that do not own their memory, as those of a mapped checkpoint do not.
    std::vector<Tensor> borrowed;
  };

  static inline thread_local uint64_t reports_ = 0;

  Uses() {
    auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static uintptr_t address_of(const Storage& storage) { return reinterpret_cast<uintptr_t>(id_of(storage)); }

  static int64_t large_bytes(const Tensor& tensor) {
    if (!tensor.has_storage() || tensor.is_nested() || tensor.key_set().has(c10::DispatchKey::Python))
      return 0;
    return size_of(tensor) >= kLargeBytes ? size_of(tensor) : 0;
  }

  // A guess at what the op will allocate where its result goes.
  static int64_t made_bytes(const at::RecordFunction& op, int64_t largest_input_bytes) {
    const auto inputs = op.inputs();
    if (std::string_view(op.name()) != "aten::_to_copy" || !largest_input_bytes) return largest_input_bytes;
    const Tensor& source = inputs[0].toTensor();
    if (!source.is_cpu() && inputs[3].isDevice() && inputs[3].toDevice().is_cpu()) return 0;
    return source.numel() *
           c10::elementSize(inputs[1].isInt() ? inputs[1].toScalarType() : source.scalar_type());
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& op) {
    // The thread that started a parallel loop may hold the GIL while it waits for this one.
    if (is_covered || is_muted || op.isAsync() || at::in_parallel_region()) return nullptr;
    auto call = instance().report(op);
    is_covered = call && call->covers;
    return call;
  }

  static void on_end(const at::RecordFunction& op, at::ObserverContext* context) {
    if (!context) return;
    Call& call = static_cast<Call&>(*context);
    is_covered = false;
    if (!call.on_results || is_unobserved) return;
    std::vector<Storage> results;
    for_each_tensor(op.outputs(), [&](const Tensor& tensor, Place) {
      if (large_bytes(tensor) && !std::ranges::count(call.given, address_of(storage_of(tensor))))
        results.push_back(storage_of(tensor));
    });
    if (!results.empty() || !call.borrowed.empty())
      in_python([&] { call.on_results(results, call.borrowed); });
  }

  // torch would swallow an exception, and it may be Ctrl-C or a signal handler's `SystemExit`. So Python gets
  // it later. The op runs in any case, and must not find an update unfinished, so `work` has a second try.
  template <class Work>
  static void in_python(const Work& work) {
    py::gil_scoped_acquire gil;
    py::error_scope pending_exception;
    std::unique_ptr<py::error_already_set> first;
    for (int tries = 0; tries < 2; ++tries) {
      try {
        work();
        break;
      } catch (py::error_already_set& error) {
        if (!first) first = std::make_unique<py::error_already_set>(error);
      }
    }
    if (first) Py_AddPendingCall(raise_later, first.release());
  }

  static int raise_later(void* error) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(error))->restore();
    return -1;
  }

  Interest interest_in(const at::RecordFunction& op) {
    const std::string key = std::string(op.name()) + "." + op.overload_name();
    if (std::lock_guard lock(mutex_); interests_.count(key)) return interests_[key];
    Interest interest = Interest::ALWAYS;
    in_python([&] {
      interest = Interest(listener_.attr("interest_in")(op.name(), op.overload_name()).cast<int>());
    });
    std::lock_guard lock(mutex_);
    return interests_[key] = interest;
  }

  std::unique_ptr<Call> report(const at::RecordFunction& op) {
    // Each with the position of its argument.
    std::vector<std::pair<uintptr_t, int>> found;
    {
      std::lock_guard lock(mutex_);
      for_each_tensor(op.inputs(), [&](const Tensor& tensor, Place place) {
        const uintptr_t address = address_of(storage_of(tensor));
        if (watched_.count(address)) found.emplace_back(address, place.argument);
      });
    }
    const bool is_wanted = reports_all && !is_unobserved;
    if (found.empty() && !is_wanted) return nullptr;
    const Interest interest = interest_in(op);
    if (interest == Interest::NONE || (interest == Interest::READ && !includes_reads_ && !is_wanted))
      return nullptr;

    auto call = std::make_unique<Call>();
    int64_t largest_bytes = 0;
    // A subclass goes on to use the tensors that it wraps.
    bool has_subclass = false;
    for_each_tensor(op.inputs(), [&](const Tensor& tensor, Place) {
      call->given.push_back(address_of(storage_of(tensor)));
      has_subclass |= tensor.key_set().has(c10::DispatchKey::Python);
      if (!large_bytes(tensor)) return;
      largest_bytes = std::max(largest_bytes, size_of(tensor));
      if (tensor.is_cpu() && !tensor.storage().resizable() && !is_watched(tensor.storage()))
        call->borrowed.push_back(tensor);
    });
    // Only a factory makes much of nothing.
    if (found.empty() && !largest_bytes && !call->given.empty()) return nullptr;
    const int64_t nbytes = made_bytes(op, largest_bytes);
    // A signal's handler may run meanwhile, and its ops may move what this one is about to get.
    for (uint64_t own = ~reports_; own != reports_;) {
      own = ++reports_;
      in_python([&] {
        const py::tuple answer = listener_.attr(NAME(report))(op.name(), op.overload_name(), found, nbytes);
        call->covers = answer[0].cast<bool>() && !has_subclass;
        call->on_results = unless_none(answer[1]);
      });
    }
    if (!call->on_results) call->borrowed.clear();
    return call;
  }

  std::mutex mutex_;
  // With how many watch each.
  ska::flat_hash_map<uintptr_t, int> watched_;
  ska::flat_hash_map<std::string, Interest> interests_;
  py::handle listener_;
  std::atomic<bool> includes_reads_ = false;
  at::CallbackHandle handle_ = 0;
};
}  // namespace recomputed
