// Asks `_memory/streams.py` for the waits that order the program's streams and the side stream.
//
// It remembers enough to leave Python alone in the usual case: one stream, and a wait that is already there.
// Each call names its `hazard`, which is how the tests take out one wait at a time.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include "device.h"

namespace recomputed {

class Streams {
 public:
  Streams(const Device& device, py::object python) : device_(device), python_(std::move(python)) {}

  // Whether replays may go to the side stream.
  bool has_side = false;

  // The number of the fence that will end the work that is being issued on the side stream, or 0.
  int64_t open_fence() const { return open_fence_; }

  // Whether all that the program issues from now on follows that fence.
  bool has_passed(int64_t fence) const { return fence <= passed_; }

  // Any stream that the program has been seen on may own, write or read a value.
  void note_current(const char* hazard) {
    if (!device_.is_accelerator || open_fence_) return;
    const c10::Stream current = c10::impl::VirtualGuardImpl(device_.id.type()).getStream(device_.id);
    if (std::ranges::find(program_, current) != program_.end()) return;
    if (python_.attr("note_current")(hazard).cast<size_t>() > program_.size()) program_.push_back(current);
  }

  // Orders the program's streams among themselves, before one touches or reuses another's block.
  void join(const char* hazard) {
    if (program_.size() > 1) python_.attr("join")(hazard);
  }

  void wait_for(int64_t fence, const char* hazard) {
    if (!has_passed(fence)) passed_ = python_.attr(NAME(wait_for))(fence, hazard).cast<int64_t>();
  }

  // Before the program may write what replays read, as an optimizer does.
  void wait_for_side(const char* hazard) {
    note_current("backward was called on a stream that no op has run on");
    wait_for(last_fence_, hazard);
  }

  // What a copy on the current stream has to wait for, if the side stream's `fence` wrote its source.
  py::object events_before_copy(int64_t fence) const {
    if (program_.size() <= 1 && has_passed(fence)) return py::tuple();
    return python_.attr("events_before_copy")(fence);
  }

  // Starts afresh. Only for a table that holds nothing.
  void forget() {
    if (!device_.is_accelerator) return;
    wait_for_side("blocks go back to the pools of streams that are forgotten");
    python_.attr("forget")();
    program_.clear();
  }

  template <class Work>
  void on_side(const Work& work) {
    auto leave = c10::make_scope_exit([&] { open_fence_ = 0; });
    within(python_.attr(NAME(on_side))(last_fence_ + 1), [&] {
      open_fence_ = ++last_fence_;
      work();
    });
  }

 private:
  const Device& device_;
  const py::object python_;
  std::vector<c10::Stream> program_;
  int64_t open_fence_ = 0, last_fence_ = 0, passed_ = 0;
};
}  // namespace recomputed
