// What a step holds while it follows a script. Python rebuilds its table from this when the step departs.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>

#include "tensors.h"

namespace recomputed {

// Python's description of an op.
struct Op {
  int64_t index;
  c10::OperatorHandle handle;
  bool is_view, is_collective, is_random, is_in_place, is_repeatable, overwrites_first, is_custom;
  int switch_position, generator_position;
};

inline ska::flat_hash_map<int64_t, const Op*> ops;

enum class Flight { NONE, LEAVING, ARRIVING };

struct Value {
  Storage storage;
  int64_t nbytes = 0;
  bool is_counted = false, has_parcel = false, is_anchor = false, is_lent = false;
  Flight flight = Flight::NONE;
  // The recorded step had seen its offload end by now. This one waits for that only if it needs the room.
  bool is_sent = false, is_to_be_freed = false;
  int64_t fate = 0, policy = 0, uses = 0;
  int64_t recipe = -1, position = 0, complete_at = 0;
  // For a snapshot, the first byte that it has of its source.
  int64_t start = -1;
  // For a weight.
  Tensor owner;
  int64_t version = 0, tracked = -1;
};

struct Tracked {
  WeakStorage storage = no_storage();
  int64_t value = 0, version = 0, snapshot = -1;
  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  bool is_listed = true, has_weights = false;
};

struct Operand {
  Place place;
  int64_t source, value;
  Geometry geometry;
  Tensor clone;
};

struct Recipe {
  const Op* op;  // Null for a region or a Function.
  int64_t kind, info;
  Stack args;
  std::vector<Operand> operands;
  bool is_valid;
  // The values that a replay allocates at once.
  c10::SmallVector<int64_t, 2> allocated{};
  py::object settings = py::none(), draw = py::none();

  bool is_region() const { return kind == -1; }
  bool is_function() const { return kind == -2; }
};

struct Save {
  int64_t tracked, version;
  Geometry geometry;
  c10::VariableVersion counter;
  // The object that was saved, and the number that autograd had for its next node. See `Source` in Python.
  WeakTensor source;
  uint64_t next_node;
  PyObject* packed = nullptr;
};

// What the rows of one event have in common.
struct Event {
  c10::SmallVector<Tensor, 6> tensors;
  c10::SmallVector<Place, 6> places;
  Stack args;
  std::vector<Operand> operands;
  bool operands_are_valid = true;
  int64_t recipe = -1, save = -1;
  std::optional<std::pair<int64_t, int64_t>> other_policy;
  // During a replay: the inputs that it may write, and its results.
  std::vector<std::pair<int64_t, Storage>> taken;
  c10::SmallVector<Storage, 2> results;
  Tensor handed_out;

  Storage taken_storage(int64_t value) const {
    for (const auto& [index, storage] : taken)
      if (index == value) return storage;
    return {};
  }
};

struct State {
  std::vector<Value> values;
  std::vector<Tracked> tracked;
  std::vector<Recipe> recipes;
  std::vector<Save> saves;
  // A weak reference keeps each address from being used again.
  ska::flat_hash_map<const c10::StorageImpl*, int64_t> by_address;
  // These two may still list values that have moved on.
  std::vector<int64_t> shared;
  std::deque<int64_t> to_be_freed;
  std::vector<std::pair<int64_t, Storage>> held_back;
  int64_t used_bytes = 0, arriving_bytes = 0;

  int64_t find(const Tensor& tensor) const {
    if (!tensor.has_storage()) return -1;
    auto found = by_address.find(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    return found == by_address.end() ? -1 : found->second;
  }

  void untrack(int64_t s) {
    auto found = by_address.find(tracked[s].storage._unsafe_get_target());
    if (found != by_address.end() && found->second == s) by_address.erase(found);
    tracked[s].is_listed = false;
  }

  void track(int64_t s, const Storage& storage) {
    untrack(s);
    auto [entry, is_new] = by_address.emplace(storage.unsafeGetStorageImpl(), s);
    if (!is_new) tracked[std::exchange(entry->second, s)].is_listed = false;
    tracked[s].storage = storage.getWeakStorageImpl();
    tracked[s].is_listed = true;
  }

  void hold(Value& value, Storage storage) {
    value.storage = std::move(storage);
    value.is_counted = true;
    value.is_lent = false;
    used_bytes += value.nbytes;
  }

  Storage take(Value& value) {
    if (std::exchange(value.is_counted, false)) used_bytes -= value.nbytes;
    value.is_to_be_freed = value.is_lent = false;
    return std::exchange(value.storage, {});
  }

  bool is_as_recorded(const Value& value) const {
    const Tracked& place = tracked[value.tracked];
    return place.counter.current_version() <= place.version && size_of(value.storage) == value.nbytes;
  }

  Storage intact_weight(const Value& value) const {
    Storage storage(tracked[value.tracked].storage.lock());
    bool is_intact = storage && size_of(storage) == value.nbytes && version_of(value.owner) == value.version;
    return is_intact ? storage : Storage();
  }
};
}  // namespace recomputed
