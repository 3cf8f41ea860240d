// Where each value's bytes are, and who needs them. It carries out decisions, and makes none.
//
// A value is needed by its saved tensors, and by the dropped values that would be rebuilt from it:
//
//   h ─► silu ─► a        `a` is saved, and dropped. So it *claims* `h`.
//                         `h` may go to a tier, or be dropped and claim its own inputs, but not be lost.
//
// `settle` keeps those claims right, and frees what nothing needs.
#pragma once

#include <deque>

#include "streams.h"
#include "values.h"

namespace recomputed {

using ValueList = std::list<Ref<Value>>;
inline std::vector<Ref<Value>> snapshot_of(const ValueList& list) { return {list.begin(), list.end()}; }

class Table {
 public:
  Table(const Device& device, py::object streams) : device(device), streams(device, std::move(streams)) {}

  const Device& device;
  Streams streams;
  // The running step's.
  Ref<Log> log = make<Log>();
  // Moves bytes through the tiers: see `_memory/transfers.py`.
  py::object transfers;
  // Values that have become candidates for eviction, for the evictor to take.
  std::vector<Ref<Value>> new_candidates;
  // Finished reloads and replays, for the hooks: the fields of a `PrefetchEvent`.
  std::vector<std::tuple<const char*, int64_t, bool, py::object>> events;
  // Whether a tier has been asked for anything, and so may have a failure to report.
  bool has_used_tiers = false;

  int64_t used_bytes() const { return used_bytes_; }
  int64_t leaving_bytes() const { return leaving_bytes_; }
  int64_t side_bytes() const { return side_bytes_; }
  // What to take off the device's own count, to get what the rest of the process has. With malloc, a page
  // becomes resident only when a reload reaches it.
  int64_t measured_bytes() const { return used_bytes_ - (device.enforces_cap ? 0 : arriving_bytes_); }

  // Each is in the order in which its values came.
  const ValueList& shared() const { return shared_; }
  const ValueList& held() const { return held_; }
  const ValueList& leaving() const { return leaving_; }
  const ValueList& arriving() const { return arriving_; }
  const ValueList& in_tier() const { return in_tier_; }
  const ValueList& claimed_weights() const { return claimed_weights_; }
  bool is_empty() const { return held_.empty() && shared_.empty() && in_tier_.empty(); }

  // Who needs a value

  void settle(const Ref<Value>& value) { settle(Values{value}); }

  void settle(Values stack) {
    while (!stack.empty()) {
      const Ref<Value> value = stack.pop_back_val();
      Value& v = *value;
      if (v.is(State::WEIGHT)) {
        keep_weight(value, v.claims_ > 0);
        continue;
      }
      const bool is_wanted = v.saves_ || v.locks_;
      bool claims = false;
      if (!is_wanted && !v.claims_ && !v.is_anchor_) {
        if (!v.is(State::ABSENT)) free(value);
        if (v.parcel_) discard_parcel(value);
      } else if (!v.is_ours() && !v.parcel_) {
        claims = v.claims_ || (is_wanted && v.is(State::ABSENT));
      }
      if (claims == v.is_claiming_ || !v.recipe_) continue;
      v.is_claiming_ = claims;
      for (const auto& input : v.recipe_->inputs) input->claims_ += claims ? 1 : -1;
      stack.append(v.recipe_->inputs);
    }
  }

  void add_save(const Ref<Tracked>& tracked) {
    if (++tracked->value->saves_ > 1) return;
    tracked->value->tracked_ = tracked;
    add_refs({tracked->value});
  }

  void remove_saves(Ref<Value> value, int64_t count) {
    if (value->saves_ -= count) return;
    if (!value->is(State::SHARED)) value->tracked_.reset();
    settle(value);
    forget_recipes(remove_refs({value}));
  }

  void add_refs(Values stack) {
    while (!stack.empty()) {
      const Ref<Value> value = stack.pop_back_val();
      if (++value->refs_ == 1 && value->recipe_) stack.append(value->recipe_->inputs);
    }
  }

  // Returns the values that nothing saved descends from any more. They cease to be anchors.
  Values remove_refs(Values stack) {
    Values unreferenced;
    while (!stack.empty()) {
      Ref<Value> value = stack.pop_back_val();
      if (--value->refs_) continue;
      if (value->recipe_) stack.append(value->recipe_->inputs);
      unreferenced.push_back(std::move(value));
    }
    for (const auto& value : unreferenced) unanchor_if_unused(value);
    return unreferenced;
  }

  void anchor(Value& value) { value.is_anchor_ = true; }
  void lend(Value& value) { value.is_lent_ = value.info->was_lent = value.log->has_lent_values = true; }
  void lock(Value& value, int change) { value.locks_ += change; }
  void await(Value& value, int change) { value.awaited_ += change; }

  void unanchor_if_unused(const Ref<Value>& value) {
    if (!value->is_anchor_ || value->refs_) return;
    value->is_anchor_ = false;
    settle(value);
  }

  // Keeps it on the device during `work`.
  template <class Work>
  void locking(Value& value, const Work& work) {
    ++value.locks_;
    auto unlock = c10::make_scope_exit([&] { --value.locks_; });
    work();
  }

  // Where a value comes from

  void add_use(Value& value) { ++value.uses_; }

  void set_policy(Value& value, Policy policy) {
    value.policy_ = policy;
    value.info->must_stay = policy == Policy::MUST_SAVE;
  }

  // For a value whose bytes are on the device.
  void set_recipe(Value& value, Ref<Recipe> recipe, int64_t position = 0, int64_t complete_at = 0) {
    const Ref<Recipe> old = take_recipe(value);
    if (recipe) {
      if (recipe != old) recipe->made_bytes += value.nbytes_;
      value.recipe_ = recipe;
      value.position_ = position;
      value.complete_at_ = complete_at;
      value.slot_ = recipe->outputs_.size();
      recipe->outputs_.push_back(&value);
    }
    if (value.is_claiming_ && old) {
      value.is_claiming_ = false;
      for (const auto& input : old->inputs) --input->claims_;
      settle(old->inputs);
    }
    if (value.refs_ && recipe) add_refs(recipe->inputs);
    if (value.refs_ && old) forget_recipes(remove_refs(old->inputs));
  }

  // It turns out that no replay can be relied on to make it.
  void withdraw_recipe(Value& value) {
    set_recipe(value, nullptr);
    value.info->maker.reset();
  }

  // Gives the storage and its saved tensors to `successor`. The old value is left with `copy`.
  void supersede(Ref<Tracked> tracked, const Ref<Value>& successor, Storage copy = {}) {
    const Ref<Value> old = tracked->value;
    Storage storage = old->storage_;
    const int64_t saves = old->saves_;
    const bool was_counted = old->is_ours(), was_on_side = old->is_on_side_;
    streams.wait_for(old->read_by_, "the program is about to write what a replay reads");
    tracked->value = successor;
    if (old->policy_ != successor->policy_) set_policy(*successor, old->policy_);
    if (saves) {
      successor->saves_ = saves;
      successor->tracked_ = tracked;
      add_refs({successor});
    }
    if (storage) {
      free(old);
      if (saves && was_counted) count(successor, State::HELD, std::move(storage), was_on_side);
      else if (saves) share(tracked, std::move(storage));
    }
    if (copy) count(old, State::HELD, std::move(copy));
    if (saves) remove_saves(old, saves);
    else settle(old);
  }

  void make_weight(Value& value, Weight weight) {
    move(value, State::WEIGHT);
    value.weight_ = std::make_unique<Weight>(std::move(weight));
  }

  void end_window(Value& value) {
    if (value.weight_) value.weight_->is_in_window = false;
  }

  // The same bytes are read somewhere else from now on.
  void move_weight(const Ref<Value>& value, Weight weight) {
    streams.wait_for(std::exchange(value->read_by_, 0), "the program is about to write a weight");
    keep_weight(value, false);
    *value->weight_ = std::move(weight);
    settle(value);
  }

  // The parameter is about to be written. Its value is left with `copy`.
  void retire_weight(const Ref<Value>& value, Storage copy) {
    streams.wait_for(std::exchange(value->read_by_, 0), "the program is about to write a weight");
    keep_weight(value, false);
    move(*value, State::ABSENT);
    value->weight_.reset();
    if (copy) count(value, State::HELD, std::move(copy));
  }

  // Where its bytes are

  void share(const Ref<Tracked>& tracked, Storage storage) {
    Value& value = *tracked->value;
    move(value, State::SHARED);
    value.storage_ = std::move(storage);
    value.tracked_ = tracked;
    value.resident_entry_ = shared_.insert(shared_.end(), tracked->value);
  }

  // The program has let go of it, so its size is final.
  void fix_size(Value& value) { value.nbytes_ = size_of(value.storage_); }

  void hold(const Ref<Value>& value, Storage storage) {
    if (value->is(State::SHARED)) unshare(*value);
    value->written_by_ = streams.open_fence();
    count(value, State::HELD, std::move(storage), value->written_by_);
  }

  // For work on the current stream, which may be the side stream.
  Storage read(Value& value) {
    if (streams.open_fence()) value.read_by_ = streams.open_fence();
    else streams.wait_for(value.written_by_, "a result of the side stream is read");
    return value.is(State::WEIGHT) ? value.intact_weight() : value.storage_;
  }

  // Lets go of the bytes on the device.
  void free(Ref<Value> value) {
    Value& v = *value;
    if (v.transfer_) cancel_transfer(value);
    streams.join("a block is freed that another stream has used");
    if (v.is(State::SHARED)) {
      unshare(v);
    } else {
      held_.erase(v.resident_entry_);
      used_bytes_ -= v.nbytes_;
    }
    if (v.is_on_side_) {
      side_bytes_ -= v.nbytes_;
    } else if (!streams.has_passed(v.read_by_)) {
      // Freed now, the block would go to the program's next op while the side stream still reads it.
      held_back_.push_back({v.read_by_, v.storage_});
      used_bytes_ += size_of(v.storage_);
    }
    v.written_by_ = v.read_by_ = 0;
    v.is_on_side_ = false;
    move(v, State::ABSENT);
    v.storage_ = {};
  }

  // Frees a value that is still wanted.
  void drop(const Ref<Value>& value) {
    free(value);
    settle(value);
  }

  // Frees the oldest storage that the side stream may be reading, at the price of a wait on the device.
  bool free_held_back() {
    if (held_back_.empty()) return false;
    streams.wait_for(held_back_.front().first, "a block is freed that the side stream reads");
    let_go();
    return true;
  }

  // Transfers

  bool start_offload(const Ref<Value>& value) {
    Value& v = *value;
    py::object after = streams.events_before_copy(v.written_by_);
    v.parcel_ = unless_none(ask(NAME(start_offload))(or_none(v.info->scope), v.storage_, after));
    if (!v.parcel_) return false;
    v.tier_entry_ = in_tier_.insert(in_tier_.end(), value);
    v.transfer_ = v.parcel_.attr(NAME(transfer));
    move(v, State::LEAVING);
    v.flight_entry_ = leaving_.insert(leaving_.end(), value);
    leaving_bytes_ += v.nbytes_;
    return true;
  }

  // Waits for the copy, and frees the source unless it is in use.
  void finish_offload(Ref<Value> value) {
    if (!is_true(ask(NAME(finish_offload))(value->transfer_))) return cancel_transfer(value);
    end_transfer(value);
    if (!value->locks_ && !value->awaited_ && is_sole_owner(value->storage_)) free(value);
  }

  void start_reload(const Ref<Value>& value, int64_t priority, bool is_ahead) {
    Value& v = *value;
    py::object transfer = ask(NAME(start_reload))(or_none(v.info->scope), v.parcel_, priority);
    if (transfer.is_none()) return lose_parcel(value);
    count(value, State::ARRIVING, transfer.attr(NAME(storage)).cast<Storage>(), streams.open_fence());
    v.transfer_ = std::move(transfer);
    v.is_ahead_ = is_ahead;
    v.flight_entry_ = arriving_.insert(arriving_.end(), value);
    arriving_bytes_ += v.nbytes_;
  }

  // After a failed read the value is absent, and in no tier.
  void finish_reload(Ref<Value> value) {
    if (!is_true(ask(NAME(finish_reload))(value->transfer_))) return free(value), lose_parcel(value);
    end_transfer(value);
    value->written_by_ = streams.open_fence();
    ++log->reloads[value->is_ahead_];
    events.emplace_back("reload", value->nbytes_, value->is_ahead_, value->info->module_name());
  }

  // Asking whether a copy has ended takes as long as a launch. An accelerator's host runs so far ahead that
  // the answer is seldom yes, so it asks at every eighth chance.
  bool is_poll_due() { return !device.is_accelerator || ++chances_to_poll_ % 8 == 0; }

  // Frees what finished work no longer needs, and returns whether there was any. Never waits.
  bool reap() {
    const int64_t before = used_bytes_;
    while (!leaving_.empty() && is_true(leaving_.front()->transfer_.attr(NAME(done))()))
      finish_offload(leaving_.front());
    while (!held_back_.empty() && streams.has_passed(held_back_.front().first)) let_go();
    return used_bytes_ < before;
  }

  // Lets go of everything, trusting none of the counts.
  void clear() {
    streams.wait_for_side("all is freed while a replay may be running");
    std::vector<Ref<Value>> known;
    for (ValueList* list : {&held_, &shared_, &in_tier_, &claimed_weights_})
      known.insert(known.end(), list->begin(), list->end());
    for (const auto& value : known)
      if (value->transfer_) ask(NAME(cancel))(std::exchange(value->transfer_, {}), py::none());
    streams.join("all is freed while another stream may be using it");
    for (ValueList* list : {&held_, &shared_, &in_tier_, &claimed_weights_, &leaving_, &arriving_})
      list->clear();
    for (const auto& value : known) {
      if (value->parcel_) std::exchange(value->parcel_, {}).attr(NAME(release))();
      value->storage_ = {};
      value->tracked_.reset();
      value->state_ = State::ABSENT;
      take_recipe(*value);
    }
    held_back_.clear();
    new_candidates.clear();
    used_bytes_ = leaving_bytes_ = arriving_bytes_ = side_bytes_ = 0;
  }

  // For a saved value from before `clear`. It and its storage's record would keep each other alive.
  static void orphan(Value& value) { value.tracked_.reset(); }

  // Counts everything again from scratch, between events. It is slow, so only tests call it.
  void check(std::vector<Ref<Value>> values) const {
    for (const ValueList* list : {&held_, &shared_, &in_tier_})
      values.insert(values.end(), list->begin(), list->end());
    std::unordered_map<Value*, int64_t> claims;
    std::erase_if(values, [&](const auto& value) { return !claims.emplace(value.get(), 0).second; });
    for (size_t i = 0; i < values.size(); ++i)
      for (const auto& input : values[i]->is_claiming_ ? values[i]->recipe_->inputs : Values()) {
        if (!claims.contains(input.get())) values.push_back(input);
        ++claims[input.get()];
      }
    std::array<int64_t, 6> bytes_in{};
    for (const auto& value : values) {
      const Value& v = *value;
      bytes_in[static_cast<int>(v.state_)] += v.nbytes_;
      TORCH_INTERNAL_ASSERT(bool(v.transfer_) == (v.is(State::LEAVING) || v.is(State::ARRIVING)));
      TORCH_INTERNAL_ASSERT(v.is(State::WEIGHT) || !v.storage_ == v.is(State::ABSENT));
      TORCH_INTERNAL_ASSERT(v.claims_ == claims[value.get()] && !v.locks_ && !v.awaited_);
      TORCH_INTERNAL_ASSERT(v.saves_ || v.claims_ || v.is_anchor_, "nothing needs value ", v.info->index);
    }
    auto [absent, shared, counted, leaving, arriving, weights] = bytes_in;
    for (const auto& [fence, storage] : held_back_) counted += size_of(storage);
    TORCH_INTERNAL_ASSERT(used_bytes_ == counted + leaving + arriving);
    TORCH_INTERNAL_ASSERT(leaving_bytes_ == leaving && arriving_bytes_ == arriving);
  }

  py::object ask(py::handle method) {
    has_used_tiers = true;
    return transfers.attr(method);
  }

  void add_candidate(const Ref<Value>& value) {
    if (!std::exchange(value->is_candidate, true)) new_candidates.push_back(value);
  }

 private:
  static void move(Value& value, State to) {
    using enum State;
    const State from = value.state_;
    const bool is_legal = from == ABSENT ? to != ABSENT && to != LEAVING
                          : from == HELD ? to == ABSENT || to == LEAVING
                                         : to == ABSENT || (to == HELD && from != WEIGHT);
    TORCH_INTERNAL_ASSERT(is_legal, "a value cannot go from state ", int(from), " to ", int(to));
    value.state_ = to;
  }

  static Ref<Recipe> take_recipe(Value& value) {
    if (value.recipe_) value.recipe_->outputs_[value.slot_] = nullptr;
    return std::move(value.recipe_);
  }

  static void forget_recipes(const Values& unreferenced) {
    for (const auto& value : unreferenced)
      if (!value->is_claiming_) take_recipe(*value);
  }

  // The program may let go of a weight that a replay is due to read.
  void keep_weight(const Ref<Value>& value, bool is_claimed) {
    if (is_claimed == bool(value->storage_)) return;
    value->storage_ = is_claimed ? value->intact_weight() : Storage();
    if (!is_claimed) claimed_weights_.erase(value->resident_entry_);
    if (value->storage_) value->resident_entry_ = claimed_weights_.insert(claimed_weights_.end(), value);
  }

  void unshare(Value& value) {
    shared_.erase(value.resident_entry_);
    value.is_lent_ = false;
    if (!value.saves_) value.tracked_.reset();
  }

  void count(const Ref<Value>& value, State state, Storage storage, bool is_on_side = false) {
    move(*value, state);
    value->storage_ = std::move(storage);
    value->resident_entry_ = held_.insert(held_.end(), value);
    value->is_on_side_ = is_on_side;
    used_bytes_ += value->nbytes_;
    side_bytes_ += is_on_side * value->nbytes_;
    add_candidate(value);
  }

  void let_go() {
    used_bytes_ -= size_of(held_back_.front().second);
    held_back_.pop_front();
  }

  void discard_parcel(const Ref<Value>& value) {
    in_tier_.erase(value->tier_entry_);
    std::exchange(value->parcel_, {}).attr(NAME(release))();
  }

  void lose_parcel(const Ref<Value>& value) {
    value->has_lost_its_copy_ = true;
    discard_parcel(value);
    settle(value);
  }

  void cancel_transfer(const Ref<Value>& value) {
    const bool is_offload = value->is(State::LEAVING);
    ask(NAME(cancel))(value->transfer_, is_offload ? Tick(value->info->index) : Tick());
    if (is_offload) discard_parcel(value);
    end_transfer(value);
  }

  void end_transfer(const Ref<Value>& value) {
    const bool is_offload = value->is(State::LEAVING);
    (is_offload ? leaving_ : arriving_).erase(value->flight_entry_);
    (is_offload ? leaving_bytes_ : arriving_bytes_) -= value->nbytes_;
    move(*value, State::HELD);
    add_candidate(value);
    value->transfer_ = {};
  }

  int64_t used_bytes_ = 0, leaving_bytes_ = 0, arriving_bytes_ = 0, side_bytes_ = 0;
  uint64_t chances_to_poll_ = 0;
  ValueList shared_, held_, leaving_, arriving_, in_tier_, claimed_weights_;
  // Storages that nothing wants, each with the fence up to which the side stream may be reading it.
  std::deque<std::pair<int64_t, Storage>> held_back_;
};

// Transfers that are started inside reach the disk together.
template <class Work>
void in_batch(Table& table, const Work& work) {
  within(table.ask(NAME(batch))(), work);
}
}  // namespace recomputed
