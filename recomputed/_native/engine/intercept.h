// Takes ops and saved tensors on their way to Python, and hands them to the step that they belong to.
//
// A thread with an open block has a dispatch mode on its stack. That is only a switch: it turns on the
// dispatcher's Python key, where each op that the mode has once seen has the kernel below. So code outside a
// block pays nothing, and the kernel gets factories and sparse ops too, and none from inside another kernel.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include "saved.h"

namespace recomputed {

// A block's step. The first tensor that needs a gradient names its device. Until then a large tensor is the
// best guess, because what is made from the inputs alone, as a graph's gathered features are, needs a recipe
// too.
struct Slot : Counted {
  Ref<Step> step;
  bool is_guess = true, is_open = true;
  // Once a second thread has joined the block: Python's lock, by which they take turns.
  py::object turn;

  template <class Work>
  void in_turn(const Work& work) const {
    if (turn) within(turn, work);
    else work();
  }
};

// The C++ side of a `ThreadHooks` of `_step/hooks.py`, which owns it.
class Router : public Counted {
 public:
  Router(py::handle hooks, py::object announced, py::object variable)
      : hooks_(hooks), announced_(std::move(announced)), variable_(std::move(variable)) {
    hooks_type = Py_TYPE(hooks.ptr());
    all()[hooks.ptr()] = this;
  }
  ~Router() override { all().erase(hooks_.ptr()); }

  static inline std::atomic<PyTypeObject*> hooks_type = nullptr;
  // That of the block which has the whole thread.
  Ref<Slot> whole;
  // The others, each with what the context variable holds in the tasks of its block.
  std::vector<std::pair<py::object, Ref<Slot>>> by_context;

  static Router& of(PyObject* hooks) { return *all().at(hooks); }

  Ref<Slot> current_slot() const {
    if (whole) return whole;
    PyObject* raw = nullptr;
    if (PyContextVar_Get(variable_.ptr(), nullptr, &raw)) throw py::error_already_set();
    const auto held = py::reinterpret_steal<py::object>(raw);
    for (const auto& [token, slot] : by_context)
      if (token.is(held) && slot->is_open) return slot;
    if (torch::autograd::get_current_graph_task_id() == -1) return nullptr;
    // Autograd's threads have no context variables.
    const py::object found = hooks_.attr(NAME(current_slot))();
    return found.is_none() ? nullptr : found.cast<Ref<Slot>>();
  }

  // Returns whether a step has taken the op.
  bool call(const Op& op, Stack& stack, Kernel kernel) const {
    bool is_taken = false;
    if (const Ref<Slot> slot = current_slot())
      slot->in_turn([&] {
        const Ref<Step> step = step_for(*slot, torch::jit::last(stack, op.argument_count));
        if ((is_taken = step && !(op.is_view && step->in_ordinary_code()))) step->call(op, stack, kernel);
      });
    return is_taken;
  }

  py::object pack(py::handle object) const {
    const Ref<Slot> slot = current_slot();
    // The thread that waits for this backward may have the turn.
    if (!slot || !slot->turn || torch::autograd::get_current_graph_task_id() != -1)
      return pack(slot.get(), object);
    py::object packed;
    slot->in_turn([&] { packed = pack(slot.get(), object); });
    return packed;
  }

 private:
  Ref<Step> step_for(const Slot& slot, c10::ArrayRef<c10::IValue> args) const {
    if (!slot.is_open) return nullptr;
    if (slot.is_guess && c10::GradMode::is_enabled())
      for_each_tensor(args, [&](const Tensor& tensor, Place) {
        const bool is_large = !slot.step && tensor.has_storage() && size_of(tensor.storage()) > kSmallBytes;
        if (slot.is_guess && (tensor.requires_grad() || is_large)) hooks_.attr("begin_step")(tensor);
      });
    return slot.step;
  }

  // The usual save needs no Python.
  py::object pack(const Slot* slot, py::handle object) const {
    const Tensor& tensor = THPVariable_Unpack(object.ptr());
    const Ref<Step> step = slot && slot->is_open ? slot->step : nullptr;
    if (step && step->device.has(tensor) && !is_true(announced_.attr(NAME(tensors)))) {
      const bool is_weight = is_parameter(tensor) && base_or_self(tensor).is_leaf();
      const py::object attributes =
          is_weight || tensor.requires_grad() ? py::object() : object.attr(NAME(__dict__));
      if (is_weight || (tensor.storage().resizable() && !(attributes && is_true(attributes)))) {
        py::object saved = Saved::pack(*step, tensor);
        if (!saved.is_none()) return Saved::remember(saved, attributes), saved;
        if (is_weight) return Saved::keep_weight(*step, tensor);
      }
    }
    return hooks_.attr(NAME(pack_in_python))(object);
  }

  static ska::flat_hash_map<PyObject*, Router*>& all() {
    static auto* routers = new ska::flat_hash_map<PyObject*, Router*>;
    return *routers;
  }

  const py::handle hooks_;
  const py::object announced_, variable_;
};

inline PyObject* pack_hook(PyObject*, PyObject* const* hooks_and_tensor, Py_ssize_t) {
  return guarded([&] { return Router::of(hooks_and_tensor[0]).pack(hooks_and_tensor[1]); });
}

inline PyObject* unpack_hook(PyObject*, PyObject* packed) {
  return guarded([&] {
    if (Py_TYPE(packed) == Saved::type) return Saved::of(packed).unpack();
    static const py::handle in_python =
        py::object(py::module_::import("recomputed._memory.packed").attr("unpack")).release();
    return in_python(py::handle(packed));
  });
}

class Interceptor : public c10::OperatorKernel {
 public:
  // Returns whether the op now comes here. Registrations last as long as the process, since another thread
  // may be inside one at any time.
  static bool install(const Op& op) {
    static const bool is_listening =
        (new c10::RegistrationHandleRAII(
             c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>())),
         true);
    const auto& name = op.handle.operator_name();
    if (Interceptor* known = find(name)) return known->op_ = &op, is_listening;
    if (op.handle.hasKernelForDispatchKey(kKey)) return false;
    auto kernel = std::unique_ptr<Interceptor>(new Interceptor(op));
    {
      const std::lock_guard guard(mutex_);
      by_name()[name] = kernel.get();
    }
    auto* library =
        new torch::Library(torch::Library::IMPL, std::string(*name.getNamespace()), kKey, __FILE__, __LINE__);
    library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    return true;
  }

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
    const Op* op = op_;
    PyObject* hooks = op ? hooks_for(torch::jit::last(*stack, op->argument_count)) : nullptr;
    if (!hooks) return to_python_.callBoxed(handle, keys, stack);

    const auto mode = Modes::pop_stack();
    auto restore = c10::make_scope_exit([&] { Modes::push_non_infra_mode_onto_stack(mode); });
    auto kernel = [&](bool shows_inner_ops) {
      if (Modes::stack_len() && !shows_inner_ops) return to_python_.callBoxed(handle, keys, stack);
      if (shows_inner_ops) Modes::push_non_infra_mode_onto_stack(mode);
      auto hide = c10::make_scope_exit([&] { shows_inner_ops ? void(Modes::pop_stack()) : void(); });
      handle.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
    };
    // Forward mode is off in a custom Function. There a view may be the only sign that a kernel is about to
    // get the tensor.
    const auto& autograd = c10::AutogradState::get_tls_state();
    if (is_unobserved || (op->is_view && (autograd.get_fw_grad_mode() || autograd.get_inference_mode())))
      return kernel(false);
    {
      const py::gil_scoped_acquire gil;
      const WithoutDynamo uncompiled;
      if (Router::of(hooks).call(*op, *stack, kernel)) return;
    }
    kernel(false);
  }

 private:
  using Modes = c10::impl::TorchDispatchModeTLS;
  static constexpr auto kKey = c10::DispatchKey::Python;

  // A custom op that is defined anew may have another schema, so the mode has to see it again.
  struct Listener : c10::OpRegistrationListener {
    void onOperatorRegistered(const c10::OperatorHandle&) override {}
    void onOperatorDeregistered(const c10::OperatorHandle& handle) override {
      if (Interceptor* known = find(handle.operator_name())) known->op_ = nullptr;
    }
  };

  explicit Interceptor(const Op& op)
      : op_(&op), to_python_(op.handle.getComputedKernelForDispatchKey(kKey)) {}

  static std::unordered_map<c10::OperatorName, Interceptor*>& by_name() {
    static auto* interceptors = new std::unordered_map<c10::OperatorName, Interceptor*>;
    return *interceptors;
  }

  static Interceptor* find(const c10::OperatorName& name) {
    const std::lock_guard guard(mutex_);
    const auto found = by_name().find(name);
    return found == by_name().end() ? nullptr : found->second;
  }

  // Null unless the scheduler's mode is the next to see this op.
  static PyObject* hooks_for(c10::ArrayRef<c10::IValue> args) {
    if (!Modes::stack_len()) return nullptr;
    const auto& mode = Modes::get_stack_at(Modes::stack_len() - 1);
    PyObject* hooks = mode->ptr(&mode->pyinterpreter());
    bool is_ours = Py_TYPE(hooks) == Router::hooks_type;
    // A subclass first turns the op into ops on ordinary tensors, and those come back here.
    for_each_tensor(args, [&](const Tensor& tensor, Place) { is_ours &= !tensor.key_set().has(kKey); });
    return is_ours ? hooks : nullptr;
  }

  static inline std::mutex mutex_;
  std::atomic<const Op*> op_;
  const c10::SafeKernelFunction to_python_;
};
}  // namespace recomputed
