// What autograd holds for a saved tensor. It is written against Python's own interface, because a step makes
// thousands, and pybind11 takes longer over each than all the rest of a pack.
#pragma once

#include <structmember.h>

#include "run.h"

namespace recomputed {

struct Packed {
  PyObject base;
  // It keeps the driver alive.
  PyObject* step;
  // Python's object for it, once Python has taken over.
  PyObject* successor;
  Py_ssize_t index;
  // A weight is not taken. It is kept as plain autograd keeps it, and `index` is then its version.
  PyObject* weight;
  std::shared_ptr<Run> run;

  static inline PyTypeObject* type = nullptr;

  // What `Run::event` returned, for Python: a saved tensor, or else whether the event took place.
  static py::object result(Run& run, py::handle step, std::optional<int64_t> save) {
    if (!save || *save < 0) return py::bool_(save.has_value());
    py::object packed = make(step, *save);
    of(packed.ptr()).run = run.shared_from_this();
    run.saves[*save].packed = packed.ptr();
    return packed;
  }

  static py::object keep(py::handle step, py::handle weight) {
    py::object packed = make(step, version_of(THPVariable_Unpack(weight.ptr())));
    of(packed.ptr()).weight = weight.inc_ref().ptr();
    return packed;
  }

  static void define() {
    static PyMethodDef methods[] = {{"unpack", unpack<true>, METH_NOARGS, nullptr},
                                    {"load", unpack<false>, METH_NOARGS, nullptr},
                                    {"is_dropped", is_dropped, METH_NOARGS, nullptr},
                                    {}};
    static PyMemberDef members[] = {{"index", T_PYSSIZET, offsetof(Packed, index), READONLY, nullptr},
                                    {"successor", T_OBJECT_EX, offsetof(Packed, successor), 0, nullptr},
                                    {}};
    PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                           {Py_tp_methods, methods},
                           {Py_tp_members, members},
                           {}};
    PyType_Spec spec{"recomputed.Packed", sizeof(Packed), 0, Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
    if (!type) throw py::error_already_set();
  }

 private:
  static Packed& of(PyObject* object) { return *reinterpret_cast<Packed*>(object); }

  static py::object make(py::handle step, int64_t index) {
    Packed* self = PyObject_New(Packed, type);
    if (!self) throw py::error_already_set();
    self->step = step.inc_ref().ptr();
    self->successor = py::none().release().ptr();
    self->index = index;
    self->weight = nullptr;
    new (&self->run) std::shared_ptr<Run>();
    return py::reinterpret_steal<py::object>(&self->base);
  }

  static void destroy(PyObject* object) {
    Packed& self = of(object);
    if (self.run) self.run->release(self.index);
    Py_XDECREF(self.weight);
    Py_DECREF(self.successor);
    self.run.~shared_ptr();
    Py_DECREF(self.step);
    PyObject_Free(object);
    Py_DECREF(type);
  }

  template <bool checks_version>
  static PyObject* unpack(PyObject* object, PyObject*) {
    return guarded([&self = of(object)] {
      if (self.weight) {
        if (version_of(THPVariable_Unpack(self.weight)) != self.index)
          py::module_::import("recomputed._memory.packed")
              .attr("check_version")(py::handle(self.weight), self.index);
        return py::reinterpret_borrow<py::object>(self.weight);
      }
      if (!self.run->is_over)
        if (Tensor tensor = self.run->unpack(self.index, checks_version); tensor.defined())
          return py::cast(std::move(tensor));
      if (self.successor == Py_None) py::handle(self.step).attr("raise_gone")();
      return py::handle(self.successor).attr(checks_version ? "unpack" : "load")();
    });
  }

  static PyObject* is_dropped(PyObject* object, PyObject*) {
    return guarded([&self = of(object)]() -> py::object {
      if (self.successor != Py_None) return py::handle(self.successor).attr("is_dropped")();
      const Run& run = *self.run;
      const Value& value = run.values[run.tracked[run.saves[self.index].tracked].value];
      return py::bool_(!value.storage && !value.has_parcel);
    });
  }
};
}  // namespace recomputed
