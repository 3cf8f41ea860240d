// What autograd holds in place of a saved tensor. It is written against Python's own interface, because a
// step makes thousands, and pybind11 takes longer over each than all the rest of a pack.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <torch/csrc/DynamicTypes.h>

#include "step.h"

namespace recomputed {

class Saved {
 public:
  static inline PyTypeObject* type = nullptr;

  static void define() {
    static PyMethodDef methods[] = {{"unpack", method<&Saved::unpack>, METH_NOARGS, nullptr},
                                    {"load", method<&Saved::load>, METH_NOARGS, nullptr},
                                    {"is_dropped", method<&Saved::is_dropped>, METH_NOARGS, nullptr},
                                    {}};
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)}, {Py_tp_methods, methods}, {}};
    // Each is Python's header, and then an instance of this class.
    PyType_Spec spec{"recomputed.Saved", sizeof(PyObject) + sizeof(Saved), 0,
                     Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    if (!type) throw py::error_already_set();
  }

  static Saved& of(py::handle object) {
    TORCH_CHECK_TYPE(Py_TYPE(object.ptr()) == type, "This is not one of the scheduler's saved tensors.");
    return *std::launder(reinterpret_cast<Saved*>(object.ptr() + 1));
  }

  // Returns `None` for a tensor that the engine does not take.
  static py::object pack(Step& step, const Tensor& tensor, Policy policy = Policy::NONE,
                         int64_t position = -1) {
    ++step.engine.activity;
    step.engine.raise_failure();
    std::unique_ptr<Save> save;
    step.engine.run([&] { save = step.pack(tensor, policy, position); });
    if (!save) return py::none();
    py::object object = wrap(std::move(save));
    of(object).source_ = tensor.getIntrusivePtr();
    return object;
  }

  static py::object wrap(std::unique_ptr<Save> save) {
    py::object object = allocate(*save->step);
    of(object).save_ = std::move(save);
    return object;
  }

  // For a tensor that needs no gradient, autograd hands on whatever the hook returns. Plain autograd gives
  // the program's own object, or at least its `attributes`.
  static void remember(py::handle object, py::object attributes) {
    of(object).attributes_ = std::move(attributes);
  }

  // A weight goes back as the very object, and is never evicted.
  static py::object keep_weight(Step& step, const Tensor& weight) {
    py::object object = allocate(step);
    of(object).weight_ = weight;
    of(object).weight_version_ = version_of(weight);
    of(object).limits_ = step.ledger.limits;
    return object;
  }

  // Autograd keeps an op's input as the very object, and so follows `tensor.data = other`. Each of those
  // saves gets `replace()` in place of the old memory. `is_input(next_node)` tells them from the saves of a
  // result.
  static void follow_rebinding(const Tensor& tensor, const py::function& is_input,
                               const py::function& replace) {
    std::vector<py::object> found;
    for (Saved* each = newest_; each; each = each->older_)
      if (each->source_._unsafe_get_target() == tensor.unsafeGetTensorImpl()) found.push_back(each->object());
    std::erase_if(found, [&](const py::object& each) { return !is_true(is_input(of(each).next_node_)); });
    const py::object replacement = found.empty() ? py::none() : replace();
    for (const py::object& each : found) of(each).replacement_ = replacement;
  }

  const Save& save() const { return *save_; }

  py::object unpack() {
    if (weight_.defined()) {
      check_version(version_of(weight_), weight_version_, weight_.scalar_type(), weight_.sizes());
      if (weight_.requires_grad()) limits_->note_allocation(size_of(weight_));
      return py::cast(weight_);
    }
    check_version(save_->counter.current_version(), save_->version, save_->geometry.dtype,
                  save_->geometry.sizes);
    py::object tensor = replacement_ ? replacement_.attr("unpack")() : load();
    if (!attributes_) return tensor;
    if (const Tensor own{source_.lock()}; own.defined() && !own.requires_grad()) return py::cast(own);
    if (Asker::current().only_reads) return tensor;
    return py::module_::import("recomputed._step.identity").attr("stand_in")(tensor, attributes_);
  }

  // Like `unpack`, but it may have been written since.
  py::object load() {
    Step& step = *save_->step;
    ++step.engine.activity;
    if (!step.is_valid() || step.engine.is_inherited) throw_python(step.ledger.host.attr("graph_is_gone")());
    step.engine.raise_failure();
    Asker asker = Asker::current();
    static const std::string kCallerKey = "recomputed.caller";
    if (at::impl::ThreadLocalPythonObjects::contains(kCallerKey)) {
      const py::object caller = step.ledger.host.attr(NAME(current_caller))();
      asker.is_awaited = !caller.is_none();
      const BesideProgram beside(asker.is_awaited);
      bool sets_random_state = false;
      if (asker.is_awaited)
        step.engine.run([&] { sets_random_state = step.needs_global_random_state(*save_); });
      // On the loop's own thread, no other task can draw meanwhile.
      if (sets_random_state)
        return caller.attr("call")(
            py::cpp_function([self = object(), asker] { return of(self).fetch(asker); }));
      return py::cast(fetch(asker));
    }
    return py::cast(fetch(asker));
  }

 private:
  explicit Saved(py::object owner) : owner_(std::move(owner)), older_(newest_) {
    if (older_) older_->newer_ = this;
    newest_ = this;
  }

  void unlink() {
    (newer_ ? newer_->older_ : newest_) = older_;
    if (older_) older_->newer_ = newer_;
  }

  static py::object allocate(Step& step) {
    py::object owner = step.keeper();
    PyObject* object = PyObject_New(PyObject, type);
    if (!object) throw py::error_already_set();
    new (object + 1) Saved(std::move(owner));
    return py::reinterpret_steal<py::object>(object);
  }

  static void destroy(PyObject* object) {
    of(object).unlink();
    of(object).~Saved();
    PyObject_Free(object);
    Py_DECREF(type);
  }

  py::object object() { return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(this) - 1); }

  template <py::object (Saved::*member)()>
  static PyObject* method(PyObject* object, PyObject*) {
    return guarded([&] { return (of(object).*member)(); });
  }

  py::object is_dropped() { return py::bool_(save_->tracked->value->is_dropped()); }

  // Autograd makes this check itself only when there are no saved-tensor hooks.
  static void check_version(int64_t version, int64_t expected, c10::ScalarType dtype,
                            c10::IntArrayRef sizes) {
    if (version == expected) return;
    const py::handle torch_dtype = reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype));
    const py::object stale = py::module_::import("recomputed._memory.packed").attr("stale_error");
    throw_python(stale(torch_dtype, py::tuple(py::cast(sizes.vec())), version, expected));
  }

  Tensor fetch(const Asker& asker) const {
    // Autograd refuses a saved tensor that was made in inference mode.
    std::optional<c10::InferenceMode> normal_tensors;
    if (c10::InferenceMode::is_enabled()) normal_tensors.emplace(false);
    Tensor tensor;
    save_->step->engine.run([&] { tensor = save_->step->unpack(*save_, asker); });
    return tensor;
  }

  // Leads to Python's step, which keeps the tiers alive. It has to outlive `save_`.
  const py::object owner_;
  std::unique_ptr<Save> save_;
  Tensor weight_;
  int64_t weight_version_ = 0;
  Ref<Limits> limits_;

  WeakTensor source_{c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>()};
  const uint64_t next_node_ = at::sequence_number::peek();
  py::object replacement_, attributes_;
  // All that are alive are in one list.
  static inline Saved* newest_ = nullptr;
  Saved *older_, *newer_ = nullptr;
};
}  // namespace recomputed
