// Tells Python when an op is about to get a storage that is being watched.
//
// It listens where the profiler does, so it sees ops on every thread, in forward, backward and replays, and
// outside any block. Unlike a dispatch mode, it changes nothing about how they run.
#pragma once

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

  void watch(uintptr_t storage, bool is_watched) {
    std::lock_guard lock(mutex_);
    if (!(watched_[storage] += is_watched ? 1 : -1)) watched_.erase(storage);
  }

  // `listener(name, storages, how many of them are in the first argument)` returns whether the ops that this
  // one calls need not be reported, or `None` if no op of that name ever does. Python keeps it alive.
  void listen(py::handle listener) {
    if (handle_) at::removeCallback(std::exchange(handle_, 0));
    if (listener.is_none()) return;
    listener_ = listener;
    handle_ = at::addGlobalCallback(
        at::RecordFunctionCallback(on_start, on_end).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  }

 private:
  static inline thread_local bool is_covered = false;

  Uses() {
    auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& op) {
    // The thread that started a parallel loop may hold the GIL while it waits for this one.
    if (is_covered || op.isAsync() || at::in_parallel_region() || !instance().report(op)) return nullptr;
    is_covered = true;
    struct Covering : at::ObserverContext {};
    return std::make_unique<Covering>();
  }

  static void on_end(const at::RecordFunction&, at::ObserverContext* covering) {
    if (covering) is_covered = false;
  }

  static int raise_later(void* error) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(error))->restore();
    return -1;
  }

  bool report(const at::RecordFunction& op) {
    std::vector<uintptr_t> found;
    size_t in_first = 0;
    {
      std::lock_guard lock(mutex_);
      for_each_tensor(op.inputs(), [&](const Tensor& tensor, Place place) {
        if (!tensor.has_storage()) return;
        const auto* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
        if (!watched_.count(reinterpret_cast<uintptr_t>(storage))) return;
        found.push_back(reinterpret_cast<uintptr_t>(storage));
        in_first += place.argument == 0;
      });
      if (found.empty() || ignored_.count(op.name())) return false;
    }
    py::gil_scoped_acquire gil;
    py::error_scope pending_exception;
    is_covered = true;
    auto done = c10::make_scope_exit([] { is_covered = false; });
    try {
      py::object answer = listener_(op.name(), found, in_first);
      if (!answer.is_none()) return answer.cast<bool>();
      std::lock_guard lock(mutex_);
      ignored_.insert(op.name());
    } catch (py::error_already_set& error) {
      // torch would swallow it, and it may be Ctrl-C or a signal handler's `SystemExit`.
      Py_AddPendingCall(raise_later, new py::error_already_set(error));
    }
    return false;
  }

  std::mutex mutex_;
  // With how many watch each.
  ska::flat_hash_map<uintptr_t, int> watched_;
  ska::flat_hash_set<std::string> ignored_;
  py::handle listener_;
  at::CallbackHandle handle_ = 0;
};
}  // namespace recomputed
