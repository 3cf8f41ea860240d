// Walks over recipes. None recurses: a chain can be as long as the model is deep.
#pragma once

#include "values.h"

namespace recomputed {

// Marks the values that one walk has reached. A walk calls nothing that could start another.
class Walk {
 public:
  bool has(const Value& value) const { return value.walk == number_; }
  // Returns whether it is new.
  bool add(const Value& value) const { return std::exchange(value.walk, number_) != number_; }
  void remove(const Value& value) const { value.walk = 0; }

 private:
  static inline uint64_t count_ = 0;
  const uint64_t number_ = ++count_;
};

using Ancestry = c10::SmallVector<Value*, 16>;

// `value` and the ancestors that would be made on the way to it. It is empty if one of them cannot be.
// With `trusts_claims`, it stops at values that are already known to be rebuildable.
inline Ancestry missing_ancestry(Value& value, bool trusts_claims = false) {
  Ancestry missing{&value};
  const Walk seen;
  seen.add(value);
  for (size_t i = 0; i < missing.size(); ++i) {
    const Value& current = *missing[i];
    // A region makes a value as it is when the program lets go of it, and there may be writes until then.
    if (!current.recipe() || (i && current.recipe()->is_region && current.is(State::SHARED))) return {};
    for (const auto& input : current.recipe()->inputs) {
      if (input->is_read_in_place()) {
        if (!input->is_readable_in_place()) return {};
      } else if (!input->is_on_hand() && seen.add(*input) && !(trusts_claims && input->is_claiming())) {
        missing.push_back(input.get());
      }
    }
  }
  return missing;
}

inline bool can_be_rebuilt(Value& value, bool trusts_claims = false) {
  return !missing_ancestry(value, trusts_claims).empty();
}

// The replays that make one value, in order, each with the outputs that are needed of it.
class Chain {
 public:
  struct Link {
    Ref<Recipe> recipe;
    c10::SmallVector<Ref<Value>, 1> outputs;
  };

  explicit Chain(Value& value) : Chain(missing_ancestry(value)) {}

  explicit Chain(Ancestry missing) {
    std::ranges::sort(missing, {}, [](const Value* value) {
      return std::pair(value->recipe()->info->index, value->recipe()->index);
    });
    for (Value* value : missing) {
      if (links.empty() || links.back().recipe != value->recipe()) links.push_back({value->recipe(), {}});
      links.back().outputs.push_back(ref(value));
    }
  }

  c10::SmallVector<Link, 4> links;

  // False if the value cannot be rebuilt.
  explicit operator bool() const { return !links.empty(); }

  template <class Test>
  bool any_recipe(const Test& test) const {
    return std::ranges::any_of(links, [&](const Link& link) { return std::invoke(test, *link.recipe); });
  }

  template <class Test>
  bool any_input(const Test& test) const {
    return any_recipe([&](const Recipe& recipe) {
      return std::ranges::any_of(recipe.inputs, [&](const auto& input) { return test(*input); });
    });
  }

  // The most that is needed at once, if the sources that are on the device now have to be counted too.
  int64_t peak_with_sources() const { return peak_bytes(true, false); }
  // The same without them.
  int64_t room_to_run() const { return peak_bytes(false, false); }
  // And if the saved values that it makes on its way are kept.
  int64_t room_to_keep() const { return peak_bytes(false, true); }

  // Sets `last_read` of each input.
  void mark_last_reads() const {
    for (size_t i = 0; i < links.size(); ++i)
      for (const auto& input : links[i].recipe->inputs) input->last_read = i;
  }

 private:
  int64_t peak_bytes(bool with_sources, bool keeps_saved) const {
    mark_last_reads();
    const Walk live;
    int64_t live_bytes = 0, peak = 0;
    for (size_t i = 0; i < links.size(); ++i) {
      const auto& [recipe, outputs] = links[i];
      for (const auto& input : recipe->inputs)
        if (!input->is_read_in_place() && (with_sources || !input->is_ours()) && live.add(*input))
          live_bytes += input->nbytes();
      int64_t made_bytes = 0;
      for (const auto& output : outputs) live.add(*output), made_bytes += output->nbytes();
      peak = std::max(peak, live_bytes + recipe->nbytes() + made_bytes * recipe->is_region);
      live_bytes += made_bytes;
      for (const auto& input : recipe->inputs)
        if (input->last_read == i && live.has(*input) && !(keeps_saved && input->saves()))
          live_bytes -= input->nbytes();
    }
    return peak;
  }
};
}  // namespace recomputed
