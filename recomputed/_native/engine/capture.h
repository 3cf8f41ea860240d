// Turns a call's tensor arguments into what its recipe keeps: views of values.
#pragma once

#include "tracker.h"

namespace recomputed {

class Capture {
 public:
  // `in_region` says that a region around the call can make its results too.
  Capture(Tracker& tracker, Tensors outputs, bool reads_any_size, bool in_region)
      : tracker_(tracker), outputs_(outputs), reads_any_size_(reads_any_size), in_region_(in_region) {}

  // Nothing, if no recipe may read `tensor`.
  std::optional<View> view_of(const Tensor& tensor) const {
    const Ref<Tracked> tracked = tracker_.track(tensor);
    if (!tracked) return std::nullopt;
    Ref<Value> value = tracked->weights.empty() ? tracked->value : tracker_.read_weight(*tracked, tensor);
    if (!value) return std::nullopt;
    if (!value->recipe() && !value->is_ours()) return view_of_input(tracked, tensor);
    // A region's input. Its copy is on hand, and the region could make it only once the program has let go.
    if (value->is_made_by_region())
      if (auto view = Tracker::reuse_snapshot(*tracked, Geometry::of(tensor))) return view;
    if (value->uses() && value->info->on_trunk && value->is(State::ABSENT) && tensor.requires_grad())
      hold_trunk(tracked, tensor);
    tracker_.table.add_use(*value);
    return View{std::move(value), Geometry::of(tensor)};
  }

  // A recipe keeps a clone of a small tensor on the host. A non-blocking copy may be filling a pinned one.
  static bool is_clonable(const Tensor& tensor, const Device& device) {
    if (!tensor.is_cpu() || size_of(tensor) > kSmallBytes) return false;
    return !device.is_accelerator || !device.launch([&] { return tensor.is_pinned(); });
  }

 private:
  // A copy is safe from writes that torch cannot see, so a step's first bytes of inputs get one at once.
  static constexpr int64_t kEagerBytes = 16 * 1024;
  // With no plan yet, and half of the room left, a residual stream is held only at this interval.
  static constexpr int kRoomyTrunk = 8;

  // A residual stream that autograd does not save. Rebuilding it would go back to the first layer.
  void hold_trunk(const Ref<Tracked>& tracked, const Tensor& tensor) const {
    const Ref<Value> value = tracked->value;
    Ledger& ledger = tracker_.ledger;
    value->info->held_from = tracker_.log->clock;
    const Action action = tracker_.advice->action_for(*value->info);
    const bool can_wait =
        ledger.room_bytes() > ledger.table.used_bytes() && value->info->trunk_length < kRoomyTrunk;
    if (action == Action::RECOMPUTE || (action == Action::NONE && can_wait)) return;
    // Under someone else's hooks, such as torch's checkpoint, the user has chosen what is held.
    if (!is_true(ledger.host.attr(NAME(is_packing))())) return;
    ledger.anchor(value);
    tracker_.share(tracked, tensor);
    ledger.look();
  }

  // For a value with no recipe, which the program still has.
  std::optional<View> view_of_input(const Ref<Tracked>& tracked, const Tensor& tensor) const {
    const Ref<Value> value = tracked->value;
    Geometry geometry = Geometry::of(tensor);
    if (auto view = Tracker::reuse_snapshot(*tracked, geometry)) return view;
    const bool is_activation = tensor.requires_grad() && !base_or_self(tensor).is_leaf();
    // Holding it would defeat the region, which can make whatever is made from it.
    if (is_activation && !value->is_lent() && in_region_) return std::nullopt;

    // It may come to be copied, or held. So it has to be small, or not much larger than what is made from it.
    const auto span = Tracker::span_of(*tracked, geometry);
    int64_t made_bytes = 0;
    for (const Tensor& output : outputs_) made_bytes += size_of(output);
    const bool is_modest = span.nbytes <= std::max(kSmallBytes, 2 * made_bytes);
    if (!is_modest && !is_activation && !reads_any_size_) return std::nullopt;

    // NumPy may write its own memory at any time.
    if (!tensor.storage().resizable() || (!is_activation && copies_now(*value->info, span.nbytes)))
      return is_modest ? tracker_.snapshot(tracked, tensor) : std::nullopt;
    tracker_.lend(tracked, tensor);
    if (!span.is_whole) return tracker_.snapshot(tracked, tensor, /*is_put_off=*/true);
    tracker_.table.add_use(*value);
    return View{value, std::move(geometry)};
  }

  bool copies_now(const Info& info, int64_t nbytes) const {
    // A step with other sizes has to make the same values, or the plan would serve it less well.
    // But it must not come to need more room than it would as a first step.
    const auto* expected = tracker_.advice->entry_for(info);
    const int64_t spare_bytes =
        expected && nbytes <= kSmallBytes ? tracker_.ledger.limits->aim_bytes() / 64 : 0;
    return !(expected && expected->was_lent) &&
           tracker_.copied_bytes() + nbytes <= std::max(kEagerBytes, spare_bytes);
  }

  Tracker& tracker_;
  const Tensors outputs_;
  const bool reads_any_size_, in_region_;
};
}  // namespace recomputed
