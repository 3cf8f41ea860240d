// Records a region: a permission to replay, used only for what no recorded op can rebuild.
//
// Its saved tensors go to the ledger like any others. Those without an op's recipe get the region as their
// recipe, and private copies of the region's inputs are that recipe's inputs. An inner region's copies can in
// turn be made by the outer one.
#pragma once

#include "costs.h"
#include "tracker.h"

namespace recomputed {

// A region whose forward is running.
class OpenRegion {
 public:
  // How a replay gets an input: from a copy, or as it is kept in Python. With neither, the copy did not fit.
  struct Input {
    std::optional<View> copy;
    bool is_kept = false;
  };

  OpenRegion(Tracker& tracker, py::object call) : tracker_(tracker), call_(std::move(call)) {}

  std::vector<Input> inputs;

  bool has_recipe() const { return recipe_.defined(); }
  // Whether no one has asked for it. What it makes again is then checked.
  bool is_automatic() const { return bool(code_); }
  // Whether it has run what must run in one order on all ranks, so that no rank's memory may decide.
  bool needs_lockstep() const { return may_gather_ || tracker_.lockstep_events != lockstep_events_; }

  // A replay gathers nothing if it runs inside the backward of the one sharded module that it calls.
  void note_window(bool opens) {
    may_gather_ |= opens && (has_had_window_ || has_saved_);
    has_had_window_ = true, has_closed_window_ = !opens;
    if (recipe_) recipe_->reads_gathered = true;
  }

  // It, or a region inside it, saves a tensor.
  void note_save(const Value& value) {
    has_saved_ = true, may_gather_ |= has_closed_window_;
    if (!value.saves()) saved_.push_back(value.info);
  }

  // A replay of the `outer` region passes these inputs again, from position `at` on.
  void enter(Tensors tensors, std::vector<py::object> kept, OpenRegion* outer, int64_t at) {
    for (const Tensor& tensor : tensors) inputs.push_back(copy_input(tensor));
    for (size_t i = 0; outer && i < inputs.size(); ++i)
      if (inputs[i].copy) outer->offer_copy(tensors[i], *inputs[i].copy, at + i);
    info_ = tracker_.new_info(Labels::get().region, 0);
    info_->opaque = code_;
    if (std::ranges::all_of(inputs, [](const Input& input) { return input.copy || input.is_kept; })) {
      recipe_ = make<RegionRecipe>(call_);
      for (int i = 0; i < std::ssize(inputs); ++i) {
        if (!inputs[i].copy) continue;
        recipe_->add_input(inputs[i].copy->value);
        recipe_->operands.push_back({{i, -1}, inputs[i].copy->value.get(), inputs[i].copy->geometry});
        kept[i] = py::none();
      }
      recipe_->kept = std::move(kept);
      recipe_->reads_gathered = tracker_.windows.is_open();
      tracker_.add_recipe(*recipe_, info_);
      // The copies of the inputs have to outlast any one saved tensor.
      tracker_.table.add_refs(recipe_->inputs);
    }
    lockstep_events_ = tracker_.lockstep_events;
    if (tracker_.advice->is_timing()) info_->stopwatch = tracker_.device.python.attr("start_stopwatch")();
  }

  // A selective context has said `MUST_RECOMPUTE`.
  void insist_on(const Ref<Tracked>& tracked) { notes_[tracked].is_a_must = true; }
  bool insists_on(const Ref<Tracked>& tracked) const {
    const auto found = notes_.find(tracked);
    return found != notes_.end() && found->second.is_a_must;
  }

  void add_saved(const Ref<Tracked>& tracked, int64_t position) {
    tracked->value->info->is_in_region = true;
    if (!recipe_ || notes_[tracked].is_partly_copied) return;
    const int64_t first = *(notes_[tracked].saved_at = notes_[tracked].saved_at.value_or(position));
    adopt(tracked, position);
    if (insists_on(tracked) && leans_on_opaque_code(*tracked->value))
      make_it(*tracked->value, first, position);
  }

  // Gives the storage's value this recipe, if the region has saved it and it has no other.
  void adopt(const Ref<Tracked>& tracked, Tick complete_at = {}) {
    Value& value = *tracked->value;
    const auto found = notes_.find(tracked);
    if (found == notes_.end() || !found->second.saved_at) return;
    if (!value.recipe() && value.is(State::SHARED) && !value.uses())
      make_it(value, *found->second.saved_at, complete_at ? *complete_at : py::len(call_.attr("seen")));
  }

  void withdraw() {
    if (!recipe_) return;
    recipe_->is_withdrawn = true;
    for (const auto& value : recipe_->outputs())
      if (value->is(State::SHARED) || value->is_on_hand() || !(value->saves() || value->claims()))
        tracker_.table.withdraw_recipe(*value);
  }

  // It is to replay like a region on its own, so all that it has saved is about to be dropped.
  void log_as_dropped() {
    for (const auto& info : saved_)
      if (info->index > info_->index) info->fate = Action::RECOMPUTE;
      else info->saved_from.reset();
  }

  void exit() {
    if (info_->stopwatch) info_->stopwatch.attr("stop")();
    // A result that leaves the region may be saved or written where its selective context has no say.
    for (const auto& [tracked, note] : notes_) {
      Value& value = *tracked->value;
      const bool has_escaped = note.is_a_must && value.is(State::SHARED) && !is_sole_owner(value.storage());
      if (has_escaped && value.policy() == Policy::MUST_RECOMPUTE)
        tracker_.table.set_policy(value, Policy::PREFER_RECOMPUTE);
    }
    if (recipe_) tracker_.table.remove_refs(recipe_->inputs);
  }

 private:
  struct Note {
    Tick saved_at;
    // It is an input of which only a part was copied, so a replay would not make this storage.
    bool is_partly_copied = false;
    bool is_a_must = false;
  };

  Input copy_input(const Tensor& tensor) {
    const Ref<Tracked> tracked = tracker_.track(tensor);
    if (!tracked || !tracked->weights.empty()) return {std::nullopt, true};
    auto copy = tracker_.snapshot(tracked, tensor);
    if (copy && copy->value->nbytes() != tracked->value->nbytes()) notes_[tracked].is_partly_copied = true;
    return {std::move(copy)};
  }

  void offer_copy(const Tensor& tensor, const View& copy, int64_t position) {
    Value& value = *copy.value;
    // A copy from before this region is, or may come to be, among what its replay starts from.
    if (!recipe_ || value.info->index < info_->index || value.recipe() || !value.is_on_hand()) return;
    if (const auto tracked = tracker_.find(tensor); tracked && notes_[tracked].is_partly_copied) return;
    // Among several ranks, this region may yet turn out to hold a collective.
    if (is_true(tracker_.ledger.host.attr("has_other_ranks")())) return;
    recipe_->copied_from[position] = (tensor.storage_offset() - copy.geometry.offset) * tensor.element_size();
    make_it(value, position, position);
  }

  void make_it(Value& value, int64_t position, int64_t complete_at) {
    if (positions_.insert(position).second && !tracker_.advice->has_cost_of(*info_))
      info_->seconds += tracker_.device.guess_seconds(0, value.nbytes() * kOpaqueFlopsPerByte);
    const uint64_t site = mix(mix(0, code_), value.info->index - info_->index);
    tracker_.set_maker(value, recipe_, position, site, false, complete_at);
    if (code_) value.info->opaque = code_;
  }

  // Whether its op's recipe cannot be relied on, while nothing relies on that recipe yet.
  static bool leans_on_opaque_code(Value& value) {
    if (!value.is(State::SHARED) || value.claims() || value.is_made_by_region()) return false;
    const Ancestry missing = missing_ancestry(value);
    return missing.empty() || std::ranges::any_of(missing, &Value::is_made_by_region);
  }

  Tracker& tracker_;
  const py::object call_, code_ = unless_none(call_.attr("code"));
  Ref<Info> info_;
  Ref<RegionRecipe> recipe_;
  std::unordered_map<Ref<Tracked>, Note> notes_;
  // Those of the values that it makes.
  std::set<int64_t> positions_;
  // Of the values that it was the first to save.
  std::vector<Ref<Info>> saved_;
  int64_t lockstep_events_ = 0;
  bool has_saved_ = false, has_had_window_ = false, has_closed_window_ = false, may_gather_ = false;
};
}  // namespace recomputed
