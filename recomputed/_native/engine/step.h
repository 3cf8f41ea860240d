// One step on one device: what autograd saves, and what backward asks for. Every step is this same kind.
#pragma once

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/function.h>

#include "queue.h"
#include "recorder.h"
#include "spans.h"

namespace recomputed {

class Step;

// A view of a storage in the table. The storage is wanted for as long as one of these lives.
struct Save {
  ~Save();

  Ref<Step> step;
  Ref<Tracked> tracked;
  Geometry geometry;
  c10::VariableVersion counter;
  int64_t version = counter.current_version();
};

// Who is asking for a saved tensor.
struct Asker {
  // One of torch's own nodes, which only reads it. Any other code may write it or save it again.
  bool only_reads = false;
  // A custom node, whose kernels may overwrite what they are given, as Inductor's do.
  bool is_custom = false, keeps_graph = false;
  // Whether a task awaits this backward, so that other tasks may be drawing random numbers.
  bool is_awaited = false;

  static Asker current() {
    const auto node = torch::autograd::get_current_node();
    if (!node) return {};
    // Python's nodes have an object from their birth, and their class is hidden from other libraries.
    const auto& pointee = *node;
    const std::string_view type = typeid(pointee).name();
    if (type.find("6PyNode") == type.npos && type.find("7CppNode") == type.npos)
      return {!c10::GradMode::is_enabled()};
    return {false, true, torch::autograd::get_current_graph_task_keep_graph()};
  }
};

// First among the bases of a step, so that the engine outlives the rest.
struct EngineOwner {
  Ref<Engine> own_engine;
};

class Step : EngineOwner, public Recorder, public Counted {
 public:
  // `owner` is a `Step` of `_step/step.py`.
  Step(py::handle owner, const Ref<Engine>& engine, Ref<Advice> advice, const Op& clone, const Op& cast)
      : EngineOwner{engine},
        Recorder(*engine, make<Log>(), std::move(advice), clone),
        owner_(owner),
        cast_(cast) {
    table.log = log;
    ledger.advice = this->advice;
    ledger.begin_step();
    engine->weights.forget_the_dead();
    if (engine->origins.size() > Log::kMostInfos) engine->origins.clear();
    if (engine->flops.size() > Log::kMostPoints) engine->flops.clear();
  }

  ~Step() override { forget_saves(); }

  // For the values made from now on that get no other.
  Policy scope_policy = Policy::NONE;
  // Whether the user has a policy to ask.
  bool has_policy = false;
  // Whether it has had a custom Function or a region, whose backward may run a forward.
  bool has_custom_code = false;

  py::object owner() const { return owner_(); }
  // What a tensor that is saved now has to keep alive. That includes `owner`.
  py::object keeper() const { return span_ ? span_->keeper : owner(); }
  bool is_valid() const { return !is_abandoned_ && generation_ == engine.generation; }
  bool has_saves() const { return !saved_.empty(); }
  // Whether a backward has run, and has left nothing to rebuild.
  bool is_spent() const { return backward_id_ != -1 && saved_.empty(); }

  Values saved_values(py::handle only_scope = {}) const {
    Values values;
    for (const auto& tracked : saved_)
      if (const auto& scope = tracked->value->info->scope; !only_scope || (scope && scope.equal(only_scope)))
        values.push_back(tracked->value);
    return values;
  }

  // Whether replays may come to read the program's own memory there: a weight's, or an input's.
  bool reads_in_place(const Storage& storage) {
    const Ref<Tracked> tracked = find(storage);
    return engine.weights.find(storage) || (tracked && tracked->value->is_lent());
  }

  // Forward. All that follows runs under the engine's lock.

  // Null for a tensor that is to be kept as plain autograd keeps it. `position` is its place among the
  // tensors that the innermost open region saves, or -1.
  std::unique_ptr<Save> pack(const Tensor& tensor, Policy policy, int64_t position) {
    if (!is_valid()) throw_python(ledger.host.attr("step_has_failed")());
    if (in_function()) forbid_call("it builds a graph of its own");
    log->end_wait();
    engine.has_saved_in_backward |= torch::autograd::get_current_graph_task_id() != -1;
    const Ref<Tracked> tracked = track(tensor);
    if (!tracked || !tracked->weights.empty()) {
      if (ledger.limits->room_bytes) ledger.look();
      return nullptr;
    }
    const Ref<Value> value = tracked->value;
    OpenRegion* region = position >= 0 ? regions_.back().get() : nullptr;
    choose_policy(*value, tensor, region && region->insists_on(tracked) ? Policy::MUST_RECOMPUTE : policy);
    if (!value->saves()) value->info->module = module_of(*value->info);
    value->info->saved_last = log->clock;
    value->info->last_node = at::sequence_number::peek();
    if (!value->saves()) value->info->first_node = value->info->last_node;
    windows.note_save(tracked, value->info->last_node - 1);
    for (const auto& each : regions_) each->note_save(*value);
    log->signature = mix(log->signature, value->info->key);
    auto save = add_save(tracked, Geometry::of(tensor), counter_of(tensor));
    if (value->is(State::ABSENT)) {
      share(tracked, tensor);
      if (is_weight_copy(*value)) ledger.count_weight_copy(*value, 1);
    }
    queue_.reset();
    ledger.limits->outlook->mark(log->clock);
    ledger.look();
    tick();
    if (region) region->add_saved(tracked, position);
    else if (span_) span_->add_saved(tracked);
    return save;
  }

  // For if these come to be saved. `MUST_RECOMPUTE` binds the open region alone.
  void hint(Tensors tensors, Policy policy) {
    for (const Tensor& tensor : tensors) {
      const Ref<Tracked> tracked = track(tensor);
      if (tracked && policy != Policy::MUST_RECOMPUTE) table.set_policy(*tracked->value, policy);
      else if (tracked && in_region()) regions_.back()->insist_on(tracked);
    }
  }

  Ref<Probe> enter_function(py::object call, Tensors arguments, bool is_trusted) {
    has_custom_code = true;
    function_ = std::make_unique<OpenFunction>(*this, std::move(call), arguments, is_trusted);
    return function_->probe;
  }

  void leave_function(Tensors tensors, const std::vector<int64_t>& positions, size_t operand_count) {
    function_->leave(tensors, positions, operand_count, region_probe.get(), in_region());
    function_.reset();
  }

  // It has raised. Returns whether it was still open.
  bool forget_function() { return std::exchange(function_, nullptr) != nullptr; }

  // Returns the one that was open, or null.
  Ref<RegionSpan> set_span(Ref<RegionSpan> span) { return std::exchange(span_, std::move(span)); }

  // `position` is that of the first input in the region around this one, or -1.
  void enter_region(py::object call, Tensors tensors, std::vector<py::object> kept, int64_t position) {
    has_custom_code = true;
    // It copies its inputs, so a plan that was made with it does not suit a step without it.
    log->signature = mix(log->signature, Labels::get().region);
    auto region = std::make_unique<OpenRegion>(*this, std::move(call));
    region->enter(tensors, std::move(kept), position >= 0 ? regions_.back().get() : nullptr, position);
    regions_.push_back(std::move(region));
  }

  OpenRegion& innermost_region() { return *regions_.at(regions_.size() - 1); }

  // If it has to replay like a region on its own, returns a save of each input that has a usable copy.
  std::optional<std::vector<std::unique_ptr<Save>>> exit_region(bool has_raised) {
    const auto region = std::move(regions_.back());
    regions_.pop_back();
    std::optional<std::vector<std::unique_ptr<Save>>> saves;
    finally(
        [&] {
          if (has_raised || !region->needs_lockstep() || region->is_automatic()) return;
          saves.emplace();
          region->log_as_dropped();
          for (const auto& input : region->inputs)
            saves->push_back(input.copy ? save_copy(*input.copy) : nullptr);
          region->withdraw();
        },
        [&] { region->exit(); });
    return saves;
  }

  // FSDP2 has gathered these `weights` for a module's forward. See windows.h.
  void open_window(uintptr_t module, Tensors weights) {
    if (!windows.open(module, weights)) return;
    forbid_call("it calls a sharded module");
    for (const auto& region : regions_) region->note_window(/*opens=*/true);
  }

  // It is about to free them. Backward gathers them again before it runs `last_node`, if there is one.
  void close_window(uintptr_t module, Tick last_node) {
    const auto [weights, written, saves] = windows.close(module);
    for (const auto& region : regions_) region->note_window(/*opens=*/false);
    ledger.take_over_released();
    for (const auto& tracked : written) {
      const Value& value = *tracked->value;
      if (!value.info->needs_gathered || !value.recipe() || value.is_ours() || tracked->storage.expired())
        continue;
      supersede(tracked, new_value(Labels::get().gathered, value.nbytes()));
      if (tracked->value->recipe()) table.withdraw_recipe(*tracked->value);
    }
    // An auxiliary loss may be made after the module's result, and its backward then comes first.
    for (const auto& [tracked, node] : saves)
      if (const Ref<Value> value = tracked->value; Tick(node) > last_node && value->info->needs_gathered)
        keep_for_good(value);
    for (const auto& weight : weights) table.end_window(*weight);
  }

  void before_backward() {
    if (in_function()) forbid_call("it runs a backward");
    end_forward();
    untrack_the_unheld();
  }

  // Backward

  bool needs_global_random_state(const Save& save) {
    enter_backward();
    Value& value = *save.tracked->value;
    return value.is_dropped() && Chain(value).any_recipe(&Recipe::sets_global_random_state);
  }

  // Brings the value back, and starts on those that come next.
  Tensor unpack(const Save& save, const Asker& asker) {
    enter_backward();
    const auto paused = ledger.pause_forward();
    if (ledger.is_rehearsal && ledger.has_fallen_short()) return stand_in_for(save, asker);
    const Ref<Value> value = save.tracked->value;
    Info& info = *value->info;
    if (!info.first_use) advice->note_first_use(info, *(info.first_use = log->clock));
    info.last_use = log->clock;
    ledger.limits->note_allocation(value->nbytes());
    Tensor tensor;
    Ref<Queue> queue;
    table.locking(*value, [&] {
      ledger.look();
      start_urgent_reload(ledger, value, /*is_ahead=*/false);
      if (!queue_ && (!table.in_tier().empty() || (table.streams.has_side && log->has_evicted)))
        queue_ = make<Queue>(ledger, saved_values());
      if ((queue = queue_)) queue->visit(*value);
      if (queue && !table.in_tier().empty()) queue->start_next_reloads();
      if (value->is(State::ABSENT) || value->is(State::ARRIVING)) {
        restore(ledger, value, /*is_ahead=*/false);
        // What the replay has made on its way would else stay for an op that ran out of memory beside it.
        if (table.used_bytes() > ledger.limits->known_fit_bytes) ledger.try_make_room(0);
      }
      tensor = hand_out(save, asker);
    });
    if (value != save.tracked->value) table.settle(value);
    if (queue && table.streams.has_side) queue->replay_on_side(!asker.is_awaited);
    tick();
    return tensor;
  }

  void release(const Ref<Tracked>& tracked) {
    if (!is_valid()) return;
    if (tracked->value->saves() == 1) {
      tracked->value->info->saved_until = log->clock;
      saved_.erase(tracked);
    }
    table.remove_saves(tracked->value, 1);
  }

  void end_backward() {
    queue_.reset();
    table.streams.wait_for_side("the optimizer may write what a replay reads");
    ledger.evictor.prune();
    while (saved_.empty() && table.free_held_back()) continue;
    log->mark_level(table.used_bytes());
  }

  // `replay` runs a region again that has no recipe, and packs what that saves.
  void replay_region(bool is_ahead, const py::function& replay) {
    const int64_t before = log->made_bytes, first = log->info_count;
    auto leave = c10::make_scope_exit([&, was = std::exchange(is_rebuilding, true)] { is_rebuilding = was; });
    timing_replay(ledger, replay);
    ++log->replays[is_ahead];
    const py::object module = first < std::ssize(log->infos) ? log->infos[first]->module_name() : py::str();
    table.events.emplace_back("replay", log->made_bytes - before, is_ahead, module);
  }

  // Whether a worker may run `chain` while the program goes on. If so, it is taken to.
  bool leave_to_worker(const Chain& chain) {
    if (chain.any_recipe(std::not_fn(&Recipe::can_run_on_worker))) return false;
    for (const auto& link : chain.links)
      for (const auto& input : link.recipe->inputs)
        if (input->weight()) read_in_background_.insert(input);
    return true;
  }

  // Not for the worker: a write that is under way has not yet moved its version.
  void check_background_reads() {
    if (read_in_background_.empty()) return;
    for (const auto& value : read_in_background_)
      if (value->weight() && !value->intact_weight())
        throw_python(ledger.host.attr("written_during_prefetch")());
    read_in_background_.clear();
  }

  // The end

  void end_block() {
    finally(
        [&] {
          end_forward();
          ledger.raise_shortage();
          for (const auto& tracked : ledger.storages_to_recall()) disturb(tracked);
          ledger.drop_unused_anchors();
          Verifier& verifier = ledger.verifier;
          const bool can_tell_aliases = saved_.empty() && verifier.has_doubts;
          if (can_tell_aliases ? engine.weights.have_alias() : !verifier.sources_in_place().empty())
            verifier.suspect_writes();
        },
        [&] {
          log->has_left_block = true;
          untrack_all();
          end_backward();
        });
  }

  // Lets go of everything now. A traceback keeps the graph alive for as long as anyone looks at it.
  void abandon() {
    if (is_valid()) {
      for (const auto& value : saved_values()) table.remove_saves(value, value->saves());
      ledger.drop_unused_anchors();
    }
    is_abandoned_ = true;
    ledger.verifier.forget_pending();
    forget_saves();
    untrack_all();
    end_backward();
  }

 private:
  void forget_saves() {
    for (const auto& tracked : std::exchange(saved_, {}))
      if (generation_ != engine.generation) Table::orphan(*tracked->value);
  }

  void tick() {
    ++log->clock;
    log->mark_level(table.used_bytes());
  }

  void choose_policy(Value& value, const Tensor& tensor, Policy given) {
    using enum Policy;
    const Policy fallback = value.policy() != NONE || value.saves() ? value.policy() : scope_policy;
    if (given != NONE || fallback != value.policy())
      table.set_policy(value, given != NONE ? given : fallback);
    // A selective context has asked that this custom op run once, and a check of a replay would run it too.
    if (given == MUST_SAVE && dynamic_cast<OpRecipe*>(value.recipe().get()) && value.recipe()->is_opaque)
      table.withdraw_recipe(value);
    const Policy policy = value.policy();
    if (!has_policy || value.saves() || policy == MUST_SAVE || policy == MUST_RECOMPUTE ||
        policy == MUST_OFFLOAD)
      return;
    const auto answer = owner().attr(NAME(ask_policy))(value.info->label, tensor, value.nbytes()).cast<int>();
    if (answer) table.set_policy(value, static_cast<Policy>(answer));
  }

  py::object module_of(const Info& info) override {
    if (const auto found = engine.origins.find(info.key);
        found != engine.origins.end() && found->second.module)
      return found->second.module;
    py::object name = owner().attr(NAME(current_module))();
    if (log->is_whole()) engine.origins[info.key].module = name;
    return name;
  }

  // A cast of a parameter, which autocast's cache may hold on to.
  bool is_weight_copy(const Value& value) const {
    return value.info->label.is(cast_.python) && value.recipe() && value.recipe()->inputs.size() == 1 &&
           value.recipe()->inputs[0]->weight();
  }

  std::unique_ptr<Save> add_save(const Ref<Tracked>& tracked, Geometry geometry,
                                 c10::VariableVersion counter) {
    Info& info = *tracked->value->info;
    if (!tracked->value->saves()) {
      tracked->geometry = geometry;
      if (info.label.is(Labels::get().outside) && 2 * geometry.nbytes() < info.nbytes)
        info.viewed_bytes = geometry.nbytes();
      saved_.insert(tracked);
    } else if (tracked->geometry != geometry) {
      tracked->geometry.reset();
      if (info.viewed_bytes)
        info.viewed_bytes = std::min(*info.viewed_bytes + geometry.nbytes(), info.nbytes);
    }
    info.saved_from = info.saved_from.value_or(log->clock);
    advice->note_save(info, log->clock);
    table.add_save(tracked);
    return std::unique_ptr<Save>(new Save{ref(this), tracked, std::move(geometry), std::move(counter)});
  }

  // Null if the plan has skipped the copy, counting on values that are gone.
  std::unique_ptr<Save> save_copy(const View& view) {
    const auto& [copy, geometry] = view;
    if (!copy->is_on_hand() && !can_be_rebuilt(*copy)) return nullptr;
    if (Info& info = *copy->info; !info.saved_from) {
      info.saved_last = log->clock;
      info.first_node = info.last_node = at::sequence_number::peek();
      if (info.fate == Action::NONE) info.fate = copy->is_on_hand() ? Action::KEEP : Action::RECOMPUTE;
    }
    const WeakStorage storage = copy->storage() ? copy->storage().getWeakStorageImpl() : no_storage();
    auto save =
        add_save(copy->tracked() ? copy->tracked() : make<Tracked>(-1, storage, copy, 0), geometry, 0);
    table.settle(copy);
    return save;
  }

  // At any unpack. It acts on the first of each backward call.
  void enter_backward() {
    log->end_wait();
    const int id = torch::autograd::get_current_graph_task_id();
    // To end a forward that runs beside this backward would cost it its recipes, at every op.
    if (ledger.in_forward && has_recorded_ && id != -1 && id == backward_id_)
      ledger.verifier.suspect_writes();
    else if (ledger.in_forward) end_forward();
    check_background_reads();
    if (id == -1 || std::exchange(backward_id_, id) == id) return;
    has_recorded_ = false;
    queue_.reset();
    owner().attr("enter_backward")();
  }

  Tensor hand_out(const Save& save, const Asker& asker) {
    const Ref<Value> value = save.tracked->value;
    Storage storage = table.read(*value);
    table.streams.join("backward reads what another stream wrote");
    if (asker.is_custom && !value->is(State::SHARED)) {
      if (value->info->is_in_region && asker.keeps_graph) {
        storage = device.copy(storage, 0, value->nbytes());
      } else if (value->recipe() || value->is_in_tier() || value->uses()) {
        Storage copy = ledger.copy_for_replays(*value);
        table.supersede(save.tracked, make<Value>(value->log, value->info, value->nbytes()), std::move(copy));
      }
    }
    if (!asker.only_reads) retrack(save.tracked, storage);
    Tensor tensor = save.geometry.on(std::move(storage));
    // If it is written or saved again, this lets that be noticed.
    tensor.unsafeGetTensorImpl()->set_version_counter(save.counter);
    return tensor;
  }

  Tensor stand_in_for(const Save& save, const Asker& asker) {
    ledger.abandon_held();
    if (save.tracked->value->is(State::SHARED)) return hand_out(save, asker);
    const Storage zeros = device.allocate(save.geometry.end_byte());
    device.launch([&] { Geometry::of_bytes(size_of(zeros)).on(zeros).zero_(); });
    return save.geometry.on(zeros);
  }

  void keep_for_good(const Ref<Value>& value) {
    if (!value->saves() || !value->recipe() || ledger.has_fallen_short()) return;
    table.locking(*value, [&] {
      if (value->is_dropped()) restore(ledger, value, /*is_ahead=*/true);
      table.withdraw_recipe(*value);
    });
  }

  const py::weakref owner_;
  const Op& cast_;
  const int64_t generation_ = engine.generation;
  bool is_abandoned_ = false;
  int backward_id_ = -1;
  ska::flat_hash_set<Ref<Tracked>> saved_;
  Ref<Queue> queue_;
  // That of the innermost region that runs as plain code.
  Ref<RegionSpan> span_;
  // Weights that a worker has read while the program ran, and may have been writing.
  std::unordered_set<Ref<Value>> read_in_background_;
};

inline Save::~Save() {
  step->engine.run_soon([step = step, tracked = std::move(tracked)] { step->release(tracked); });
}
}  // namespace recomputed
