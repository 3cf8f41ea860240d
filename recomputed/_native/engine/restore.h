// Brings a value back to the device, by a reload or by a chain of replays.
#pragma once

#include <set>

#include "ledger.h"

namespace recomputed {

// Runs one chain. What it makes stays on the device for as long as anything claims it.
class Replay : public Workspace {
 public:
  Replay(Ledger& ledger, const Chain& chain, bool is_ahead)
      : Workspace(ledger.table.device), ledger_(ledger), chain_(chain), is_ahead_(is_ahead) {
    for (const auto& link : chain.links)
      for (const auto& output : link.outputs) made_.push_back(output.get());
    std::ranges::sort(made_);
  }

  void run() {
    // Each value made here is locked from now until its last reader has run, so the chain always gets on.
    // A source may be evicted while it waits, but only as a last resort.
    for (const auto& link : chain_.links) reserve(*link.recipe, 1);
    size_t next = 0;
    auto release_next = [&] {
      const Recipe& recipe = *chain_.links[next++].recipe;
      reserve(recipe, -1);
      table_.settle(recipe.inputs);
    };
    finally(
        [&] {
          table_.streams.join("a replay reads what another stream wrote");
          while (next < chain_.links.size()) run_one(*chain_.links[next].recipe), release_next();
        },
        [&] {
          while (next < chain_.links.size()) release_next();
        });
  }

  Storage read(Value& value) override;

  Storage take(Value& value) override {
    Storage storage = read(value);
    const bool is_last_reader =
        value.claims() == 1 && value.locks() == 2 && !value.saves() && !value.is_anchor();
    // The other owner is `storage`.
    if (!is_last_reader || !is_made(value) || in_region_ || count_owners(storage) > 2)
      return device.copy(storage, 0, value.nbytes());
    table_.free(ref(&value));
    return storage;
  }

  bool wants(const Value& value) const override {
    const bool is_needed = value.saves() || value.claims() || value.locks() || value.is_anchor();
    return is_needed && value.is(State::ABSENT) && (!value.is_in_tier() || is_made(value));
  }

  void deliver(Value& value, Storage storage) override {
    if (const int64_t nbytes = storage ? size_of(storage) : 0; !storage || nbytes != value.nbytes())
      throw_python(ledger_.host.attr("other_size")(value.info->label, nbytes, value.nbytes()));
    ledger_.verifier.after_replay(value, storage);
    ledger_.take_from_state(storage);
    if (in_region_) ledger_.make_room(value.nbytes());
    table_.hold(ref(&value), std::move(storage));
    if (in_region_) unfinished_.push_back(ref(&value));
    table_.settle(ref(&value));
  }

 private:
  bool is_made(const Value& value) const { return std::ranges::binary_search(made_, &value); }

  void reserve(const Recipe& recipe, int change) {
    for (const auto& input : recipe.inputs)
      if (is_made(*input)) table_.lock(*input, change);
      else table_.await(*input, change);
  }

  void run_one(Recipe& recipe);

  Ledger& ledger_;
  Table& table_ = ledger_.table;
  const Chain& chain_;
  const bool is_ahead_;
  c10::SmallVector<const Value*, 8> made_;
  bool in_region_ = false;
  // What the running region has delivered. It does so at each save, which may come before the tensor is
  // filled.
  Values unfinished_;
};

// Says why a value that has been dropped cannot be had.
[[noreturn]] inline void raise_lost(const Ledger& ledger, const Value& value) {
  const py::object& label = value.info->label;
  const bool has_fault = !ledger.table.transfers.attr("fault").is_none();
  std::vector<const Value*> ancestry{&value};
  std::set<const Value*> seen{&value};
  for (size_t i = 0; i < ancestry.size(); ++i) {
    const Value& current = *ancestry[i];
    if (current.is_gathered_weight() && current.is_readable_in_place() && !current.intact_weight())
      throw_python(ledger.host.attr("weight_is_sharded")(label, value.info->module_name()));
    if (current.weight() && !current.intact_weight())
      throw_python(ledger.host.attr("weight_was_written")(label, current.weight()->owner));
    const bool is_unwritten =
        current.is_lent() ? current.is_as_recorded() : current.is_on_hand() || has_fault;
    if (current.info->was_lent && !is_unwritten)
      throw_python(ledger.host.attr("input_was_written")(label, current.nbytes()));
    if (!current.recipe() || current.is_on_hand()) continue;
    for (const auto& input : current.recipe()->inputs)
      if (seen.insert(input.get()).second) ancestry.push_back(input.get());
  }
  throw_python(ledger.host.attr("lost")(label));
}

// The disk serves low priorities first.
inline void start_reload(Ledger& ledger, const Ref<Value>& value, int64_t priority, bool is_ahead) {
  ledger.make_room(value->nbytes());
  ledger.retrying([&] { ledger.table.start_reload(value, priority, is_ahead); });
}

inline void start_urgent_reload(Ledger& ledger, const Ref<Value>& value, bool is_ahead) {
  if (value->is_in_tier() && value->is(State::ABSENT)) start_reload(ledger, value, -1, is_ahead);
}

template <class Work>
void timing_replay(const Ledger& ledger, const Work& work) {
  if (ledger.table.device.is_accelerator) return within(ledger.host.attr(NAME(timing_replay))(), work);
  const Ref<Log> log = ledger.table.log;
  auto stop = c10::make_scope_exit([&, start = now(), before = log->replay_seconds] {
    const double end = now();
    // One replay may have to start another, whose time is part of this one's.
    log->replay_seconds = before + end - start;
    if (log->replay_spans.size() < Log::kMostPoints)
      log->replay_spans.emplace_back(start - log->started_at, end - log->started_at);
  });
  work();
}

// The caller has locked `value`, so that it stays.
inline void restore(Ledger& ledger, const Ref<Value>& value, bool is_ahead) {
  Table& table = ledger.table;
  start_urgent_reload(ledger, value, is_ahead);
  if (value->is(State::ARRIVING)) table.finish_reload(value);
  if (!value->is(State::ABSENT)) return;
  const Chain chain(*value);
  if (!chain) raise_lost(ledger, *value);
  const ProfilerLabel label("replay", *value->info);
  timing_replay(ledger, [&] { Replay(ledger, chain, is_ahead).run(); });
  ++table.log->replays[is_ahead];
  table.events.emplace_back("replay", value->nbytes(), is_ahead, value->info->module_name());
}

inline void restore_ahead(Ledger& ledger, const Ref<Value>& value) {
  finally([&] { ledger.table.locking(*value, [&] { restore(ledger, value, /*is_ahead=*/true); }); },
          [&] { ledger.table.settle(value); });
}

inline Storage Replay::read(Value& value) {
  if (value.is_read_in_place() && !value.is_readable_in_place()) raise_lost(ledger_, value);
  Storage storage = table_.read(value);
  if (!storage) raise_lost(ledger_, value);
  ledger_.verifier.check_source(value, storage);
  return storage;
}

inline void Replay::run_one(Recipe& recipe) {
  for (const auto& input : recipe.inputs) table_.lock(*input, 1);
  auto unlock = c10::make_scope_exit([&] {
    for (const auto& input : recipe.inputs) table_.lock(*input, -1);
  });
  ledger_.retrying([&] {
    for (const auto& input : recipe.inputs)
      if (input->is(State::ABSENT) || input->is(State::ARRIVING)) restore(ledger_, input, is_ahead_);
    ledger_.make_room(recipe.nbytes());
    in_region_ = recipe.is_region;
    finally([&] { recipe.replay(*this), unfinished_.clear(); },
            [&] {
              for (const auto& value : std::exchange(unfinished_, {}))
                if (value->is(State::HELD) || value->is(State::LEAVING)) table_.drop(value);
            });
  });
  ++table_.log->replayed_ops;
  table_.log->replayed_bytes += recipe.nbytes();
}
}  // namespace recomputed
