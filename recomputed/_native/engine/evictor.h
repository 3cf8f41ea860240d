// Picks what to evict: the value that costs least per byte to get back, and is not wanted back soon.
//
// A drop is priced by its whole chain of replays, back to values on hand, as in Dynamic Tensor
// Rematerialization. Prices rise as ancestors go and as a use draws near. So the heap holds lower bounds, and
// a price is checked again when it comes up.
#pragma once

#include "advice.h"
#include "lineage.h"
#include "table.h"

namespace recomputed {

// FREE is of the device's copy alone: a tier has one too, or nothing depends on it yet.
enum class Way { DROP, OFFLOAD, FREE };
// A later rank is considered only when the earlier ones have nothing left. A RISKY drop may make backward
// fail, so it is only for a step that would otherwise fail now.
enum class Rank { ORDINARY, AGAINST_POLICY, RISKY, COSTS_RECIPES };

struct Offer {
  Rank rank;
  double seconds_per_byte;
  Way way;
};

struct Victim {
  Ref<Value> value;
  Offer offer;
};

struct Prices {
  // The seconds per byte of sending a value through the link, or infinity if the tiers have no room.
  c10::function_ref<double(const Value&)> link;
  const Advice& advice;
  // The room for a rebuild: now, and once the program has let go of its temporaries.
  int64_t ceiling_bytes, highest_ceiling_bytes;
};

class Evictor {
 public:
  explicit Evictor(Table& table) : table_(table) {}

  // The best victim. It is no candidate any more: give it back to the table if it is spared.
  std::optional<Victim> choose(const Prices& prices) {
    if (auto victim = choose(prices, /*is_gentle=*/true)) return victim;
    for (auto& value : std::exchange(stuck_, {})) unpriced().push_back(std::move(value));
    return choose(prices, /*is_gentle=*/false);
  }

  // Lets go of values that have left the device.
  void prune() {
    if (heap_.size() + unpriced().size() + stuck_.size() <= 2 * table_.held().size()) return;
    for (auto& entry : std::exchange(heap_, {})) unpriced().push_back(std::move(entry.value));
    for (auto& value : std::exchange(stuck_, {})) unpriced().push_back(std::move(value));
    for (auto& value : std::exchange(unpriced(), {}))
      if (is_still_here(*value)) unpriced().push_back(std::move(value));
  }

 private:
  // The sooner a value is wanted back, the less its absence is worth. At this distance its price doubles.
  static constexpr double kNearTicks = 64;
  // A value is not worth a rebuild that takes most of the room, and this many times its own size.
  static constexpr int64_t kDisproportion = 64;
  using Standing = std::pair<Rank, double>;

  struct Entry {
    Standing standing;
    // Among equals the oldest goes first, as backward needs it last.
    int64_t index;
    Ref<Value> value;
    bool operator<(const Entry& other) const {
      return std::tie(standing, index) > std::tie(other.standing, other.index);
    }
  };

  std::vector<Ref<Value>>& unpriced() { return table_.new_candidates; }

  std::optional<Victim> choose(const Prices& prices, bool is_gentle) {
    for (const auto& value : std::exchange(unpriced(), {}))
      if (is_free_to_go(value, is_gentle)) push(value, best_offer(*value, prices, false), prices);
    while (!heap_.empty()) {
      std::pop_heap(heap_.begin(), heap_.end());
      const Ref<Value> value = std::move(heap_.back().value);
      heap_.pop_back();
      if (!is_free_to_go(value, is_gentle)) continue;
      auto offer = best_offer(*value, prices, false);
      auto wins = [&] {
        return offer && (heap_.empty() || standing(*value, *offer, prices) <= heap_.front().standing);
      };
      // Whether the rebuild would fit takes longer to find out, so only the winner is asked.
      if (wins() && offer->way == Way::DROP) {
        offer = best_offer(*value, prices, true);
        if (offer && offer->rank == Rank::COSTS_RECIPES && is_gentle) offer.reset();
      }
      if (wins()) {
        value->is_candidate = false;
        return Victim{value, *offer};
      }
      push(value, offer, prices);
    }
    return std::nullopt;
  }

  Standing standing(const Value& value, const Offer& offer, const Prices& prices) const {
    const double ticks = prices.advice.ticks_to_use(*value.info, table_.log->clock);
    return {offer.rank, offer.seconds_per_byte * (1 + kNearTicks / (ticks + 0.25))};
  }

  void push(const Ref<Value>& value, const std::optional<Offer>& offer, const Prices& prices) {
    if (!offer) return stuck_.push_back(value);
    heap_.push_back({standing(*value, *offer, prices), value->info->index, value});
    std::push_heap(heap_.begin(), heap_.end());
  }

  bool is_free_to_go(const Ref<Value>& value, bool is_gentle) {
    if (!is_still_here(*value)) return false;
    const bool is_in_use = value->is(State::HELD) && !is_sole_owner(value->storage());
    if (!is_in_use && !value->locks() && !(is_gentle && value->awaited())) return true;
    unpriced().push_back(value);
    return false;
  }

  static bool is_still_here(Value& value) {
    return value.is_candidate = value.is(State::HELD) || value.is(State::ARRIVING);
  }

  static std::optional<Offer> best_offer(Value& value, const Prices& prices, bool checks_fit) {
    using enum Policy;
    const Policy policy = value.policy();
    if (policy == MUST_SAVE) return std::nullopt;
    const Rank rank = policy == PREFER_SAVE ? Rank::AGAINST_POLICY : Rank::ORDINARY;
    const double link = policy == MUST_RECOMPUTE ? kInfinity : prices.link(value);
    if (value.is_in_tier()) return Offer{rank, link, Way::FREE};

    const bool wants_offload = policy == MUST_OFFLOAD || policy == PREFER_OFFLOAD;
    const auto [replay, is_risky] =
        policy == MUST_OFFLOAD ? Rebuild() : rebuild_of(value, prices, checks_fit);
    if (link < replay || ((wants_offload || is_risky) && link < kInfinity))
      return Offer{rank, link, Way::OFFLOAD};
    if (is_risky) return Offer{Rank::RISKY, replay, Way::DROP};
    // This thread may be about to need it, and must not wind the generator back.
    const bool is_unwelcome = wants_offload || (replay < kInfinity && BesideProgram::is_now() &&
                                                value.recipe()->sets_global_random_state());
    if (replay < kInfinity) return Offer{is_unwelcome ? Rank::AGAINST_POLICY : rank, replay, Way::DROP};
    if (value.saves() || value.claims()) return std::nullopt;
    // Without it, the values that were made from it can no longer be dropped.
    return Offer{Rank::COSTS_RECIPES, per_byte(value.refs(), value), Way::FREE};
  }

  struct Rebuild {
    double seconds_per_byte = kInfinity;
    bool is_risky = false;
  };

  static Rebuild rebuild_of(Value& value, const Prices& prices, bool checks_fit) {
    const Ancestry missing = missing_ancestry(value);
    const int64_t peak_bytes = checks_fit ? Chain(missing).peak_with_sources() : 0;
    if (missing.empty() || peak_bytes > prices.highest_ceiling_bytes) return {};
    double seconds = 0;
    for (const Value* each : missing) seconds += each->recipe()->seconds_for(*each);
    const bool is_out_of_proportion =
        2 * peak_bytes > prices.ceiling_bytes && peak_bytes > kDisproportion * value.nbytes();
    return {per_byte(seconds, value),
            checks_fit && (peak_bytes > prices.ceiling_bytes || is_out_of_proportion)};
  }

  static double per_byte(double amount, const Value& value) {
    return amount / std::max<int64_t>(value.nbytes(), 1);
  }

  Table& table_;
  std::vector<Entry> heap_;
  // Those for which no way was found. They are looked at again only when nothing else is left.
  std::vector<Ref<Value>> stuck_;
};
}  // namespace recomputed
