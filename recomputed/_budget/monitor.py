"""Turns `total` into room for activations, by watching what the rest of the process uses.

    total = other + what the ledger holds + margin + headroom

`other` is measured at packs and unpacks. The margin covers what ops allocate between two such looks. An
op needs little of it, because one that meets the allocator's cap is tried again after an eviction. The
headroom is for what an accelerator's allocator reserves beyond that.
State that `manage` can move away is no part of `other`: it has whatever the ledger leaves.
"""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Callable

from offload import Device
from offload.device import Accelerator
from recomputed._budget.headroom import Headroom
from recomputed._budget.lesson import Lesson
from recomputed._budget.outlook import Outlook
from recomputed._budget.state import FixedState, MovableState

# An allocation that matters takes longer than this, and a look costs about a hundredth of it.
_LOOK_EVERY_SECONDS = 3e-4
# A page becomes resident only when it is touched, and no host touches this many bytes a second. So with
# gigabytes to spare, looks can be further apart. An accelerator hands out any amount at once.
_HOST_GROWTH_BOUND = 1e12
# Beside its result, an op may hold this many tensors of the largest size. Under a cap that is allowed for
# only up to these shares of `total` and of the free room, or one huge tensor would count three times.
_TEMPORARIES = 2
_TOTAL_SHARE, _FREE_SHARE = 1 / 20, 1 / 8
#: So much of `total` is left for what is no tensor, such as the graph's nodes.
SPARE_SHARE = 1 / 100
_REMEMBERED_STEPS = 8


class Monitor:
    def __init__(
        self, device: Device, outlook: Outlook, read_used_bytes: Callable[[], int] | None = None
    ) -> None:
        """`read_used_bytes` is a quicker `device.used_bytes`."""
        self._device, self._read_used_bytes = device, read_used_bytes
        self.movable: MovableState = FixedState()
        self.total_bytes = 0
        self.other_bytes = self.other_at_start = 0
        #: What the forward should aim for, leaving room for what is known to come.
        self.target_bytes = 0
        self._outlook = outlook
        self.headroom = Headroom(device) if isinstance(device, Accelerator) else None
        self._other_after_trim = self._gradient_bytes = self._largest_bytes = self._tick = 0
        #: How much of the free room could not be used for activations at the turn: now, and in past steps.
        self._growth_bytes: int | None = None
        self._past_growth: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_STEPS)
        self._steps_seen = self._least_room_bytes = 0
        # From allocations that met the cap.
        self._forward_growth, self._backward_extra = Lesson(), Lesson()
        self._extra_gradient_bytes = self._held_bytes = self._most_held_bytes = 0
        self._used_bytes = 0
        #: What the ledger may hold now.
        self.room_bytes = 0
        self._whole_room_bytes = self._slack_bytes = self._most_temporary_bytes = 0

    def begin_step(
        self,
        total_bytes: int,
        held_bytes: int,
        outlook: Outlook,
        least_bytes: Callable[[], int] | None,
        *,
        was_short: bool,
    ) -> None:
        """`least_bytes` tells how little the last step could have held. It is `None` if that has failed."""
        self.total_bytes = self._least_room_bytes = total_bytes
        last_outlook, self._outlook = self._outlook, outlook
        self._gradient_bytes = self._largest_bytes = self._tick = 0
        self._forward_growth.count_step()
        self._backward_extra.count_step()
        if self._growth_bytes is not None:
            self._steps_seen += 1
            if self._steps_seen == 2:
                # What the first step allocated for good is part of `other` by now.
                self._past_growth.clear()
            self._past_growth.append(self._growth_bytes)
        self._growth_bytes = None
        self._measure(held_bytes)
        if was_short or not self._past_growth or self.other_bytes > total_bytes / 2:
            self.trim(held_bytes, force=not self._past_growth)
        self.other_at_start = self.other_bytes
        # At first, gradients and temporaries have not been seen.
        growth_bytes = max(self._past_growth, default=self.free_bytes // 2)
        self.target_bytes = max(0, self.free_bytes - max(growth_bytes, self._forward_growth.nbytes or 0))
        if self.headroom is not None:
            self.headroom.begin_step(
                self.free_bytes, last_outlook.largest_bytes, least_bytes, is_paging=self.movable.is_paging
            )
            self.target_bytes = self.headroom.taken_from(self.target_bytes)
        self._work_out_room()

    @property
    def free_bytes(self) -> int:
        """What the rest of the process left of `total` when the step began."""
        return max(0, self.total_bytes - self.other_at_start)

    @property
    def margin_bytes(self) -> int:
        """With the headroom."""
        return self.total_bytes - self.other_bytes - self.room_bytes

    @property
    def aim_bytes(self) -> int:
        return self.room_bytes if self._outlook.in_backward else min(self.room_bytes, self.target_bytes)

    def _work_out_room(self) -> None:
        total_bytes, free_bytes = self.total_bytes, self.free_bytes
        if self._device.enforces_cap:
            self._most_temporary_bytes = int(min(total_bytes * _TOTAL_SHARE, free_bytes * _FREE_SHARE))
        else:
            self._most_temporary_bytes = free_bytes // 2
        count = _TEMPORARIES + (not self._outlook.in_backward)
        temporary_bytes = min(count * self._largest_bytes, self._most_temporary_bytes)
        self._slack_bytes = temporary_bytes + min(int(total_bytes * SPARE_SHARE), free_bytes // 2)
        room_bytes = total_bytes - self.other_bytes - self._gradient_bytes - self._slack_bytes
        self._whole_room_bytes = room_bytes
        self.room_bytes = room_bytes if self.headroom is None else self.headroom.taken_from(room_bytes)

    def look(self, held_bytes: int, tick: int) -> None:
        outlook = self._outlook
        self._largest_bytes, self._tick, self._gradient_bytes = outlook.largest_bytes, tick, 0
        if outlook.in_backward:
            self._gradient_bytes = outlook.gradient_bytes(tick)
            # What was learned at the logits, or on a longer batch, shrinks with the tensors.
            scale = min(1, self._gradient_bytes / max(self._extra_gradient_bytes, 1))
            self._gradient_bytes += int(scale * (self._backward_extra.nbytes or 0))
        self._measure(held_bytes)
        if self.headroom is not None:
            movable_bytes = held_bytes + max(self.movable.spare_bytes, 0)
            self.headroom.note(movable_bytes, self._whole_room_bytes, self._used_bytes)
        self._note_growth()

    def next_look(self) -> tuple[float, int]:
        """It is due after so many seconds, or when the program has allocated so many bytes."""
        if not self._device.is_accelerator:
            spare_bytes = self.total_bytes - self._used_bytes
            return max(_LOOK_EVERY_SECONDS, spare_bytes / _HOST_GROWTH_BOUND), sys.maxsize
        # A look costs several launches there. But the margin may have room for only one of these gradients.
        is_large = _TEMPORARIES * self._gradient_bytes > self._most_temporary_bytes
        return math.inf, 0 if is_large else self._slack_bytes

    def trim(self, held_bytes: int, *, force: bool = False) -> None:
        """Have freed memory returned, if enough may have piled up to be worth the page faults to come."""
        if force or self.other_bytes - self._other_after_trim > self._slack_bytes // 4:
            self.movable.sweep()
            self._device.trim()
            self._measure(held_bytes)
            self._other_after_trim = self.other_bytes

    def _note_growth(self) -> None:
        """Remember, for the next step, what the rest needs while the ledger is at its fullest."""
        share_left = self._outlook.share_left(self._tick) if self._outlook.in_backward else 0
        if share_left > 0.5:
            # The ledger drains as backward goes on, so gradients that come later leave it more.
            room_bytes = self._whole_room_bytes + self._passed_on_bytes
            growth_bytes = self.free_bytes - int(max(room_bytes, 0) / min(share_left, 1))
            self._growth_bytes = max(self._growth_bytes or 0, growth_bytes)
        self._least_room_bytes = min(self._least_room_bytes, self.room_bytes)

    @property
    def _passed_on_bytes(self) -> int:
        """The logits that the ledger held at the turn, and that are now their own gradient."""
        outlook = self._outlook
        has_passed = (
            outlook.has_just_turned(self._tick)
            and self._held_bytes < self._most_held_bytes - outlook.overwritten_bytes // 2
        )
        return outlook.overwritten_bytes * has_passed

    def total_for(self, held_bytes: int) -> int:
        """The `total` at which a step like this one could hold that much all through."""
        return self.total_bytes + int(1.2 * (held_bytes - self._least_room_bytes))

    def note_shortage(self, held_bytes: int, evicted_bytes: int) -> None:
        """An allocation has met the cap, and fits now that only `held_bytes` are left."""
        if self._outlook.in_backward:
            expected_bytes = self._outlook.gradient_bytes(self._tick)
            extra_bytes = self._gradient_bytes - expected_bytes + evicted_bytes
            self._backward_extra.learn(max(extra_bytes, self._backward_extra.nbytes or 0))
            self._extra_gradient_bytes = expected_bytes
        else:
            self._forward_growth.learn(self.free_bytes - held_bytes + self._slack_bytes // 2)

    def _measure(self, held_bytes: int) -> None:
        used_bytes = self._used_bytes = (self._read_used_bytes or self._device.used_bytes)()
        self._held_bytes = held_bytes
        self._most_held_bytes = max(self._most_held_bytes, held_bytes) if self._outlook.in_backward else 0
        self.other_bytes = max(0, used_bytes - held_bytes - self.movable.spare_bytes)
        self._work_out_room()
        self.movable.note_usage(used_bytes, self.margin_bytes)
        self._other_after_trim = min(self._other_after_trim, self.other_bytes)
