// Tensors and storages: what can be asked of them, and views of them that hold no memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python.h"

namespace recomputed {
using at::Tensor;
using c10::Storage;
using torch::jit::Stack;
using Tensors = c10::ArrayRef<Tensor>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
// As the key of a map. No other storage can get the same one for as long as a weak reference lives.
using StorageId = const c10::StorageImpl*;

// Whether this thread's ops are the scheduler's own, such as replays and copies, and not the program's.
inline thread_local bool is_unobserved = false;
// Whether they are parts of an op that `Uses` has reported already.
inline thread_local bool is_covered = false;

inline WeakStorage no_storage() { return WeakStorage(c10::intrusive_ptr<c10::StorageImpl>()); }
inline StorageId id_of(const Storage& storage) { return storage.unsafeGetStorageImpl(); }
inline int64_t size_of(const Storage& storage) { return static_cast<int64_t>(storage.nbytes()); }
inline int64_t size_of(const Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); }

// Null for a tensor that has none, such as a sparse one.
inline const Storage& storage_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage();
}

inline const c10::VariableVersion& counter_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}
inline int64_t version_of(const Tensor& tensor) { return counter_of(tensor).current_version(); }
inline Tensor base_or_self(const Tensor& tensor) {
  return tensor.is_view() ? Tensor(tensor._base()) : tensor;
}

// A storage's Python object, once it has one, is a reference that keeps no tensor alive.
inline size_t count_owners(const Storage& storage) {
  return storage.use_count() - (storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr);
}
inline bool is_sole_owner(const Storage& storage) { return count_owners(storage) == 1; }

inline PyObject* object_of(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
}

// Whether it is a parameter, or a view of one.
inline bool is_parameter(const Tensor& tensor) {
  PyObject* object = object_of(base_or_self(tensor));
  if (!object || reinterpret_cast<PyObject*>(Py_TYPE(object)) == THPVariableClass) return false;
  return py::isinstance(object, ParameterClass);
}

// Whether it has each byte of its storage exactly once.
inline bool covers_storage(const Tensor& tensor) {
  return size_of(tensor) == size_of(tensor.storage()) && !tensor.storage_offset() &&
         tensor.is_non_overlapping_and_dense();
}

struct Geometry {
  c10::ScalarType dtype = c10::kByte;
  c10::SmallVector<int64_t, 4> sizes, strides;
  int64_t offset = 0;

  static Geometry of(const Tensor& tensor) {
    auto sizes = tensor.sizes(), strides = tensor.strides();
    return {tensor.scalar_type(),
            {sizes.begin(), sizes.end()},
            {strides.begin(), strides.end()},
            tensor.storage_offset()};
  }

  static Geometry of_bytes(int64_t nbytes, int64_t offset = 0) { return {c10::kByte, {nbytes}, {1}, offset}; }

  bool operator==(const Geometry&) const = default;

  int64_t itemsize() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
  int64_t nbytes() const { return c10::multiply_integers(sizes) * itemsize(); }
  int64_t first_byte() const { return offset * itemsize(); }

  int64_t end_byte() const {
    int64_t last = offset;
    for (size_t i = 0; i < sizes.size(); ++i) {
      if (!sizes[i]) return first_byte();
      last += (sizes[i] - 1) * strides[i];
    }
    return (last + 1) * itemsize();
  }

  Tensor on(Storage storage) const {
    c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, storage.device()));
    auto tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    return tensor;
  }
};

// Where a tensor stands among an op's arguments or results. `element` is -1 unless it is in a list.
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

// A map that keeps no storage alive, and never takes a new storage for a dead one at the same address.
template <class Item>
class StorageMap {
 public:
  Item* find(const Storage& storage) {
    auto found = entries_.find(id_of(storage));
    return found == entries_.end() ? nullptr : &found->second.item;
  }

  Item& operator[](const Storage& storage) {
    Entry& entry = entries_[id_of(storage)];
    if (entry.storage.expired()) entry.storage = storage.getWeakStorageImpl();
    return entry.item;
  }

  void erase(const Storage& storage) { entries_.erase(id_of(storage)); }
  size_t size() const { return entries_.size(); }

  // `keeps(is_alive, item)` says which stay. Dropping an item may run Python, so that comes last.
  template <class Keeps>
  void retain(const Keeps& keeps) {
    auto old = std::exchange(entries_, {});
    for (auto& [id, entry] : old)
      if (keeps(!entry.storage.expired(), entry.item)) entries_.emplace(id, std::move(entry));
  }

  // `visit(storage, item)`, for those that are alive.
  template <class Visit>
  void for_each(const Visit& visit) {
    for (auto& [id, entry] : entries_)
      if (Storage storage{entry.storage.lock()}) visit(storage, entry.item);
  }

 private:
  struct Entry {
    WeakStorage storage = no_storage();
    Item item{};
  };
  ska::flat_hash_map<StorageId, Entry> entries_;
};
}  // namespace recomputed
