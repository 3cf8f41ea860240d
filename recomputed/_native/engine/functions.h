// Records a custom Function, which is also what a compiled graph is.
//
// Its ops are recorded like any others for as long as they are all that it does. Once it has shown kernels,
// they are only watched, and its results get one recipe: its `forward`, called again.
#pragma once

#include "capture.h"
#include "costs.h"
#include "probe.h"

namespace recomputed {

// A Function whose `forward` is running. `call` is a `FunctionCall` of `_record/function_call.py`.
class OpenFunction {
 public:
  // A trusted Function is one of torch's own, which has no kernels and no state.
  OpenFunction(Tracker& tracker, py::object call, Tensors arguments, bool is_trusted)
      : probe(make<Probe>(tracker.device, arguments)), tracker_(tracker), call_(std::move(call)) {
    if (!is_trusted) {
      tracker.ledger.verifier.relies_on_opaque_code = true;
      const py::object written = code_.attr(NAME(written));
      for (size_t i = 0; i < arguments.size(); ++i)
        tracker.expose(arguments[i], code_, has_kernels && written.contains(i));
      code_.attr(NAME(calls)) = code_.attr(NAME(calls)).cast<int64_t>() + 1;
      tracker.ledger.expect(code_.attr(NAME(made_bytes)).cast<int64_t>());
    }
    storages_before_ = tracker.storage_count();
    recipes_before_ = tracker.log->recipe_count;
  }

  const Ref<Probe> probe;

 private:
  Tracker& tracker_;
  const py::object call_, code_ = call_.attr(NAME(code));

 public:
  // As far as was known when it began.
  const bool has_kernels = is_true(code_.attr(NAME(has_kernels)));
  const bool is_compiled = is_true(code_.attr(NAME(is_compiled)));

  void note_new_storage(const Ref<Tracked>& tracked) { made_.push_back(tracked); }

  // A Function may reach activations that it was not given. Its kernels could write those unseen.
  void note_stranger(const Tensor& tensor) {
    const Ref<Tracked> tracked = tracker_.find(tensor);
    if (!tracked || tracked->index >= storages_before_ || probe->was_given(storage_of(tensor))) return;
    if (tracked->value->recipe()) {
      probe->forbid("it reads an activation that it was not given");
      tracker_.disturb(tracked);
    } else if (tracked->value->is_gathered_weight()) {
      probe->forbid("it reads sharded weights");
    }
  }

  // `tensors` are the arguments that a replay gets from the table, the other arguments, and the results.
  // `positions` says which argument each of the first two kinds is.
  void leave(Tensors tensors, const std::vector<int64_t>& positions, size_t operand_count,
             Probe* region_probe, bool in_region) {
    tensors_ = tensors, argument_count_ = positions.size(), operand_count_ = operand_count;
    const std::vector<size_t> fresh = fresh_results();
    const py::object own_obstacle = call_.attr(NAME(obstacle));
    std::string obstacle =
        own_obstacle.is_none() ? probe->obstacle(is_compiled) : own_obstacle.cast<std::string>();
    if (!obstacle.empty() && region_probe) region_probe->forbid("it calls " + name() + ", and " + obstacle);
    auto note_obstacle = [&] {
      if (!obstacle.empty()) tracker_.log->obstacle = name() + " is not called again, as " + obstacle;
    };
    if (!is_true(code_.attr(NAME(has_kernels)))) {
      if (std::ranges::all_of(fresh, [&](size_t t) { return has_recipe(tensors[t]); })) return;
      if (!obstacle.empty() || !operand_count) return note_obstacle();
      code_.attr(NAME(has_kernels)) = true;
    }

    // Whatever its ops have made or written, its kernels may have written too.
    for (const auto& made : std::exchange(made_, {}))
      if (Storage storage{made->storage.lock()};
          storage && !probe->was_given(storage) && made->weights.empty())
        tracker_.disturb(made);
    const py::object written = code_.attr(NAME(written));
    for (size_t t = 0; t < positions.size(); ++t) {
      is_written_.push_back(written.contains(positions[t]));
      const Ref<Tracked> tracked = is_written_[t] ? tracker_.find(tensors[t]) : nullptr;
      if (size_t* known = tracked ? position_of_target(tracked) : nullptr) *known = t;
      else if (tracked) targets_.emplace_back(tracked, t);
    }
    Ref<FunctionRecipe> recipe;
    if (obstacle.empty() && !(fresh.empty() && targets_.empty()) && !(recipe = make_recipe(fresh, in_region)))
      obstacle = "one of its arguments cannot be had again";
    note_obstacle();
    add_results(recipe, fresh);
  }

 private:
  std::string name() const { return py::str(code_); }

  bool has_recipe(const Tensor& tensor) const {
    const Ref<Tracked> tracked = tracker_.find(tensor);
    return tracked && tracked->value->recipe();
  }

  size_t* position_of_target(const Ref<Tracked>& tracked) {
    const auto found = std::ranges::find(targets_, tracked, &decltype(targets_)::value_type::first);
    return found == targets_.end() ? nullptr : &found->second;
  }

  // For each storage that the call has made, the position of its largest result.
  std::vector<size_t> fresh_results() const {
    std::vector<size_t> fresh;
    ska::flat_hash_map<StorageId, size_t> places;
    for (size_t t = argument_count_; t < tensors_.size(); ++t) {
      const Tensor& tensor = tensors_[t];
      if (!tracker_.device.has(tensor) || is_parameter(tensor)) continue;
      const Storage& storage = tensor.storage();
      const Ref<Tracked> tracked = tracker_.find(storage);
      const bool is_old = probe->was_given(storage) || (probe->has_found(storage) && !is_compiled);
      if (is_old || (tracked && tracked->index < storages_before_)) continue;
      const auto [entry, is_new] = places.emplace(id_of(storage), fresh.size());
      if (is_new) fresh.push_back(t);
      else if (size_of(tensor) > size_of(tensors_[fresh[entry->second]])) fresh[entry->second] = t;
    }
    return fresh;
  }

  Ref<FunctionRecipe> make_recipe(const std::vector<size_t>& fresh, bool in_region) {
    for (size_t t = 0; t < operand_count_; ++t) {
      const Ref<Tracked> tracked = tracker_.find(tensors_[t]);
      const size_t* target = tracked ? position_of_target(tracked) : nullptr;
      if (!is_written_[t] && !target) continue;
      // Its bytes from before the call are gone, so only a recipe from before the call can give them.
      const Value* old = target && *target < operand_count_ ? tracked->value.get() : nullptr;
      if (!old || old->is_ours() || !old->recipe() || old->is_made_by_region() ||
          old->recipe()->index >= recipes_before_)
        return nullptr;
    }
    std::vector<Tensor> results;
    for (size_t t : fresh) results.push_back(tensors_[t]);
    const Capture capture(tracker_, results, /*reads_any_size=*/true, in_region);
    auto recipe = make<FunctionRecipe>(call_);
    for (size_t t = 0; t < operand_count_; ++t) {
      const auto view = capture.view_of(tensors_[t]);
      if (!view) return nullptr;
      recipe->add_input(view->value);
      recipe->operands.push_back({{}, view->value.get(), view->geometry});
      if (is_written_[t]) recipe->written.push_back(view->value);
    }
    // Padding, as Inductor adds between rows, is never filled. So a checksum has to leave it out.
    for (size_t t : fresh)
      if (size_of(tensors_[t]) < size_of(tensors_[t].storage())) recipe->views[t] = Geometry::of(tensors_[t]);
    return recipe;
  }

  void add_results(const Ref<FunctionRecipe>& recipe, const std::vector<size_t>& fresh) {
    std::vector<size_t> made;
    for (const auto& [target, t] : targets_)
      if (recipe && t < operand_count_) made.push_back(t);
      else tracker_.disturb(target);
    made.insert(made.end(), fresh.begin(), fresh.end());
    Ref<Info> first;
    int64_t made_bytes = 0;
    for (size_t t : made) {
      const Tensor& tensor = tensors_[t];
      const Ref<Value> value = tracker_.new_value(code_, size_of(tensor.storage()));
      value->info->opaque = code_;
      made_bytes += value->nbytes();
      if (!first) first = value->info;
      const Ref<Tracked> tracked = tracker_.find(tensor);
      if (!tracked) tracker_.add_result(tensor, value);
      if (recipe) {
        if (!recipe->info) tracker_.add_recipe(*recipe, first);
        tracker_.set_maker(*value, recipe, t, mix(mix(0, code_), value->info->index - first->index));
        Tracker::note_trunk(*value);
      }
      if (tracked) tracker_.supersede(tracked, value), tracked->version = version_of(tensor);
    }
    for (py::handle dirty : call_.attr(NAME(dirty_tensors)))
      Tracker::expect_version_bump(tracker_.find(dirty.cast<Tensor>()));
    if (!first) return;
    code_.attr(NAME(made_bytes)) = made_bytes;
    if (!first->seconds)
      first->seconds = guess_opaque_seconds(tracker_.device, tensors_.slice(0, argument_count_), made_bytes);
    first->stopwatch = unless_none(call_.attr(NAME(stopwatch)));
  }

  // How many storages and recipes the step had before it.
  int64_t storages_before_ = 0, recipes_before_ = 0;
  // The storages that the step has met since.
  std::vector<Ref<Tracked>> made_;

  // During `leave`.
  Tensors tensors_;
  size_t argument_count_ = 0, operand_count_ = 0;
  std::vector<bool> is_written_;
  // The storages that it writes, each with the position of an argument on it.
  std::vector<std::pair<Ref<Tracked>, size_t>> targets_;
};
}  // namespace recomputed
