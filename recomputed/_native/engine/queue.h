// Orders values by when backward will need them, and brings them back as far ahead as there is room.
//
//   need a   need b   done a   need c   done b   need d ...
//   ^ cursor
//
// A reload that starts now takes its room at every point up to its use. So the walk keeps the highest level
// that the work before it will reach, and stops at the first reload that would not fit on top of that.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include "restore.h"

namespace recomputed {

class Queue : public Counted {
 public:
  // How many entries an unpack looks at.
  static constexpr size_t kLookahead = 128;

  Queue(Ledger& ledger, const Values& saved) : ledger_(ledger) {
    for (const auto& value : saved) uses_[value.get()] = {value->info->due_first, value->info->due_last};
    for (const auto& [value, use] : with_ancestors(saved)) {
      if (use.first == use.last && !uses_.count(value) && !value->is_on_hand()) {
        entries_.push_back({use.first, PASS, ref(value)});
      } else {
        entries_.push_back({use.first, NEED, ref(value)});
        entries_.push_back({use.last, DONE, ref(value)});
      }
    }
    std::ranges::sort(entries_, {}, [](const Entry& entry) {
      return std::tuple(entry.tick, entry.kind == DONE, entry.value->info->index);
    });
    int64_t priority = 0;
    for (Entry& entry : entries_)
      entry.priority = std::exchange(priority, priority + (entry.kind == NEED && entry.value->saves()));
  }

  // Backward is at a use of `value`, whether or not that was expected now.
  void visit(Value& value) {
    const auto found = uses_.find(&value);
    if (found == uses_.end() || (found->second.is_visited && value.saves() != 1)) return;
    Use& use = found->second;
    const double tick = std::exchange(use.is_visited, true) ? use.last : use.first;
    const size_t cursor = std::ranges::lower_bound(entries_, tick, {}, &Entry::tick) - entries_.begin();
    if (cursor < cursor_) rest_until_ = 0;
    cursor_ = cursor;
  }

  void rewind() { cursor_ = 0; }

  // During backward, which frees what it is done with.
  void start_next_reloads() {
    if (cursor_ >= rest_until_ || ledger_.room_bytes() >= room_wanted_) start_reloads(kLookahead);
  }

  // With no `depth`, as many as fit at once.
  void start_reloads(size_t depth = 0) {
    py::object batch;
    finally([&] { walk(depth, batch); },
            [&] {
              if (batch) batch.attr(NAME(__exit__))(py::none(), py::none(), py::none());
            });
  }

  // Starts the next replay on the side stream, if all that it reads is on the device.
  void replay_on_side(bool may_set_global_random_state) {
    Table& table = ledger_.table;
    const auto near = std::span(entries_).subspan(cursor_, std::min(kReplayDepth, entries_.size() - cursor_));
    const auto next = std::ranges::find_if(near, &Entry::awaits_replay);
    if (next == near.end()) return;
    const Ref<Value> value = next->value;
    const Chain chain(*value);
    if (!chain || !suits_side_stream(chain)) return;
    if (!may_set_global_random_state && chain.any_recipe(&Recipe::sets_global_random_state)) return;
    const int64_t needed_bytes = chain.room_to_keep();
    // The side stream has an allocator pool of its own, which keeps whatever it has once held.
    int64_t pool_bytes = ledger_.limits->aim_bytes() / 8;
    if (!ledger_.limits->room_bytes) pool_bytes = std::max(pool_bytes, 2 * value->nbytes());
    if (needed_bytes > std::min(ledger_.room_bytes(), pool_bytes - table.side_bytes())) return;
    // Under a tight `total`, a second pool would strand more than it gains.
    if (ledger_.limits->room_bytes &&
        table.device.python.attr(NAME(segment_bytes))(needed_bytes).cast<int64_t>() > pool_bytes)
      return;
    try {
      table.streams.on_side([&] { restore_ahead(ledger_, value); });
    } catch (const py::error_already_set& error) {
      // The side stream's pool may be refused memory that the program's has to spare.
      if (!is_true(ledger_.host.attr("is_shortage")(error.value()))) throw;
    }
  }

  // The dropped value that backward needs first, if it can be rebuilt now and there is room for it.
  Ref<Value> next_replay() {
    for (; next_priority(); ++cursor_) {
      const Chain chain(*entries_[cursor_].value);
      if (chain.any_recipe(&Recipe::reads_gathered)) continue;
      return chain && chain.room_to_keep() <= ledger_.room_bytes() ? entries_[cursor_].value : nullptr;
    }
    return nullptr;
  }

  // How many saved values backward needs before the next dropped one.
  std::optional<int64_t> next_priority() {
    while (cursor_ < entries_.size() && !entries_[cursor_].awaits_replay()) ++cursor_;
    return cursor_ < entries_.size() ? std::optional(entries_[cursor_].priority) : std::nullopt;
  }

 private:
  static constexpr size_t kReplayDepth = 8;
  // PASS is for a value that a replay makes on its way, and frees at once.
  enum Kind { NEED, PASS, DONE };

  struct Use {
    double first, last;
    bool is_visited = false;
  };

  struct Entry {
    double tick;
    Kind kind;
    Ref<Value> value;
    int64_t priority = 0;
    bool awaits_replay() const { return value->is_dropped() && value->saves(); }
  };

  void walk(size_t depth, py::object& batch) {
    const size_t start = cursor_, end = depth ? std::min(start + depth, entries_.size()) : entries_.size();
    int64_t level = 0, peak = 0;
    bool may_poll = ledger_.table.device.is_accelerator && (!depth || ++walks_ % 4 == 0);
    // If all that is in sight fits, more will come into sight a few at a time.
    rest_until_ = start + (ledger_.batch_bytes ? depth / 4 : 0);
    room_wanted_ = Limits::kUnlimited;
    for (size_t position = start; position < end; ++position) {
      const auto& [tick, kind, value, priority] = entries_[position];
      const int64_t nbytes = value->nbytes();
      if (!value->saves() && !value->claims()) continue;
      if (kind == DONE) {
        level -= depth ? nbytes : 0;
      } else if (value->is(State::ARRIVING)) {
        // An accelerator's reloads from disk have a second stage. Asking one starts that for all.
        if (std::exchange(may_poll, false)) value->transfer().attr(NAME(done))();
      } else if (value->is_dropped()) {
        peak = std::max(peak, level + nbytes);
        level += kind == NEED ? nbytes : 0;
      } else if (value->is(State::ABSENT) && peak + nbytes > ledger_.room_bytes()) {
        // Look again when a whole batch would fit, or else half way to this value.
        room_wanted_ = peak + std::max(nbytes, ledger_.batch_bytes);
        rest_until_ = ledger_.batch_bytes ? (start + position) / 2 : 0;
        return;
      } else if (value->is(State::ABSENT)) {
        if (!batch) (batch = ledger_.table.ask(NAME(batch))()).attr(NAME(__enter__))();
        start_reload(ledger_, value, position, /*is_ahead=*/true);
      }
    }
  }

  static bool suits_side_stream(const Chain& chain) {
    // A matmul would leave a workspace on that stream for good, and fills the device anyway. Other
    // libraries' kernels may name the default stream, or share a workspace with those of backward.
    if (chain.any_recipe(std::not_fn(&Recipe::suits_side_stream))) return false;
    if (chain.any_recipe(&Recipe::reads_gathered)) return false;
    return !chain.any_input([](const Value& input) {
      if (input.is(State::ARRIVING) || (input.is(State::ABSENT) && input.is_in_tier())) return true;
      // An optimizer that runs inside backward would write the weight while the replay reads it.
      namespace autograd = torch::autograd::impl;
      return input.weight() && autograd::get_autograd_meta(input.weight()->owner) &&
             autograd::post_acc_grad_hooks(input.weight()->owner);
    });
  }

  // Adds the uses that replays will make of their inputs.
  ska::flat_hash_map<Value*, Use> with_ancestors(const Values& saved) const {
    Ancestry missing;
    const Walk seen;
    for (const auto& value : saved)
      if (value->is_claiming() && seen.add(*value)) missing.push_back(value.get());
    for (size_t i = 0; i < missing.size(); ++i)
      for (const auto& input : missing[i]->recipe()->inputs)
        if (input->is_claiming() && seen.add(*input)) missing.push_back(input.get());
    std::ranges::sort(missing, std::greater(),
                      [](const Value* value) { return value->recipe()->info->index; });
    auto uses = uses_;
    for (Value* value : missing) {
      const double due = uses[value].first;
      for (const auto& input : value->recipe()->inputs) {
        if (input->is_read_in_place()) continue;
        Use& use = uses.emplace(input.get(), Use{due, due}).first->second;
        use = {std::min(use.first, due), std::max(use.last, due)};
      }
    }
    return uses;
  }

  Ledger& ledger_;
  // Of the saved values.
  ska::flat_hash_map<Value*, Use> uses_;
  std::vector<Entry> entries_;
  size_t cursor_ = 0, rest_until_ = 0, walks_ = 0;
  int64_t room_wanted_ = Limits::kUnlimited;
};
}  // namespace recomputed
