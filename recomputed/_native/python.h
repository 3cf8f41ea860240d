// Calls between C++ and Python. Everything here needs the GIL.
#pragma once

#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace recomputed {
namespace py = pybind11;

// An attribute's name as a Python string that is made once. Making it is most of the cost of a look-up.
#define NAME(text)                                              \
  ([] {                                                         \
    static py::handle name = PyUnicode_InternFromString(#text); \
    return name;                                                \
  }())

inline bool is_true(py::handle object) { return py::bool_(py::reinterpret_borrow<py::object>(object)); }

// In C++, an object that is absent is null, so that `if (object)` tells.
inline py::object unless_none(py::object object) { return object.is_none() ? py::object() : object; }
inline py::object or_none(const py::object& object) { return object ? object : py::none(); }

[[noreturn]] inline void throw_python(const py::object& error) {
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error.ptr())), error.ptr());
  throw py::error_already_set();
}

// The exception that is being handled, as Python would see it. It can still be thrown on.
inline py::object current_error() {
  try {
    throw;
  } catch (const py::error_already_set& error) {
    return error.value();
  } catch (python_error& error) {
    error.persist();
  } catch (...) {
  }
  torch::translate_exception_to_python(std::current_exception());
  return py::error_already_set().value();
}

// Python's `try ... finally`. A destructor would not do, since `end` may call Python, and so may throw.
template <class Body, class End>
void finally(const Body& body, const End& end) {
  try {
    body();
  } catch (...) {
    end();
    throw;
  }
  end();
}

// Python's `with`, for a context that does not look at exceptions.
template <class Body>
void within(const py::object& context, const Body& body) {
  context.attr(NAME(__enter__))();
  finally(body, [&] { context.attr(NAME(__exit__))(py::none(), py::none(), py::none()); });
}

// Inside a compiled function, Dynamo would compile whatever Python code is called. This keeps it out.
class WithoutDynamo {
 public:
  WithoutDynamo() {
    if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault)
      callback_ = set_callback(py::none());
  }

  ~WithoutDynamo() {
    if (!callback_) return;
    const py::error_scope pending_exception;
    set_callback(callback_);
  }

 private:
  static py::object set_callback(py::handle callback) {
    static const py::handle set =
        py::object(py::module_::import("recomputed._compat").attr("set_dynamo_callback")).release();
    return set(callback);
  }

  py::object callback_;
};

// For a function that Python calls without pybind11.
template <class Body>
PyObject* guarded(const Body& body) {
  try {
    return body().release().ptr();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}
}  // namespace recomputed
