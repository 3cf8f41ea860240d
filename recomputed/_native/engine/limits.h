// How many bytes of activations may be held now. Python works that out (`_budget/limit.py`), and this is its
// last answer, with what is needed to tell when to ask again.
#pragma once

#include "log.h"

namespace recomputed {

// Tells how large backward's next gradients are, from what the forward made at the mirrored point.
//
//   tick     0          F-1 | F            2F
//   forward  embed ... loss | loss ... embed   backward
//
// A gradient is as large as the result or the weight that it belongs to. So the logits need room at the turn
// and the embedding at the very end, and neither takes any from the layers between.
class Outlook : public Counted {
 public:
  int64_t largest_bytes = 0;
  // The size of logits whose gradient is written over them. Only a cast of it, half as large, is new.
  int64_t overwritten_bytes = 0;

  bool in_backward() const { return backward_from_.has_value(); }

  // The forward has made a result, or has read a trainable weight.
  void note(int64_t nbytes) {
    recent_bytes_ = std::max(recent_bytes_, nbytes);
    largest_bytes = std::max(largest_bytes, nbytes);
  }

  void mark(int64_t tick) {
    if (!forward_ticks_ && recent_bytes_) marks_.emplace_back(tick, recent_bytes_);
    recent_bytes_ = 0;
  }

  void enter_backward(int64_t tick) {
    mark(tick);
    forward_ticks_ = forward_ticks_.value_or(tick);
    backward_from_ = tick;
  }

  void end_backward(int64_t tick) {
    backward_from_.reset();
    forward_from_ = tick;
  }

  // How much of the running backward is still to come.
  double share_left(int64_t tick) const {
    const int64_t turn = backward_from_.value();
    return 1 - static_cast<double>(tick - turn) / std::max<int64_t>(turn - forward_from_, 1);
  }

  bool has_just_turned(int64_t tick) const {
    return in_backward() && tick - *backward_from_ <= 2 * kTicksAhead;
  }

  // The largest that backward will allocate before it has gone much further.
  int64_t gradient_bytes(int64_t tick) const {
    const int64_t turn = backward_from_.value(), mirrored = *forward_ticks_ - (tick - turn);
    if (turn - forward_from_ != *forward_ticks_ || mirrored < 0) return new_bytes(largest_bytes);
    auto mark = std::ranges::lower_bound(marks_, mirrored - kTicksAhead, {}, &Mark::first);
    int64_t nbytes = 0;
    for (mark -= mark != marks_.begin(); mark != marks_.end(); ++mark) {
      nbytes = std::max(nbytes, new_bytes(mark->second));
      if (mark->first > mirrored) break;
    }
    return nbytes;
  }

 private:
  // An op's inputs were mostly made within this many packs before its own.
  static constexpr int64_t kTicksAhead = 8;
  // A tick of the first forward, and the largest size since the mark before.
  using Mark = std::pair<int64_t, int64_t>;

  int64_t new_bytes(int64_t nbytes) const { return nbytes == overwritten_bytes ? nbytes / 2 : nbytes; }

  std::vector<Mark> marks_;
  int64_t recent_bytes_ = 0, forward_from_ = 0;
  Tick forward_ticks_, backward_from_;
};

class Limits : public Counted {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 4;

  // Python sets these. `Limit` explains them.
  int64_t activation_bytes = kUnlimited, aimed_bytes = kUnlimited, ceiling_bytes = kUnlimited;
  int64_t highest_ceiling_bytes = kUnlimited, known_fit_bytes = kUnlimited, cache_allowance_bytes = 0;
  // What the monitor leaves for activations, if there is a `total`.
  std::optional<int64_t> room_bytes;
  // Whether managed state shares that room, and has to be told before the ledger takes more.
  bool is_shared_with_state = false;
  Ref<Outlook> outlook = make<Outlook>();
  // The weight copies in autocast's cache. Those cannot be evicted, and emptying the cache would change the
  // gradient of a weight that is used twice. So other activations make way for them.
  int64_t cached_bytes = 0;

  int64_t reserved_bytes() const { return std::min(cached_bytes, cache_allowance_bytes); }
  // What eviction aims for. Under `total` it leaves a margin, which a step may use rather than fail.
  int64_t aim_bytes() const { return std::min(aimed_bytes, activation_bytes - reserved_bytes()); }

  // The monitor has measured. It wants to again after so many seconds, or when the program has made so many
  // bytes.
  void note_look(int64_t tick, double seconds, int64_t nbytes) {
    next_look_at_ = now() + seconds;
    look_bytes_ = nbytes;
    made_bytes_ = 0;
    largest_bytes_ = outlook->largest_bytes;
    gradient_bytes_ = outlook->in_backward() ? outlook->gradient_bytes(tick) : 0;
    is_stale = false;
  }

  void note_allocation(int64_t nbytes) { made_bytes_ += nbytes; }

  bool is_look_due(int64_t tick) const {
    if (!room_bytes) return false;
    if (made_bytes_ >= look_bytes_ || outlook->largest_bytes != largest_bytes_) return true;
    if (outlook->in_backward() && outlook->gradient_bytes(tick) - gradient_bytes_ > look_bytes_ / 4)
      return true;
    return now() >= next_look_at_;
  }

  // Whether memory that the monitor took for the program's may have become the ledger's since.
  bool is_stale = false;

 private:
  double next_look_at_ = 0;
  int64_t look_bytes_ = 0, made_bytes_ = 0, largest_bytes_ = 0, gradient_bytes_ = 0;
};
}  // namespace recomputed
