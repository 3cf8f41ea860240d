// The storages of one step, and the value that each holds now.
//
// Recipes have to read the bytes that their op read, though the program may write them later.
//
//   a result of a recorded op    has a recipe of its own
//   a weight                     is read in place, and copied when an op is about to write it
//   a large input                the same. It is *lent*
//   a small input                is copied at once, which is safe from any write. That is a *snapshot*
#pragma once

#include "engine.h"
#include "windows.h"

namespace recomputed {

// A view of a value.
struct View {
  Ref<Value> value;
  Geometry geometry;
};

class Tracker {
 public:
  Tracker(Engine& engine, Ref<Log> log, Ref<Advice> advice, const Op& clone)
      : engine(engine), log(std::move(log)), advice(std::move(advice)), clone_(clone) {}
  virtual ~Tracker() = default;

  Engine& engine;
  Ledger& ledger = engine.ledger;
  Table& table = engine.table;
  const Device& device = engine.device;
  const Ref<Log> log;
  const Ref<Advice> advice;
  // Names the values made from now on, for the profiler and for a prefetch of just those.
  py::object scope;
  Windows windows;
  // Whether a region is being replayed outside the table, so that new values stand for earlier ones.
  bool is_rebuilding = false;
  // Counts collectives, and reads of gathered weights outside their window. All ranks have to agree on those.
  int64_t lockstep_events = 0;
  // The highest index of a value that has been held with no recipe of its own.
  int64_t newest_without_recipe = -1;

  int64_t storage_count() const { return storage_count_; }
  int64_t copied_bytes() const { return copied_bytes_; }

  // Values and recipes

  uint64_t next_key(py::handle label) { return keys_.next(label); }

  Ref<Info> new_info(py::handle label, int64_t nbytes) {
    Ref<Info> info = log->add(label, nbytes);
    info->scope = scope;
    info->is_rebuilt = is_rebuilding;
    info->key = next_key(label);
    advice->match(*info);
    return info;
  }

  Ref<Value> new_value(py::handle label, int64_t nbytes) {
    return make<Value>(log, new_info(label, nbytes), nbytes);
  }

  // `info` stands for it in the log.
  void add_recipe(Recipe& recipe, const Ref<Info>& info) {
    recipe.index = log->recipe_count++;
    recipe.info = info;
    for (const auto& input : recipe.inputs)
      if (!input->weight()) info->inputs.push_back(input->info->index);
  }

  // `site` is the place in the program. Without `is_visited_apart`, one check counts for all its visits.
  void set_maker(Value& value, const Ref<Recipe>& recipe, int64_t position, uint64_t site,
                 bool is_visited_apart = false, int64_t complete_at = 0) {
    Info& info = *value.info;
    info.maker = recipe->info->index;
    info.site = site;
    info.visit = mix(site, is_visited_apart ? info.key : 0);
    info.needs_gathered = recipe->reads_gathered;
    for (const auto& input : recipe->inputs) info.needs_gathered |= input->info->needs_gathered;
    table.set_recipe(value, recipe, position, complete_at);
  }

  static void note_trunk(const Value& value) {
    Info& info = *value.info;
    for (const auto& input : value.recipe()->inputs) {
      if (input->saves() || input->is_lent() || input->weight()) continue;
      info.on_trunk |= input->info->on_trunk || input->uses() > 1;
      if (!input->is_anchor())
        info.trunk_length = std::max(info.trunk_length, input->info->trunk_length + (input->uses() > 1));
    }
  }

  // Finding storages

  Ref<Tracked> find(const Storage& storage) {
    const Ref<Tracked>* found = tracked_.find(storage);
    return found ? *found : nullptr;
  }

  Ref<Tracked> find(const Tensor& tensor) {
    if (tensor.is_sparse() || tensor.is_sparse_csr()) {
      // It may share its values with the dense tensor that it was made from.
      const Tensor values =
          device.launch([&] { return tensor.is_sparse() ? tensor._values() : tensor.values(); });
      return find(storage_of(values));
    }
    return find(storage_of(tensor));
  }

  // The tensor's storage, up to date with any write, or null if it cannot be followed.
  Ref<Tracked> track(const Tensor& tensor) {
    if (!device.is_ordinary(tensor)) return nullptr;
    const Storage& storage = tensor.storage();
    Ref<Tracked> tracked = find(storage);
    if (!tracked) {
      if (tensor.device() != device.id) return nullptr;
    } else if (!tracked->weights.empty()) {
      return note_weight_read(tracked, storage);
    } else if (!tracked->value->is_ours() && is_parameter(tensor)) {
      // An alias came first, such as `weight.detach()`, or the op that gathered the weight's data. Neither
      // says whose it is.
      disturb(tracked);
    } else {
      if (version_of(tensor) > tracked->version) {
        disturb(tracked);
        tracked->version = version_of(tensor);
      } else if (!storage.resizable() && !tracked->value->is_ours() && !tracked->value->may_meet_numpy()) {
        // NumPy has its memory, and writes without a trace. One of ours is just a reload's buffer.
        disturb(tracked);
      }
      return tracked;
    }
    if (!is_parameter(tensor)) return add(tensor, new_value(Labels::get().outside, size_of(storage)));
    return note_weight_read(track_weight(tensor, base_or_self(tensor)), storage);
  }

  // Ops on a DTensor reach the recorder as ops on its `shard`, which does not say whose it is.
  void track_shard(const Tensor& shard, const Tensor& parameter) {
    if (!device.has(shard) || !size_of(shard.storage())) return;
    if (const Ref<Tracked> known = find(shard)) {
      const Weight* weight = known->weights.empty() ? nullptr : known->weights[0]->weight();
      if (weight ? !weight->is_written() : known->value->is_ours()) return;
      disturb(known);
    }
    track_weight(shard, parameter);
  }

  // For what an op or a Function has just made.
  Ref<Tracked> add_result(const Tensor& tensor, const Ref<Value>& value) {
    ledger.limits->outlook->note(value->nbytes());
    ledger.limits->note_allocation(value->nbytes());
    return add(tensor, value);
  }

  // Backward gives the program a value that has been rebuilt or reloaded.
  void retrack(const Ref<Tracked>& tracked, const Storage& storage) {
    if (!storage.is_alias_of(tracked->value->storage()) || !tracked->storage.expired()) return;
    tracked->storage = storage.getWeakStorageImpl();
    tracked_[storage] = tracked;
  }

  // Backward is about to run unrecorded, and its hooks may write whatever the program holds.
  void untrack_the_unheld() {
    tracked_.retain([](bool is_alive, const Ref<Tracked>& tracked) {
      return is_alive && (tracked->value->saves() || !tracked->value->is(State::ABSENT));
    });
  }

  void untrack_all() { std::exchange(tracked_, {}), originals_ = {}, windows = {}; }

  // Weights

  // The value of the parameter that `tensor` views, if recipes may read that in place.
  Ref<Value> read_weight(Tracked& tracked, const Tensor& tensor) {
    keys_.read_weight(mix(engine.weights.add(tensor.storage()).number, tensor.storage_offset()));
    Ref<Value> value;
    if (is_parameter(tensor)) {
      const Tensor owner = base_or_self(tensor);
      auto own = std::ranges::find_if(tracked.weights, [&](const auto& each) {
        return each->weight() && each->weight()->owner.is_same(owner);
      });
      // It is too late to copy a changed one. Recipes that read the old value find that out.
      if (own != tracked.weights.end() && (*own)->intact_weight()) value = *own;
      else if (own != tracked.weights.end()) tracked.weights.erase(own);
      if (!value)
        add_weight(tracked, tensor, owner,
                   value = new_value(Labels::get().weight, size_of(tensor.storage())));
    } else {
      // An alias. It can only be told whose if one parameter has the whole storage.
      value = tracked.weights[0];
      if (tracked.weights.size() > 1 || !value->weight()) return nullptr;
      if (!value->is_gathered_weight() && size_of(value->weight()->owner) != value->nbytes()) return nullptr;
    }
    if (!value->intact_weight()) return nullptr;
    return value->is_gathered_weight() ? read_in_window(*value, tensor.storage()) : value;
  }

  // Writes

  static void expect_version_bump(const Ref<Tracked>& tracked) {
    if (tracked && tracked->weights.empty()) ++tracked->version;
  }

  // A program that swaps weights through a buffer still has each weight when the buffer gets the next.
  void note_copy(const Tensor& target, const Tensor& source) {
    if (target.requires_grad() || !device.has(target) || !device.has(source)) return;
    if (size_of(target) > kSmallBytes && size_of(target.storage()) == size_of(source.storage()))
      originals_[target.storage()] = {source.storage().getWeakStorageImpl(), counter_of(source)};
  }

  // Opaque code is about to get it. What cannot be made again has to be copied before a write.
  void expose(const Tensor& tensor, const py::object& code, bool is_written) {
    if (!find(tensor)) return;
    track(tensor);
    const Ref<Tracked> tracked = find(tensor);
    const Value& value = *tracked->value;
    const bool is_relied_on = value.is_ours() || (value.is_lent() && value.claims());
    if (is_relied_on && (is_written || (tracked->weights.empty() && !is_true(code.attr(NAME(calls))))))
      disturb(tracked);
    else if (tracked->weights.empty()) value.info->opaque = code;
  }

  // The storage is written, or may have been, in a way that cannot be replayed.
  void disturb(const Ref<Tracked>& tracked) {
    tracked->snapshot = {};
    const Value& old = *tracked->value;
    if (!tracked->weights.empty()) {
      // A copy of a changed one would be of bytes that no recipe has read.
      const Tensor original = original_of(*tracked);
      if (const Ref<Value> gathered = windows.withdraw(Storage(tracked->storage.lock())))
        table.retire_weight(gathered, ledger.copy_for_replays(*gathered));
      for (const auto& value : Values(tracked->weights)) {
        if (!value->weight() || !value->intact_weight()) continue;
        if (original.defined()) read_from(original, value);
        else table.retire_weight(value, ledger.copy_for_replays(*value));
      }
      if (Storage storage{tracked->storage.lock()}) tracked_.erase(storage);
    } else if (old.recipe() || old.uses() || old.is_in_tier()) {
      supersede(tracked, new_value(Labels::get().overwritten, old.nbytes()));
    }
  }

  // Weights are left alone unless `includes_weights`.
  void disturb(const Tensor& tensor, bool includes_weights = false) {
    if (const auto tracked = find(tensor); tracked && (includes_weights || tracked->weights.empty()))
      disturb(tracked);
  }

  void supersede(const Ref<Tracked>& tracked, const Ref<Value>& successor) {
    tracked->snapshot = {};
    const Ref<Value> old = tracked->value;
    if (Info& info = *successor->info; old->saves()) {
      info.saved_from = std::exchange(old->info->saved_from, std::nullopt);
      info.saved_last = old->info->saved_last;
      info.module = old->info->module;
      info.first_node = old->info->first_node, info.last_node = old->info->last_node;
      if (info.saved_from) advice->note_save(info, info.saved_last);
    }
    if (old->is(State::SHARED) && old->is_made_by_region()) table.set_recipe(*old, nullptr);
    Storage copy = old->is_lent()   ? ledger.copy_lent_value(*old)
                   : old->is_ours() ? ledger.copy_for_replays(*old)
                                    : Storage();
    table.supersede(tracked, successor, std::move(copy));
    windows.note_written(tracked);
    if (!successor->saves()) return;
    note_if_without_recipe(*successor);
    on_saved_value_written(tracked);
  }

  // Holding and copying what recipes read

  void share(const Ref<Tracked>& tracked, const Tensor& tensor) {
    tracked->counter = counter_of(tensor);
    if (Info& info = *tracked->value->info; !info.module) info.module = module_of(info);
    ledger.share(tracked, tensor.storage());
    note_if_without_recipe(*tracked->value);
    if (!tracked->value->recipe()) on_stuck(tracked->value->info);
  }

  // Lets recipes read the program's own storage, for as long as nothing is about to write it.
  void lend(const Ref<Tracked>& tracked, const Tensor& tensor) {
    const Ref<Value> value = tracked->value;
    if (!value->is_anchor()) ledger.anchor(value);
    if (value->is(State::ABSENT)) share(tracked, tensor);
    if (value->is_lent()) return;
    table.lend(*value);
    const auto* expected = advice->entry_for(*value->info);
    value->info->may_stay_lent = !expected || !expected->was_held;
  }

  struct Span {
    int64_t start, nbytes;
    bool is_whole;
  };

  // The bytes that a snapshot would have.
  static Span span_of(const Tracked& tracked, const Geometry& geometry) {
    // A kernel may sum in another order at another alignment.
    constexpr int64_t kAlignment = 256;
    const int64_t start = geometry.first_byte() / kAlignment * kAlignment, stop = geometry.end_byte();
    if (2 * (stop - start) >= tracked.value->nbytes())
      return {0, std::max(stop, tracked.value->nbytes()), true};
    return {start, stop - start, false};
  }

  static std::optional<View> reuse_snapshot(const Tracked& tracked, Geometry geometry) {
    const auto& [value, start] = tracked.snapshot;
    if (!value || geometry.first_byte() < start || geometry.end_byte() > start + value->nbytes() ||
        !(value->is_on_hand() || value->recipe()))
      return std::nullopt;
    geometry.offset -= start / geometry.itemsize();
    return View{value, std::move(geometry)};
  }

  // A private copy for recipes to read, unless that does not fit. Of a lent value, it can be put off.
  std::optional<View> snapshot(const Ref<Tracked>& tracked, const Tensor& tensor, bool is_put_off = false) {
    const Geometry geometry = Geometry::of(tensor);
    auto view = reuse_snapshot(*tracked, geometry);
    if (view && !(tracked->value->is_lent() && view->value->recipe() && !is_put_off)) return view;
    const Span span = span_of(*tracked, geometry);
    const Ref<Value> copy = new_value(Labels::get().copy, span.nbytes), source = tracked->value;
    tracked->snapshot = {copy, span.start};
    copied_.push_back(tracked);
    copied_bytes_ += span.nbytes;
    if (is_put_off) {
      add_copy_recipe(*copy, source, span.start);
      tracked->parts.push_back(tracked->snapshot);
    } else {
      fill(copy, source, tensor, span.start);
    }
    return reuse_snapshot(*tracked, geometry);
  }

  void end_forward() {
    // Writes may go unseen for a while, so the copies made so far are not to be used again.
    for (const auto& tracked : std::exchange(copied_, {})) tracked->snapshot = {};
    table.streams.note_current("a handle is replayed on a stream that no op has run on");
    ledger.end_forward();
  }

 protected:
  virtual py::object module_of(const Info& info) = 0;
  // A value is held, and has no recipe.
  virtual void on_stuck(const Ref<Info>& info) = 0;
  virtual void on_saved_value_written(const Ref<Tracked>& tracked) = 0;
  virtual void on_new_storage(const Ref<Tracked>& tracked) = 0;

 private:
  void note_if_without_recipe(const Value& value) {
    if (!value.recipe()) newest_without_recipe = std::max(newest_without_recipe, value.info->index);
  }

  Ref<Tracked> add(const Tensor& tensor, const Ref<Value>& value) {
    if (tracked_.size() >= most_tracked_) {
      tracked_.retain([](bool is_alive, const auto&) { return is_alive; });
      most_tracked_ = std::max(most_tracked_, 4 * tracked_.size());
    }
    auto tracked =
        make<Tracked>(storage_count_++, tensor.storage().getWeakStorageImpl(), value, version_of(tensor));
    const Ref<Tracked> replaced = std::exchange(tracked_[tensor.storage()], tracked);
    windows.note_written(tracked);
    on_new_storage(tracked);
    return tracked;
  }

  Ref<Tracked> track_weight(const Tensor& tensor, const Tensor& parameter) {
    const Ref<Tracked> tracked = add(tensor, new_value(Labels::get().weight, size_of(tensor.storage())));
    add_weight(*tracked, tensor, parameter, tracked->value);
    return tracked;
  }

  Ref<Tracked> note_weight_read(const Ref<Tracked>& tracked, const Storage& storage) {
    lockstep_events += tracked->value->is_gathered_weight() && !windows.find(storage);
    return tracked;
  }

  // Each window has a value of its own, since the weights may be updated between two.
  Ref<Value> read_in_window(const Value& gathered, const Storage& storage) {
    if (!windows.find(storage)) return nullptr;
    if (const Ref<Value> known = *windows.find(storage)) return known;
    const Ref<Value> value = new_value(Labels::get().weight, gathered.nbytes());
    Weight weight = *gathered.weight();
    weight.is_in_window = true;
    table.make_weight(*value, std::move(weight));
    // Gathering it again leaves no new version, whatever an optimizer has done to its shards.
    value->source_checksum = std::make_unique<Checksum>(device, storage);
    return *windows.find(storage) = value;
  }

  void add_weight(Tracked& tracked, const Tensor& tensor, const Tensor& parameter, const Ref<Value>& value) {
    const Tensor owner = is_parameter(tensor) ? parameter : tensor;
    const Storage& storage = tensor.storage();
    const Weights::Entry* known = engine.weights.find(storage);
    if (!known || !known->is_gathered.contains(owner.storage_offset())) {
      const bool has_alias = !known && count_owners(storage) > 1u + tensor.is_view();
      const auto [is_gathered, has_other_owner] =
          ledger.host.attr("add_weight")(parameter).cast<std::pair<bool, bool>>();
      engine.weights.add(storage).is_gathered[owner.storage_offset()] = is_gathered;
      ledger.verifier.has_doubts |= has_alias && !is_gathered;
      if (has_other_owner && !is_gathered) ledger.verifier.suspect_writes();
    }
    const bool is_gathered = engine.weights.add(storage).is_gathered[owner.storage_offset()];
    table.make_weight(*value,
                      {owner, counter_of(parameter), version_of(parameter), tracked.storage, is_gathered});
    if (device.is_accelerator && log->is_whole()) log->weights.emplace_back(parameter.getIntrusivePtr());
    if (parameter.requires_grad()) ledger.limits->outlook->note(size_of(owner));
    tracked.weights.push_back(value);
  }

  // The tensor that a weight's storage was copied from, if that still has the same bytes.
  Tensor original_of(const Tracked& tracked) {
    const Storage storage{tracked.storage.lock()};
    const Original* known = storage ? originals_.find(storage) : nullptr;
    const Storage source = known ? Storage(known->storage.lock()) : Storage();
    if (!source || source.is_alias_of(storage) || reinterpret_cast<uintptr_t>(source.data()) % 64) return {};
    const Ref<Tracked> other = find(source);
    if ((other && other->value->saves()) || std::ranges::none_of(tracked.weights, &Value::uses)) return {};
    Tensor original = Geometry::of_bytes(size_of(source)).on(source);
    original.unsafeGetTensorImpl()->set_version_counter(known->counter);
    table.streams.join("a weight is compared on another stream than wrote it");
    return ledger.verifier.are_equal(storage, source) ? original : Tensor();
  }

  void read_from(const Tensor& original, const Ref<Value>& value) {
    Ref<Tracked> tracked = find(original.storage());
    if (tracked && tracked->weights.empty()) disturb(tracked);
    if (!tracked || tracked->weights.empty()) tracked = add(original, value);
    tracked->weights.push_back(value);
    table.move_weight(value, {original, counter_of(original), version_of(original), tracked->storage});
    ledger.verifier.suspect_writes();
  }

  void add_copy_recipe(Value& copy, const Ref<Value>& source, int64_t start) {
    table.add_use(*source);
    const auto recipe = make<OpRecipe>(clone_, engine.settings);
    recipe->args = {Tensor(), c10::IValue()};
    recipe->operands.push_back({{0, -1}, source.get(), Geometry::of_bytes(copy.nbytes(), start)});
    recipe->add_input(source);
    add_recipe(*recipe, copy.info);
    set_maker(copy, recipe, 0, mix(mix(0, copy.info->label), source->info->label));
    copy.info->seconds = device.guess_seconds(2.0 * copy.nbytes());
  }

  void fill(const Ref<Value>& copy, const Ref<Value>& source, const Tensor& tensor, int64_t start) {
    copy->info->held_from = log->clock;
    if (source->recipe() && !source->is_made_by_region()) {
      add_copy_recipe(*copy, source, start);
      if (advice->action_for(*copy->info) == Action::RECOMPUTE && can_be_rebuilt(*copy, true)) return;
    }
    table.streams.note_current("a region's input is copied on a stream that no op has run on");
    if (!ledger.try_make_room(copy->nbytes())) return;
    table.hold(copy, ledger.copy_bytes(tensor.storage(), start, copy->nbytes()));
    ledger.anchor(copy);
  }

  struct Original {
    WeakStorage storage = no_storage();
    c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  };

  const Op& clone_;
  StorageMap<Original> originals_;
  Keys keys_;
  StorageMap<Ref<Tracked>> tracked_;
  // Past this, the entries of dead storages are cleared out.
  size_t most_tracked_ = 4096;
  int64_t storage_count_ = 0, copied_bytes_ = 0;
  std::vector<Ref<Tracked>> copied_;
};
}  // namespace recomputed
