// The graph that a step records.
//
//   saved tensor ─► Tracked ─► Value ─► Recipe ─► Value ─► ...
//
// A `Tracked` is one storage of the program, and a `Value` is its content between two writes. Take
//
//   a = x.exp();  b = a.sin();  a.add_(1)
//
// The save of `a` points at the storage, so it follows the write, as in plain autograd. The recipe of `b`
// points at the value, so it still reads the old bytes.
#pragma once

#include <list>
#include <span>

#include "checksum.h"
#include "log.h"

namespace recomputed {

class Value;
class Recipe;
using Values = c10::SmallVector<Ref<Value>, 4>;

// Numbered as `POLICIES` in `_memory/policies.py`.
enum class Policy : uint8_t {
  NONE,
  MUST_SAVE,
  PREFER_SAVE,
  MUST_RECOMPUTE,
  PREFER_RECOMPUTE,
  MUST_OFFLOAD,
  PREFER_OFFLOAD
};

enum class State : uint8_t {
  // Not on the device. It may be in a tier, or have a recipe.
  ABSENT,
  // The program can still reach the storage: evicting it would free nothing, and it may yet be written.
  SHARED,
  // The table owns the storage, and counts it. So too in the next two states.
  HELD,
  LEAVING,
  ARRIVING,
  // A parameter, which recipes read in place.
  WEIGHT
};

// A private copy of a storage's bytes, from `start` on.
struct Snapshot {
  Ref<Value> value;
  int64_t start = 0;
};

struct Tracked : Counted {
  Tracked(int64_t index, WeakStorage storage, Ref<Value> value, int64_t version)
      : index(index), storage(std::move(storage)), value(std::move(value)), version(version) {}

  // Storages are numbered as the step meets them.
  const int64_t index;
  WeakStorage storage;
  Ref<Value> value;
  // The version that its value is at. That of an alias with a counter of its own, from `unsafe_chunk`, lags.
  int64_t version;
  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  Snapshot snapshot;
  // Snapshots of small parts of a lent value, which have yet to be copied out of it.
  std::vector<Snapshot> parts;
  // The geometry of its saved tensors, if they all have the same.
  std::optional<Geometry> geometry;
  // For the storage of parameters, a value for each, since each has a version counter of its own.
  Values weights;
};

struct Weight {
  Tensor owner;
  // The owner's, or that of the DTensor which it is a shard of. And the version that recipes expect.
  c10::VariableVersion counter;
  int64_t version;
  // Weak, because a sharded model frees its weights between uses.
  WeakStorage storage;
  // Whether it is freed and gathered again between uses, and whether its forward is running. See windows.h.
  bool is_gathered = false, is_in_window = false;

  bool is_written() const { return counter.current_version() != version; }
};

// What a dropped value has to come back as.
struct Proof {
  Checksum checksum;
  std::optional<Geometry> view;
  // Whether every replay is compared, and not only the first.
  bool is_lasting;
};

// Only the table changes where a value is and who needs it.
class Value : public Counted {
 public:
  Value(Ref<Log> log, Ref<Info> info, int64_t nbytes)
      : log(std::move(log)), info(std::move(info)), nbytes_(nbytes) {}
  ~Value() override;

  // That of the step that made it.
  const Ref<Log> log;
  const Ref<Info> info;

  int64_t nbytes() const { return nbytes_; }
  State state() const { return state_; }
  bool is(State state) const { return state_ == state; }
  Policy policy() const { return policy_; }
  const Ref<Recipe>& recipe() const { return recipe_; }
  // Its place among the tensors that its recipe makes. A region has to go on to `complete_at` to finish it.
  int64_t position() const { return position_; }
  int64_t complete_at() const { return complete_at_; }
  // How many recipes have read it.
  int64_t uses() const { return uses_; }

  // A weight has it only while a replay is due to read it.
  const Storage& storage() const { return storage_; }
  const Weight* weight() const { return weight_.get(); }
  bool is_in_tier() const { return static_cast<bool>(parcel_); }
  const py::object& transfer() const { return transfer_; }
  // Set only while it is saved or shared, because that points back.
  const Ref<Tracked>& tracked() const { return tracked_; }

  // The saved tensors that want it.
  int64_t saves() const { return saves_; }
  // The values that are not on hand and would be rebuilt from it.
  int64_t claims() const { return claims_; }
  // Whether it counts in its inputs' `claims`.
  bool is_claiming() const { return is_claiming_; }
  // The reasons for its recipe to stay: being saved, or being an input of a recipe that stays.
  int64_t refs() const { return refs_; }
  // Held although not saved, for as long as it has `refs`.
  bool is_anchor() const { return is_anchor_; }
  // Recipes read it although it is `SHARED`. It is copied for them if the program is about to write it.
  bool is_lent() const { return is_lent_; }
  // Work in progress that needs it on the device now, and that will need it shortly.
  int64_t locks() const { return locks_; }
  int64_t awaited() const { return awaited_; }

  // Whether the table, and not the program, has the storage on the device, or it is a weight.
  bool is_ours() const { return state_ > State::SHARED; }
  // Whether its bytes are safe with us, on the device or in a tier.
  bool is_on_hand() const { return is_ours() || parcel_ || is_lent_; }
  bool is_dropped() const { return state_ == State::ABSENT && !parcel_; }
  bool has_lost_its_copy() const { return has_lost_its_copy_; }
  bool is_made_by_region() const;
  // Whether what NumPy has done with it is repeated by a replay, or else noticed by a checksum.
  bool may_meet_numpy() const { return info->opaque || is_made_by_region(); }

  // Whether a shared storage has had no write that the recorder has missed.
  bool is_as_recorded() const {
    return tracked_->counter.current_version() <= tracked_->version && size_of(storage_) == nbytes_;
  }

  // A weight's storage, unless it has been written or freed since recipes read it.
  Storage intact_weight() const {
    Storage storage(weight_->storage.lock());
    const bool is_same = storage && size_of(storage) == nbytes_;
    return is_same && !weight_->is_written() ? storage : Storage();
  }

  // A weight or a lent value is read where the program has it.
  bool is_read_in_place() const { return is_lent_ || state_ == State::WEIGHT; }
  bool is_gathered_weight() const { return weight_ && weight_->is_gathered; }
  // By the time that backward needs it.
  bool is_readable_in_place() const {
    return is_lent_               ? is_as_recorded()
           : weight_->is_gathered ? !weight_->is_written()
                                  : bool(intact_weight());
  }

  // The verifier's: for the value as a result, and as it was when replays came to depend on it.
  std::unique_ptr<Proof> proof;
  std::unique_ptr<Checksum> source_checksum;
  // The evictor's.
  bool is_candidate = false;
  // Scratch for one walk over the graph. See lineage.h.
  mutable uint64_t walk = 0;
  mutable size_t last_read = 0;

 private:
  friend class Table;
  using Entry = std::list<Ref<Value>>::iterator;

  int64_t nbytes_, position_ = 0, complete_at_ = 0;
  State state_ = State::ABSENT;
  Policy policy_ = Policy::NONE;
  bool is_claiming_ = false, is_anchor_ = false, is_lent_ = false, is_ahead_ = false, is_on_side_ = false;
  bool has_lost_its_copy_ = false;
  int32_t uses_ = 0, saves_ = 0, claims_ = 0, refs_ = 0, locks_ = 0, awaited_ = 0;
  // Where its recipe's `outputs` has it.
  size_t slot_ = 0;
  Ref<Recipe> recipe_;
  Storage storage_;
  std::unique_ptr<Weight> weight_;
  py::object parcel_, transfer_;
  Ref<Tracked> tracked_;
  // The fences of the side stream's work that writes it, and that reads it, or 0.
  int64_t written_by_ = 0, read_by_ = 0;
  // Its entries in the table's lists: of those with a storage, of those in flight, and of those in a tier.
  Entry resident_entry_, flight_entry_, tier_entry_;
};

// Where a replay gets its inputs and leaves its outputs.
class Workspace {
 public:
  explicit Workspace(const Device& device) : device(device) {}
  virtual ~Workspace() = default;

  const Device& device;
  virtual Storage read(Value& value) = 0;
  // The bytes of `value`, in a storage that the replay may write.
  virtual Storage take(Value& value) = 0;
  virtual bool wants(const Value& value) const = 0;
  virtual void deliver(Value& value, Storage storage) = 0;
};

// While one of these is alive on a thread, the program runs beside that thread, and may be drawing random
// numbers.
class BesideProgram {
 public:
  explicit BesideProgram(bool is_beside) : before_(std::exchange(is_now_, is_beside)) {}
  ~BesideProgram() { is_now_ = before_; }
  static bool is_now() { return is_now_; }

 private:
  static inline thread_local bool is_now_ = false;
  const bool before_;
};

// A way to make values again from other values.
class Recipe : public Counted {
 public:
  Recipe(bool is_opaque, bool is_region) : is_opaque(is_opaque), is_region(is_region) {}

  // Whether it runs code that the recorder cannot see into, which may use any stream and any state.
  const bool is_opaque, is_region;
  // Recipes are numbered as they are recorded.
  int64_t index = -1;
  // That of its first output. Its index orders it after its inputs' recipes and before its outputs' readers.
  Ref<Info> info;
  // Each once.
  Values inputs;
  // What its outputs came to when they were recorded.
  int64_t made_bytes = 0;
  // Whether it reads gathered weights. It can then be replayed only when backward asks.
  bool reads_gathered = false;

  // Those that still have this recipe.
  Values outputs() const {
    Values alive;
    for (Value* value : outputs_)
      if (value) alive.push_back(ref(value));
    return alive;
  }

  void add_input(const Ref<Value>& value) {
    if (std::ranges::find(inputs, value) == inputs.end()) inputs.push_back(value);
    reads_gathered |= value->is_gathered_weight();
  }

  virtual void replay(Workspace& workspace) = 0;
  // What a replay allocates at once.
  virtual int64_t nbytes() const { return made_bytes; }
  virtual double seconds_for(const Value&) const { return info->seconds; }
  virtual bool sets_global_random_state() const { return false; }
  // Whether a replay leaves alone all the state that threads share.
  virtual bool can_run_on_worker() const { return !is_opaque && !sets_global_random_state(); }
  virtual bool suits_side_stream() const { return false; }
  // Whether one replay that has matched says little about the next.
  virtual bool may_change_kernel(const Device&) const { return false; }
  // Whether there is any sense in comparing this output with a replay's.
  virtual bool is_comparable(const Value&) const { return true; }
  // The part of this output that is filled, if that is not all of it.
  virtual const Geometry* view_of(const Value&) const { return nullptr; }

 protected:
  // `storages` are by position.
  void deliver(Workspace& workspace, std::span<Storage> storages) const;

 private:
  friend class Table;
  friend class Value;
  c10::SmallVector<Value*, 2> outputs_;
};

inline bool Value::is_made_by_region() const { return recipe_ && recipe_->is_region; }

// A chain of recipes can be as long as the model is deep, so it is freed in a loop, and not by recursion.
inline Value::~Value() {
  if (!recipe_) return;
  recipe_->outputs_[slot_] = nullptr;
  thread_local std::vector<Ref<Recipe>>* unneeded = nullptr;
  if (unneeded) {
    unneeded->push_back(std::move(recipe_));
    return;
  }
  std::vector<Ref<Recipe>> rest;
  unneeded = &rest;
  for (recipe_.reset(); !rest.empty(); recipe_.reset()) {
    recipe_ = std::move(rest.back());
    rest.pop_back();
  }
  unneeded = nullptr;
}

inline void Recipe::deliver(Workspace& workspace, std::span<Storage> storages) const {
  for (const auto& value : outputs())
    if (value->recipe().get() == this && workspace.wants(*value))
      workspace.deliver(*value, std::move(storages[value->position()]));
}
}  // namespace recomputed
