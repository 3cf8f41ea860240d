// Tensors and storages: what the log says of them, and views of them that hold no memory.
#pragma once

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>
#include <limits>

#include "rows.h"

namespace recomputed {
namespace py = pybind11;
using at::Tensor;
using c10::Storage;
using torch::jit::Stack;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

inline WeakStorage no_storage() { return WeakStorage(c10::intrusive_ptr<c10::StorageImpl>()); }
inline int64_t size_of(const Storage& storage) { return static_cast<int64_t>(storage.nbytes()); }
inline const c10::VariableVersion& counter_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}
inline int64_t version_of(const Tensor& tensor) { return counter_of(tensor).current_version(); }
inline Tensor base_or_self(const Tensor& tensor) {
  return tensor.is_view() ? Tensor(tensor._base()) : tensor;
}

// A storage's Python object, once it has one, is a reference that keeps no tensor alive.
inline bool is_sole_owner(const Storage& storage) {
  return storage.use_count() == (storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() ? 2u : 1u);
}

inline PyObject* object_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

inline bool is_parameter(const Tensor& base) {
  PyObject* object = object_of(base);
  if (!object || reinterpret_cast<PyObject*>(Py_TYPE(object)) == THPVariableClass) return false;
  return py::isinstance(object, ParameterClass);
}

inline bool is_ordinary(const Tensor& tensor, c10::DispatchKeySet odd_keys) {
  PyObject* object = object_of(tensor);
  return (!object || THPVariable_CheckExact(object)) &&
         !(tensor.key_set().raw_repr() & odd_keys.raw_repr()) &&
         !(tensor.is_nested() || tensor.is_quantized() || tensor.is_meta() || tensor.is_inference()) &&
         tensor.layout() == c10::kStrided;
}

struct Geometry {
  c10::ScalarType dtype = c10::kByte;
  c10::SmallVector<int64_t, 5> sizes, strides;
  int64_t offset = 0;

  static Geometry of(const Tensor& tensor) {
    auto sizes = tensor.sizes(), strides = tensor.strides();
    return {tensor.scalar_type(),
            {sizes.begin(), sizes.end()},
            {strides.begin(), strides.end()},
            tensor.storage_offset()};
  }

  static Geometry of_bytes(int64_t nbytes, int64_t offset) { return {c10::kByte, {nbytes}, {1}, offset}; }

  int64_t itemsize() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  int64_t first_byte() const { return offset * itemsize(); }

  int64_t end_byte() const {
    int64_t last = offset;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (!sizes[i]) return first_byte();
      last += (sizes[i] - 1) * strides[i];
    }
    return (last + 1) * itemsize();
  }

  bool fits_in(const Storage& storage) const {
    return storage && (end_byte() == first_byte() || end_byte() <= size_of(storage));
  }

  Tensor on(Storage storage) const {
    c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
    auto tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    return tensor;
  }
};

inline Storage copy_bytes(Storage source, int64_t start, int64_t nbytes) {
  return Geometry::of_bytes(nbytes, start).on(std::move(source)).clone().storage();
}

// For a function that Python calls without pybind11.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body().release().ptr();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

// Where a tensor stands among an op's arguments or results.
struct Place {
  int argument, element;
};

// Visits the tensors that a dispatch mode would see. A wrapped number reaches Python as a number.
template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, const Visit& visit, int argument = -1) {
  for (int i = 0; i < static_cast<int>(values.size()); ++i) {
    if (values[i].isList()) for_each_tensor(values[i].toListRef(), visit, i);
    if (!values[i].isTensor()) continue;
    const Tensor& tensor = values[i].toTensor();
    if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number())
      visit(tensor, argument < 0 ? Place{i, -1} : Place{argument, i});
  }
}

// Changes whenever a setting does that decides which kernel runs. Python then says what the settings are.
struct SettingsPrint {
  std::array<char, sizeof(at::Context)> flags{};
  std::array<int, 9> others{};

  bool update() {
    const auto& context = at::globalContext();
    // It counts as zero on a thread that flushes denormals.
    volatile float denormal = std::numeric_limits<float>::denorm_min();
    decltype(others) now{at::get_num_threads(), static_cast<int>(c10::get_default_dtype_as_scalartype()),
                         denormal == 0};
    size_t i = 3;
    for (auto backend : {at::Float32Backend::MKLDNN, at::Float32Backend::CUDA})
      for (auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN})
        now[i++] = static_cast<int>(context.float32Precision(backend, op));
    const void* bytes = &context;
    if (now == others && !std::memcmp(flags.data(), bytes, flags.size())) return false;
    others = now;
    std::memcpy(flags.data(), bytes, flags.size());
    return true;
  }
};
}  // namespace recomputed
