// Admits every byte against the budget, and evicts or waits when it must. The plan is only advice.
//
// A saved storage stays `SHARED`, and uncounted, for as long as the program can reach it.
//
//   a = silu(h)        recorded
//   y = down(a)        saved: `a` is shared, since a variable still names it
//   return y           the program lets go of it
//   z = norm(y)        at this save the ledger finds that it is the only owner, and *takes it over*
//
// From then on nothing can write it, and evicting it really frees it. So no copy starts before a kernel has
// filled its tensor, and no write, seen or unseen, is lost.
#pragma once

#include "../uses.h"
#include "evictor.h"
#include "limits.h"
#include "recipes.h"
#include "verifier.h"

namespace recomputed {

class Ledger {
 public:
  Ledger(Table& table, py::object host, Ref<Limits> limits)
      : table(table), verifier(table, host), limits(std::move(limits)), host(std::move(host)) {}

  Table& table;
  Verifier verifier;
  Evictor evictor{table};
  const Ref<Limits> limits;
  // What the engine asks of Python: see `_step/host.py`.
  const py::object host;
  Ref<Advice> advice = make<Advice>();
  // Whether the program may be writing values that recipes depend on.
  bool in_forward = false;
  bool has_tier = false;
  // In a trial of `estimate` among other ranks, a step that does not fit still has to run all its
  // collectives. So it goes on with zeros for what it has lost, and fails at its very end.
  bool is_rehearsal = false;
  // How much is moved at a time, where that is cheaper than moving each value as soon as it can go.
  int64_t batch_bytes = 0;

  void begin_step() {
    evictor.prune();
    if (table.is_empty()) table.streams.forget();
    verifier.begin_step();
    shortage_ = {};
    was_pressed_ = has_verified_ = false;
  }

  void clear() {
    outbox_.clear();
    new_anchors_.clear();
    table.clear();
    evictor.prune();
    in_forward = false;
  }

  int64_t room_bytes() const { return limits->aim_bytes() - table.used_bytes(); }

  // Admitting

  void share(const Ref<Tracked>& tracked, const Storage& storage) {
    table.share(tracked, storage);
    in_forward = true;
  }

  // Holds `value`, though it is not saved, for the sake of the values made from it.
  void anchor(const Ref<Value>& value) {
    table.anchor(*value);
    new_anchors_.push_back(value);
    in_forward = true;
  }

  // The table is about to own it, so it must no longer be moved as managed state, as a cast of a weight is.
  void take_from_state(const Storage& storage) {
    if (limits->is_shared_with_state && Uses::instance().is_watched(storage))
      limit_.attr("take_from_state")(storage);
  }

  void drop_unused_anchors() {
    for (const auto& value : std::exchange(new_anchors_, {})) table.unanchor_if_unused(value);
  }

  // Autocast's cache has got, or given up, a cast of a weight.
  void count_weight_copy(const Value& value, int sign) {
    value.info->is_weight_copy = true;
    if (limits->activation_bytes == Limits::kUnlimited) return;
    if (sign > 0 && limits->cached_bytes > limits->cache_allowance_bytes) limit_.attr("warn_of_cache")();
    limits->cached_bytes = std::max<int64_t>(limits->cached_bytes + sign * value.nbytes(), 0);
    table.log->reserved_bytes = std::max(table.log->reserved_bytes, limits->reserved_bytes());
  }

  // Takes in all that has happened since the last look.
  void look() {
    table.streams.note_current("opaque code has run on a stream that no op has");
    if (table.is_poll_due()) table.reap();
    limits->is_stale = true;
    measure_if_due();
    if (const size_t count = table.shared().size()) {
      // The program lets go of most values within a few ops. The rest are looked at less often, as are those
      // that have outlived the forward.
      if (++looks_ * kRecent >= (in_forward ? count : kRecent * kRecent)) {
        looks_ = 0;
        take_over_released();
      } else if (in_forward) {
        take_over_released(kRecent);
      }
    }
    if (room_bytes() < 0) make_room(0);
  }

  // Opaque code is about to make that much, as a compiled block does, with no look on the way.
  void expect(int64_t nbytes) {
    if (nbytes <= limits->aim_bytes() / 4) return;
    take_over_released();
    try_make_room(std::min(nbytes, limits->aim_bytes()));
  }

  void take_over_released(size_t most_recent = SIZE_MAX) {
    Values released;
    for (auto each = table.shared().rbegin(); each != table.shared().rend() && most_recent--; ++each)
      if (is_sole_owner((*each)->storage()) && !(*each)->locks()) released.push_back(*each);
    while (!released.empty())
      if (Ref<Value> value = released.pop_back_val(); value->is(State::SHARED)) take_over(std::move(value));
  }

  // From here on writes go unseen, so recipes must stop depending on what the program still holds.
  void end_forward() {
    in_forward = false;
    if (!table.in_tier().empty()) table.ask(NAME(note_failure))();
    drop_unused_anchors();
    finally([&] { take_over_released(), send_outbox(); },
            [&] {
              for (const auto& value : snapshot_of(table.shared()))
                if (value->is(State::SHARED)) outlive_forward(value);
              drop_unused_anchors();
            });
    if (!is_rehearsal) raise_shortage();
  }

  // For work beside another task's forward. A shortage in that work cannot wait for the forward's end.
  auto pause_forward() {
    return c10::make_scope_exit([this, was = std::exchange(in_forward, false)] { in_forward |= was; });
  }

  bool has_fallen_short() const { return bool(shortage_); }

  void raise_shortage() {
    if (shortage_) throw_python(host.attr("budget_error")(std::exchange(shortage_, {})));
  }

  void abandon_held() {
    for (const auto& value : snapshot_of(table.held()))
      if (value->is(State::HELD) && !value->locks()) table.drop(value);
  }

  // Copies, for the replays that read a value which is about to be written

  // Of a value that is on hand.
  Storage copy_for_replays(Value& value) {
    if (!value.claims() || !value.storage() || (value.is_in_tier() && !value.transfer())) return {};
    return copy(value, 0, value.nbytes(), /*is_needed=*/true);
  }

  // Of a lent value. What may yet be dropped gets a copy too, if that is small.
  Storage copy_lent_value(Value& value) {
    const bool had_parts = copy_parts(value);
    const bool is_cheap = value.is_anchor() && !had_parts && value.nbytes() <= most_copied_bytes();
    if (!value.is_lent() || !value.is_as_recorded() || !(value.claims() || is_cheap)) return {};
    value.info->held_from = table.log->clock;
    return copy(value, 0, value.nbytes(), value.claims());
  }

  // The lent storages that replays need, unless copying them is too much. A write to one that stays lent
  // after the block is an error.
  std::vector<Ref<Tracked>> storages_to_recall() const {
    std::vector<Ref<Tracked>> needed;
    int64_t nbytes = 0;
    for (const auto& value : table.shared()) {
      if (!value->is_lent() || !value->claims()) continue;
      needed.push_back(value->tracked());
      for (const Snapshot& part : needed.back()->parts) nbytes += part.value->nbytes();
      if (needed.back()->parts.empty()) nbytes += value->nbytes();
    }
    if (nbytes > most_copied_bytes()) needed.clear();
    return needed;
  }

  // Making room

  void make_room(int64_t nbytes) {
    if (!try_make_room(nbytes))
      fall_short(host.attr("shortage")(table.used_bytes(), nbytes), [&] { return try_make_room(nbytes); });
  }

  // A forward goes on without what it has saved, and fails at its end, when all its needs are known.
  void fall_short(const py::object& shortage, c10::function_ref<bool()> fits) {
    if (in_forward) abandon_held();
    if (!is_rehearsal && (!in_forward || !fits())) throw_python(host.attr("budget_error")(shortage));
    if (!shortage_) shortage_ = shortage;
  }

  bool try_make_room(int64_t nbytes) {
    // A long replay frees and allocates with no unpack in between, and malloc keeps what is freed.
    if (nbytes) measure_if_due();
    if (nbytes > room_bytes() && limits->room_bytes && limits->is_stale) measure();
    if (nbytes > room_bytes()) {
      if (limits->room_bytes && table.used_bytes() + nbytes > *limits->room_bytes) trim(/*force=*/false);
      while (nbytes > room_bytes() && evict_one(table.used_bytes() + nbytes > limits->ceiling_bytes))
        continue;
      if (table.used_bytes() + nbytes > limits->ceiling_bytes) trim(/*force=*/true);
      if (table.used_bytes() + nbytes > limits->ceiling_bytes) return false;
    }
    if (limits->is_shared_with_state) limit_.attr(NAME(make_way))(table.used_bytes() + nbytes);
    table.log->peak_bytes = std::max(table.log->peak_bytes, table.used_bytes() + nbytes);
    return true;
  }

  // Does the cheapest thing that leads to less being held. Returns whether there was one.
  bool evict_one(bool takes_risks) {
    was_pressed_ = table.log->was_limited = true;
    send_outbox();
    if (table.reap() || table.free_held_back()) return true;
    // The host runs ahead, so it has not seen this copy end. The plan has timed it to be over by now.
    if (!table.leaving().empty() && table.device.is_accelerator && advice->has_plan())
      return table.finish_offload(table.leaving().front()), true;
    const auto victim = choose(/*is_hidden=*/false);
    if (!table.leaving().empty()) {
      const Ref<Value> oldest = table.leaving().front();
      if (!victim || victim->offer.rank != Rank::ORDINARY ||
          victim->offer.seconds_per_byte >= table.ask(NAME(wire_price))(oldest->nbytes()).cast<double>()) {
        if (victim) table.add_candidate(victim->value);
        return table.finish_offload(oldest), true;
      }
    }
    if (victim && victim->offer.rank == Rank::RISKY && !takes_risks)
      return table.add_candidate(victim->value), false;
    if (victim) evict(*victim);
    return victim.has_value();
  }

  // Frees a value that the program has brought back, and now wants gone.
  void give_up(const Ref<Value>& value) {
    if (!value->is(State::HELD) || value->locks()) return;
    if (value->is_in_tier()) table.drop(value);
    else if (can_be_rebuilt(*value)) drop(value);
  }

  // Calls `allocate`, and has Python make room each time that the device runs out of memory.
  template <class Allocate>
  void retrying(const Allocate& allocate) const {
    py::object fit_bytes;
    while (true) {
      try {
        allocate();
        break;
      } catch (const std::exception&) {
        if (!Device::is_out_of_memory(current_error())) throw;
        if (fit_bytes = unless_none(host.attr("relieve")()); !fit_bytes) throw;
      }
    }
    // Only now, because an allocation that nothing could make room for teaches nothing.
    if (fit_bytes) limit_.attr("lower_to")(fit_bytes);
  }

  // A copy that takes room.
  Storage copy_bytes(const Storage& source, int64_t start, int64_t nbytes) const {
    Storage copy;
    retrying([&] { copy = table.device.copy(source, start, nbytes); });
    return copy;
  }

 private:
  static constexpr size_t kRecent = 8;
  // Without a plan, offloads start at this share of the limit, so that they are done when the room is needed.
  static constexpr double kEarlyShare = 0.7;

  // Copies of inputs that are made just in case may take this much.
  int64_t most_copied_bytes() const { return limits->aim_bytes() / 4; }

  void measure() { limit_.attr(NAME(look))(table.measured_bytes(), table.log->clock); }
  void trim(bool force) { limit_.attr(NAME(trim))(table.measured_bytes(), py::arg("force") = force); }

  void measure_if_due() {
    if (limits->is_look_due(table.log->clock)) measure();
  }

  void outlive_forward(const Ref<Value>& value) {
    value->info->outlived_forward = true;
    if (value->recipe() || (value->uses() && !value->is_lent())) {
      cut_off(*value);
    } else if (value->is_lent() && !std::exchange(value->info->may_stay_lent, true) && value->claims()) {
      // Earlier steps let go of it by now, so what was made from it has left no checksum.
      verifier.suspect_writes();
    }
  }

  // Parts the storage from the value's past and from its descendants. Returns its new value.
  Ref<Value> cut_off(const Value& value) {
    auto successor = make<Value>(value.log, value.info, value.nbytes());
    table.supersede(value.tracked(), successor);
    return successor;
  }

  // Frees a lent value of the snapshots that have been put off. Returns whether there were any.
  bool copy_parts(Value& value) {
    const auto parts = std::exchange(value.tracked()->parts, {});
    if (parts.empty() || !value.is_as_recorded()) return false;
    table.locking(value, [&] {
      for (const auto& [part, start] : parts) {
        if (part->recipe() && part->is_dropped())
          if (Storage storage = copy(value, start, part->nbytes(), part->claims())) table.hold(part, storage);
        if (!part->recipe()) continue;
        part->info->held_from = table.log->clock;
        anchor(part);
        table.withdraw_recipe(*part);
      }
    });
    return true;
  }

  Storage copy(Value& value, int64_t start, int64_t nbytes, bool is_needed) {
    Storage result;
    table.locking(value, [&, source = value.storage()] {
      if (is_needed) make_room(nbytes);
      if (is_needed || try_make_room(nbytes)) result = copy_bytes(source, start, nbytes);
    });
    return result;
  }

  // Whether a shared storage is still what its recipe makes, and what other recipes have read.
  static bool is_unchanged(const Value& value) {
    if (!value.recipe() && !value.uses()) return true;
    // Memory that NumPy has had cannot be resized.
    return value.is_as_recorded() &&
           (value.storage().resizable() || value.may_meet_numpy() || value.is_lent());
  }

  void take_over(Ref<Value> value) {
    if (value->info->is_weight_copy) count_weight_copy(*value, -1);
    if (!is_unchanged(*value)) value = cut_off(*value);
    if (value->is_lent() && copy_parts(*value)) table.unanchor_if_unused(value), table.settle(value);
    if (!value->is(State::SHARED)) return;
    Info& info = *value->info;
    table.fix_size(*value);
    info.fate = Action::KEEP;
    if (!info.held_from && !info.outlived_forward) info.held_from = table.log->clock;

    const Action action = action_for(*value);
    if (action == Action::RECOMPUTE && drop_if_safe(value)) return;
    take_from_state(value->storage());
    if (action == Action::OFFLOAD || value->nbytes() > room_bytes() || was_pressed_) {
      if (offload_slice(value)) return;
    } else if (!has_verified_ && is_nearly_full(*value)) {
      verify_while_there_is_room();
    }
    table.hold(value, value->storage());
    if (value->is_claiming()) table.settle(value);
    limits->is_stale = true;
    if (action == Action::OFFLOAD) {
      outbox_.push_back(value);
      outbox_bytes_ += value->nbytes();
      if (value->policy() != Policy::NONE || outbox_bytes_ >= batch_bytes) send_outbox();
    }
    if (room_bytes() < 0 || table.used_bytes() > table.log->peak_bytes) make_room(0);
    const bool is_a_must =
        value->policy() == Policy::MUST_RECOMPUTE || value->policy() == Policy::MUST_OFFLOAD;
    if (is_a_must && info.fate != action && !shortage_)
      host.attr("check_policy")(static_cast<int>(value->policy()), info.label, value->nbytes());
    if (was_pressed_ && has_tier && !advice->has_plan()) evict_early();
  }

  Action action_for(const Value& value) {
    switch (value.policy()) {
      using enum Policy;
      case MUST_SAVE:
      case PREFER_SAVE: return Action::KEEP;
      case MUST_RECOMPUTE:
      case PREFER_RECOMPUTE: return Action::RECOMPUTE;
      case MUST_OFFLOAD:
      case PREFER_OFFLOAD: return Action::OFFLOAD;
      case NONE: break;
    }
    const Action action = value.saves() ? advice->action_for(*value.info) : Action::NONE;
    table.log->was_limited |= action > Action::KEEP;
    return action;
  }

  // `is_hidden` is for a transfer that nothing waits for.
  std::optional<Victim> choose(bool is_hidden) {
    link_prices_.clear();
    auto link_price = [&](const Value& value) {
      if (!has_tier && !value.is_in_tier()) return kInfinity;
      auto [entry, is_new] = link_prices_.emplace(2 * value.nbytes() + value.is_in_tier(), 0);
      if (is_new)
        entry->second = table.ask(NAME(price))(value.nbytes(), value.is_in_tier(), is_hidden).cast<double>();
      return entry->second;
    };
    return evictor.choose({link_price, *advice, limits->ceiling_bytes, limits->highest_ceiling_bytes});
  }

  void evict_early() {
    const double threshold = limits->aim_bytes() * kEarlyShare;
    while (table.used_bytes() - table.leaving_bytes() > threshold &&
           table.leaving_bytes() < limits->aim_bytes() - threshold &&
           tiers_can_take(limits->outlook->largest_bytes)) {
      const auto victim = choose(/*is_hidden=*/true);
      if (!victim) return;
      if (victim->offer.rank != Rank::ORDINARY) return table.add_candidate(victim->value);
      evict(*victim);
    }
  }

  void evict(const Victim& victim) {
    const auto& [value, offer] = victim;
    if (offer.way == Way::FREE) table.drop(value);
    else if (!(offer.way == Way::OFFLOAD ? offload(value) : drop(value))) table.add_candidate(value);
  }

  bool drop_if_safe(const Ref<Value>& value) {
    // The planner has seen to it that the rebuild fits.
    if (value->policy() == Policy::NONE && !advice->is_tight())
      return can_be_rebuilt(*value, /*trusts_claims=*/true) && drop(value);
    const Chain chain(*value);
    return chain && chain.peak_with_sources() <= limits->ceiling_bytes && drop(value);
  }

  bool drop(const Ref<Value>& value) {
    if (!verifier.allows(*value, room_bytes())) return table.withdraw_recipe(*value), false;
    verifier.before_drop(*value);
    table.drop(value);
    note_eviction(*value->info, Action::RECOMPUTE);
    return true;
  }

  bool offload(const Ref<Value>& value) {
    if (!tiers_can_take(value->nbytes()) || !table.start_offload(value)) return false;
    note_eviction(*value->info, Action::OFFLOAD);
    return true;
  }

  void send_outbox() {
    if (outbox_.empty()) return;
    outbox_bytes_ = 0;
    in_batch(table, [&] {
      for (const auto& value : std::exchange(outbox_, {}))
        if (value->is(State::HELD) && !value->is_in_tier()) offload(value);
    });
  }

  bool offload_slice(const Ref<Value>& value) {
    const Policy policy = value->policy();
    if (!has_tier || policy == Policy::MUST_SAVE || policy == Policy::PREFER_SAVE ||
        policy == Policy::MUST_RECOMPUTE)
      return false;
    const auto geometry = SliceRecipe::slice_of(*value);
    if (!geometry || !tiers_can_take(value->nbytes() / 4)) return false;
    table.streams.join("a slice is packed on another stream than wrote it");
    Storage storage;
    try {
      storage = SliceRecipe::pack(table.device, value->storage(), *geometry);
    } catch (const py::error_already_set& error) {
      if (!Device::is_out_of_memory(error.value())) throw;
      return false;
    }
    Info& info = *value->info;
    info.sent_bytes = size_of(storage);
    const auto packed = make<Value>(value->log, make<Info>(info.index, info.label, 0), size_of(storage));
    packed->info->module = info.module;
    const Ref<Value> spread = cut_off(*value);
    table.set_recipe(*spread, make<SliceRecipe>(packed, *geometry));
    table.hold(packed, std::move(storage));
    table.drop(spread);
    offload(packed);
    note_eviction(info, Action::OFFLOAD);
    make_room(0);
    return true;
  }

  void note_eviction(Info& info, Action action) {
    table.log->has_evicted = true;
    if (info.fate == Action::KEEP) info.fate = action;
  }

  bool is_nearly_full(const Value& value) const {
    const int64_t replay_bytes = value.recipe() ? value.recipe()->nbytes() : 0;
    return std::max(4 * limits->outlook->largest_bytes, 2 * replay_bytes) > room_bytes();
  }

  void verify_while_there_is_room() {
    has_verified_ = true;
    if (advice->has_plan()) return;
    for (const auto& value : snapshot_of(table.held()))
      if (value->is(State::HELD) && value->recipe() && !value->info->must_stay)
        verifier.allows(*value, room_bytes());
  }

  bool tiers_can_take(int64_t nbytes) { return has_tier && is_true(table.ask(NAME(can_take))(nbytes)); }

  const py::object limit_ = host.attr("limit");
  // What is to be offloaded with the next batch.
  std::vector<Ref<Value>> outbox_;
  int64_t outbox_bytes_ = 0;
  std::vector<Ref<Value>> new_anchors_;
  // Python's answers during one choice. Most values have one of a few sizes.
  std::map<int64_t, double> link_prices_;
  // The first thing in this forward that did not fit.
  py::object shortage_;
  size_t looks_ = 0;
  bool was_pressed_ = false, has_verified_ = false;
};
}  // namespace recomputed
