// Applies a plan that was made from an earlier step to this one, which may differ.
//
// A value's position in the step would not do: one skipped layer shifts all that follows. So a value is known
// by what is near it.
//
//   the last weight read   how often so far   what made it   how many such since that weight
//   layers.7.up_proj       1                  aten.mul       0
//
// A skipped layer or expert then costs its own advice and no other. A value with none is kept until the
// evictor finds it the cheapest to give up.
#pragma once

#include "log.h"

namespace recomputed {

class Keys {
 public:
  void read_weight(uint64_t weight) {
    anchor_ = mix(weight, ++reads_[weight]);
    ++epoch_;
  }

  uint64_t next(py::handle label) {
    auto& [epoch, count] = counts_[label.ptr()];
    count = std::exchange(epoch, epoch_) == epoch_ ? count + 1 : 0;
    return mix(mix(anchor_, label), count);
  }

 private:
  uint64_t anchor_ = 0, epoch_ = 1;
  ska::flat_hash_map<uint64_t, uint64_t> reads_;
  ska::flat_hash_map<PyObject*, std::pair<uint64_t, uint64_t>> counts_;
};

// The values of the step that the plan was made from. `Pattern.expectations` has the fields.
class Expectations : public Counted {
 public:
  struct Entry {
    uint64_t key;
    int64_t nbytes;
    double seconds;
    Tick saved_from, first_use, last_use;
    bool was_lent, was_held, sets_scale;
  };
  using Row = std::tuple<uint64_t, int64_t, double, Tick, Tick, Tick, bool, bool, bool>;

  explicit Expectations(const std::vector<Row>& rows) {
    for (const Row& row : rows) {
      positions.emplace(std::get<0>(row), entries.size());
      entries.push_back(std::apply([](auto... fields) { return Entry{fields...}; }, row));
    }
  }

  std::vector<Entry> entries;
  ska::flat_hash_map<uint64_t, int64_t> positions;
};

class Advice : public Counted {
 public:
  Advice() = default;
  // `python` is an `Advice` of `_plan/advice.py`.
  Advice(py::object python, Ref<Expectations> expectations)
      : python_(std::move(python)),
        expectations_(std::move(expectations)),
        has_costs_(is_true(python_.attr("has_costs"))),
        is_timing_(is_true(python_.attr("is_timing"))) {}

  bool is_timing() const { return is_timing_; }
  // Whether the plan needs more than the limit, so that its drops may not fit when they come back.
  bool is_tight() const { return is_tight_; }
  // How large this step is, against the planned one, as far as it has gone.
  double scale() const { return had_bytes_ ? static_cast<double>(has_bytes_) / had_bytes_ : 1; }

  const Expectations::Entry* entry_for(const Info& info) const {
    return info.expected < 0 ? nullptr : &expectations_->entries[info.expected];
  }

  bool has_cost_of(const Info& info) const { return has_costs_ && info.expected >= 0; }

  // Takes the step's next value, and fills in what is known of it.
  void match(Info& info) {
    if (!expectations_) return;
    const auto found = expectations_->positions.find(info.key);
    if (found == expectations_->positions.end()) return;
    info.expected = found->second;
    const auto& entry = *entry_for(info);
    if (entry.sets_scale) has_bytes_ += info.nbytes, had_bytes_ += entry.nbytes;
    if (entry.sets_scale && scale() > kMuchLarger) actions();
    if (has_costs_) info.seconds = entry.seconds * (entry.nbytes ? double(info.nbytes) / entry.nbytes : 1);
  }

  bool has_plan() { return !actions().empty(); }

  Action action_for(const Info& info) {
    return info.expected < 0 || !has_plan() ? Action::NONE : static_cast<Action>(actions_[info.expected]);
  }

  // Backward takes what the plan does not know in the reverse order of saving, among its neighbours.
  void note_save(Info& info, int64_t tick) {
    const auto* entry = has_costs_ ? entry_for(info) : nullptr;
    if (entry && entry->saved_from) {
      info.due_first = entry->first_use ? *entry->first_use : kInfinity;
      info.due_last = entry->last_use ? *entry->last_use : kInfinity;
      if (tick == info.saved_from) lead_ = *entry->saved_from - tick;
      if (entry->first_use) last_due_ = info.due_first;
    } else {
      info.due_first = last_due_ - tick * kHair;
      info.due_last = last_due_ - *info.saved_from * kHair;
    }
  }

  void note_first_use(const Info& info, int64_t tick) {
    if (const auto* entry = entry_for(info); entry && entry->first_use) lead_ = *entry->first_use - tick;
  }

  // Infinity if that is not known.
  double ticks_to_use(const Info& info, int64_t tick) const {
    const auto* entry = has_costs_ ? entry_for(info) : nullptr;
    if (!entry || !entry->first_use || !entry->last_use) return kInfinity;
    const int64_t now = tick + lead_;
    return std::max<int64_t>((*entry->first_use < now ? *entry->last_use : *entry->first_use) - now, 0);
  }

 private:
  static constexpr double kHair = 1e-9;
  // Such a step may be close to its floor, which has to be known before it gets any costs.
  static constexpr double kMuchLarger = 1.1;

  const std::string& actions() {
    if (const double now = scale(); has_costs_ && !(least_scale_ <= now && now <= most_scale_))
      std::tie(actions_, has_costs_, is_tight_, least_scale_, most_scale_) =
          python_.attr("plan_for")(now).cast<std::tuple<std::string, bool, bool, double, double>>();
    return actions_;
  }

  const py::object python_{};
  const Ref<Expectations> expectations_;
  bool has_costs_ = false;
  const bool is_timing_ = false;
  std::string actions_;
  bool is_tight_ = false;
  // The sizes that `actions_` is good for.
  double least_scale_ = 1, most_scale_ = 0;
  int64_t has_bytes_ = 0, had_bytes_ = 0;
  // How far the planned step's clock was ahead of this one's, at the last value that both have.
  int64_t lead_ = 0;
  double last_due_ = 0;
};
}  // namespace recomputed
