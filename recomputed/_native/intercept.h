// Takes ops on their way to the scheduler's dispatch mode, and runs them without a call into Python.
//
// The kernel sits on the dispatcher's Python key, so it costs nothing where no mode is active, and sees just
// the ops that the mode would: factories and sparse ops too, and none from inside a kernel.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "packed.h"

namespace recomputed {

// Python keeps both alive for as long as they are set.
inline thread_local PyObject* thread_mode = nullptr;
inline thread_local Run* thread_run = nullptr;

class Interceptor : public c10::OperatorKernel {
 public:
  Interceptor(const Op* op, c10::SafeKernelFunction to_python) : op_(op), to_python_(std::move(to_python)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    if (!(is_ours(handle, *stack) && run(handle, keys, stack))) to_python_.callBoxed(handle, keys, stack);
  }

 private:
  using Modes = c10::impl::TorchDispatchModeTLS;

  static bool is_ours(const c10::OperatorHandle& handle, const Stack& stack) {
    if (!thread_run || thread_run->is_over || !Modes::stack_len()) return false;
    const auto& mode = Modes::get_stack_at(Modes::stack_len() - 1);
    bool is_ours = mode->ptr(&mode->pyinterpreter()) == thread_mode;
    // A subclass first turns the op into ops on ordinary tensors, and those come back here.
    for_each_tensor(
        torch::jit::last(stack, handle.schema().arguments().size()),
        [&](const Tensor& tensor, Place) { is_ours &= !tensor.key_set().has(c10::DispatchKey::Python); });
    return is_ours;
  }

  bool run(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    auto restore =
        c10::make_scope_exit([mode = Modes::pop_stack()] { Modes::push_non_infra_mode_onto_stack(mode); });
    auto kernel = [&] {
      constexpr c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Python);
      if (Modes::stack_len()) to_python_.callBoxed(handle, keys, stack);
      else handle.redispatchBoxed(keys & below, stack);
    };
    const auto& autograd = c10::AutogradState::get_tls_state();
    bool logs_views = thread_run->place && !autograd.get_fw_grad_mode() && !autograd.get_inference_mode();
    if (is_unobserved || (op_->is_view && !logs_views)) return kernel(), true;
    return thread_run->call(*op_, *stack, handle.schema().arguments().size(), kernel);
  }

  const Op* op_;
  c10::SafeKernelFunction to_python_;
};

// A pack outside any region, with no Python on the way. Python does it if this returns `False`.
inline PyObject* pack(PyObject*, PyObject* const* step_and_tensor, Py_ssize_t) {
  return guarded([&]() -> py::object {
    const Tensor& tensor = THPVariable_Unpack(step_and_tensor[1]);
    Run* run = thread_run;
    if (!run || run->is_over || !is_ordinary(tensor, run->config.odd_keys) ||
        tensor.device() != run->config.device)
      return py::bool_(false);
    py::object packed = Packed::result(*run, step_and_tensor[0], run->event(Row::PACK, 0, -1, tensor));
    run->hand_over_if_departed();
    const Tensor base = base_or_self(tensor);
    bool is_weight = packed.ptr() == Py_True && is_parameter(base) && base.is_leaf();
    return is_weight ? Packed::keep(step_and_tensor[0], step_and_tensor[1]) : packed;
  });
}

// Registrations last as long as the process: another thread may be inside one at any time.
inline void intercept(const Op& described) {
  static std::unordered_map<c10::OperatorName, Op*> by_name;
  const auto& name = described.handle.operator_name();
  Op*& op = by_name[name];
  if (op) {
    *op = described;  // A custom op has been defined anew.
  } else {
    op = new Op(described);
    if (!op->handle.hasKernelForDispatchKey(c10::DispatchKey::Python)) {
      auto kernel = std::make_unique<Interceptor>(
          op, op->handle.getComputedKernelForDispatchKey(c10::DispatchKey::Python));
      auto* library = new torch::Library(torch::Library::IMPL, std::string(*name.getNamespace()),
                                         c10::DispatchKey::Python, __FILE__, __LINE__);
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
  }
  ops[op->index] = op;
}
}  // namespace recomputed
