// Tries an op again when it has run out of memory and the scheduler has made room.
//
// An accelerator's allocator cannot ask for room: it throws, from the middle of a kernel. In the forward the
// recorder catches that, but backward's ops never pass it, and autograd cannot run a node twice. So each of
// torch's ops gets a kernel that keeps its arguments until it is done.
//
//   MmBackward ─► autograd's kernel ─► this one ─► mm: out of memory
//                                      evict   ─► mm
//
// It sits on the key `ADInplaceOrView`, which every thread has switched on, and which autograd switches off
// for the ops inside a kernel. Only ops that write no argument and return no view leave that key free, and
// those are the ones that can be tried again.
#pragma once

#include <ATen/Parallel.h>
#include <torch/library.h>

#include "tensors.h"

namespace recomputed {

class Retry {
 public:
  // `makes_room(name, overload, error)` says whether to try again. Registrations last as long as the process.
  static void install(const py::object& makes_room) {
    makes_room_ = makes_room.inc_ref();
    auto& dispatcher = c10::Dispatcher::singleton();
    auto* library = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    for (const auto& name : dispatcher.getAllOpNames()) {
      auto op = dispatcher.findSchema(name);
      if (op && name.getNamespace() == "aten" && needs_it(*op))
        library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&call>());
    }
  }

 private:
  using Key = c10::DispatchKey;
  static constexpr Key kKey = Key::ADInplaceOrView;
  static inline py::handle makes_room_;

  static bool needs_it(const c10::OperatorHandle& op) {
    auto has = [&](Key key) { return op.hasKernelForDispatchKey(key); };
    // An op that is only a composite reaches this key as its parts.
    const bool has_kernel = has(Key::CPU) || has(Key::CUDA) || has(Key::CompositeExplicitAutograd) ||
                            has(Key::CompositeExplicitAutogradNonFunctional);
    return has_kernel && !has(kKey) && !op.schema().hasAnyAliasInfo();
  }

  static void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    keys = keys & c10::after_ADInplaceOrView_keyset;
    const size_t first = stack->size() - op.schema().arguments().size();
    const c10::SmallVector<c10::IValue, 8> args(stack->begin() + first, stack->end());
    while (true) {
      try {
        return op.redispatchBoxed(keys, stack);
      } catch (const std::exception&) {
        if (!makes_room(op, args)) throw;
      }
      stack->resize(first);
      stack->insert(stack->end(), args.begin(), args.end());
    }
  }

  static bool makes_room(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) {
    // A subclass may have turned the op into a collective. The scheduler's own work does its own retrying.
    // And the thread that started a parallel loop may hold the GIL while it waits for this one.
    bool is_plain = !is_unobserved && !at::in_parallel_region() && Py_IsInitialized();
    for_each_tensor(args,
                    [&](const Tensor& tensor, Place) { is_plain &= !tensor.key_set().has(Key::Python); });
    if (!is_plain) return false;
    py::gil_scoped_acquire gil;
    return makes_room_(op.schema().name(), op.schema().overload_name(), current_error()).cast<bool>();
  }
};
}  // namespace recomputed
