// The jobs in the scheduler's queue (`_step/service.py`). Each is done a turn at a time, so that a more
// urgent one can come in between, and so that the program gets the engine back after one replay at most.
//
// A saved value's *priority* is the number of saved values that backward needs before it.
#pragma once

#include "step.h"

namespace recomputed {

// Numbered as in `_step/jobs.py`.
enum class Turn { AGAIN, ARRIVING, DONE, NO_ROOM, NOT_HERE };

// Most urgent first.
inline Values by_priority(const Step& step) {
  Values values = step.saved_values();
  std::ranges::sort(values, {},
                    [](const auto& each) { return std::pair(each->info->due_first, each->info->index); });
  return values;
}

// Whether it is off the device, or on its way off.
inline bool is_lacking(const Value& value) {
  return value.saves() && (value.is(State::ABSENT) || value.is(State::LEAVING));
}

class Job : public Counted {
 public:
  explicit Job(Ref<Step> step) : step(std::move(step)) { this->step->log->begin_wait(); }

  const Ref<Step> step;
  Engine& engine = step->engine;
  // That of what it does next.
  int64_t priority = 0;

  // `kept` has the values that must not go for the sake of this job. It is read only if room is short.
  Turn take_turn(bool is_on_worker, py::handle kept) {
    if (!step->is_valid()) return Turn::DONE;
    if (is_on_worker && (ledger_.in_forward || step->log != table_.log)) return Turn::NOT_HERE;
    const BesideProgram beside(is_on_worker);
    const auto paused = ledger_.pause_forward();
    ledger_.look();
    return advance(is_on_worker, kept);
  }

  // Waits for the reloads that it has started. Returns whether all that it is for is on the device.
  virtual bool finish() = 0;

 protected:
  virtual Turn advance(bool is_on_worker, py::handle kept) = 0;

  // Left to itself it would be freed, and backward would have to read it.
  void hold_back(const Ref<Value>& value) {
    if (value->is(State::LEAVING)) table_.locking(*value, [&] { table_.finish_offload(value); });
  }

  Ledger& ledger_ = step->ledger;
  Table& table_ = step->table;
};

// Brings back all that there is room for, in the order of need.
class PrefetchJob : public Job {
 public:
  // With a `scope`, it is for the values of that name alone.
  PrefetchJob(Ref<Step> step, py::object scope) : Job(std::move(step)), scope_(std::move(scope)) {
    this->step->end_forward();
    ledger_.look();
    queue_ = make<Queue>(ledger_, this->step->saved_values(scope_));
    queue_->start_reloads();
    priority = queue_->next_priority().value_or(0);
  }

  bool finish() override {
    if (!step->is_valid()) return false;
    for (const auto& value : snapshot_of(table_.leaving()))
      if (!scope_ || (value->info->scope && value->info->scope.equal(scope_))) hold_back(value);
    queue_->rewind();
    queue_->start_reloads();
    for (const auto& value : snapshot_of(table_.arriving()))
      if (value->is(State::ARRIVING)) table_.finish_reload(value);
    step->log->mark_level(table_.used_bytes());
    return std::ranges::none_of(step->saved_values(scope_),
                                [](const auto& each) { return is_lacking(*each); });
  }

 private:
  Turn advance(bool is_on_worker, py::handle) override {
    const Ref<Value> value = queue_->next_replay();
    if (!value || (is_on_worker && !step->leave_to_worker(Chain(*value))))
      return queue_->start_reloads(), value ? Turn::NOT_HERE : Turn::DONE;
    restore_ahead(ledger_, value);
    priority = queue_->next_priority().value_or(priority);
    return Turn::AGAIN;
  }

  const py::object scope_;
  Ref<Queue> queue_;
};

// Brings back the values that the program has named. It makes room by evicting less urgent ones.
class SubmittedJob : public Job {
 public:
  SubmittedJob(Ref<Step> step, Values values, int64_t priority)
      : Job(std::move(step)), values_(std::move(values)) {
    this->priority = priority;
  }

  bool finish() override {
    if (!step->is_valid()) return false;
    for (const auto& value : values_)
      if (value->is(State::ARRIVING)) table_.finish_reload(value);
    step->log->mark_level(table_.used_bytes());
    return std::ranges::none_of(values_, [](const auto& each) { return is_lacking(*each); });
  }

 private:
  Turn advance(bool is_on_worker, py::handle kept) override {
    for (; next_ < values_.size(); ++next_) {
      const Ref<Value> value = values_[next_];
      if (!is_lacking(*value)) continue;
      hold_back(value);
      if (!value->is(State::ABSENT)) continue;
      if (!value->is_in_tier()) return replay(value, is_on_worker, kept);
      if (!find_room(value->nbytes(), kept)) return Turn::NO_ROOM;
      start_reload(ledger_, value, priority, /*is_ahead=*/true);
    }
    const bool is_arriving =
        std::ranges::any_of(values_, [](const auto& each) { return each->is(State::ARRIVING); });
    return is_arriving ? Turn::ARRIVING : Turn::DONE;
  }

  Turn replay(const Ref<Value>& value, bool is_on_worker, py::handle kept) {
    const Chain chain(*value);
    if (!chain) raise_lost(ledger_, *value);
    if (chain.any_recipe(&Recipe::reads_gathered)) return ++next_, Turn::AGAIN;
    if (is_on_worker && !step->leave_to_worker(chain)) return Turn::NOT_HERE;
    Values sources;
    for (const auto& link : chain.links) sources.append(link.recipe->inputs);
    if (!find_room(chain.room_to_keep(), kept, std::move(sources))) return Turn::NO_ROOM;
    restore_ahead(ledger_, value);
    return ++next_, Turn::AGAIN;
  }

  bool find_room(int64_t nbytes, py::handle named, Values kept = {}) {
    if (nbytes <= ledger_.room_bytes()) return true;
    for (py::handle value : named) kept.push_back(value.cast<Ref<Value>>());
    const Values saved = by_priority(*step);
    kept.append(saved.begin(), saved.begin() + std::clamp<int64_t>(priority + 1, 0, saved.size()));
    kept.append(values_);
    kept.erase(std::remove_if(kept.begin(), kept.end(), [](const auto& each) { return !each->is_ours(); }),
               kept.end());
    for (const auto& value : kept) table_.lock(*value, 1);
    finally(
        [&] {
          int64_t spare_bytes = 0;
          for (const auto& value : table_.held()) spare_bytes += value->locks() ? 0 : value->nbytes();
          if (nbytes <= ledger_.room_bytes() + spare_bytes)
            while (nbytes > ledger_.room_bytes() && ledger_.evict_one(/*takes_risks=*/false)) continue;
        },
        [&] {
          for (const auto& value : kept) table_.lock(*value, -1);
        });
    return nbytes <= ledger_.room_bytes();
  }

  const Values values_;
  size_t next_ = 0;
};
}  // namespace recomputed
