"""Leaves part of an accelerator's `total` unused, so that its allocator never has to flush its cache.

The allocator reserves more than its tensors take. Freed blocks stay cached for their own stream and size
class, and a small tensor in a large segment keeps all of it. At the cap the allocator waits for the device,
frees what it can, and buys it back over the next ops. If that is not enough, the op runs out of memory.

No statistic says how much of the cache a step can use: with expandable segments, the gaps do not even show.
So this goes by results.

    step        1     2       3       4     5 ...
    flushes           yes     yes     no    no
    headroom    0     gaps    more    more  the same

One flush by itself is put down to an odd batch or an evaluation, and changes nothing.
"""

from __future__ import annotations

import collections
from collections.abc import Callable

from offload.device import Accelerator

# Flushes that come within this many steps of each other, or of the start, will go on.
_CLOSE_STEPS = 4
# What to give up at each further flush, as a share of what the step held beyond the least that it needs.
_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
# The headroom is learned anew when the steps have shrunk, or their room has grown, by this ratio.
_CHANGE = 1.25
_REMEMBERED_STEPS = 8


class Headroom:
    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self.nbytes = 0
        self._least_bytes = self._raises = 0
        self._steps = self._flushed_at = 0
        self._flushes, self._has_flushed = 0, False
        #: For the running step: the most that could have been evicted, and the room that was left beside it.
        self._fullest = (0, 0)
        self._sizes: collections.deque[int] = collections.deque(maxlen=_REMEMBERED_STEPS)
        #: The largest tensor and the free room of the step that it was last learned from.
        self._learned_on = (0, 0)
        self._gap_bytes = 0

    @property
    def is_tight(self) -> bool:
        """Whether a little has not been enough."""
        return self._raises > 1

    def taken_from(self, room_bytes: int) -> int:
        """What is left of the room. Below the least, replays would repeat and cost more than any flush."""
        return max(room_bytes - self.nbytes, min(room_bytes, self._least_bytes))

    def note(self, held_bytes: int, room_bytes: int, used_bytes: int) -> None:
        if held_bytes > self._fullest[0]:
            self._fullest = held_bytes, room_bytes - held_bytes
            if self._steps == 1:
                self._gap_bytes = self._device.take_sampled_peak() - used_bytes

    def count_flushes(self) -> None:
        """Also at the end of backward, since a program may reset the allocator's counts between steps."""
        before, self._flushes = self._flushes, self._device.flush_count()
        self._has_flushed |= self._flushes > before

    def begin_step(
        self, free_bytes: int, largest_bytes: int, least_bytes: Callable[[], int] | None, *, is_paging: bool
    ) -> None:
        """`largest_bytes` is of the last step. `least_bytes` is `None` if that one has failed.

        While managed state `is_paging`, its pool and that of the activations take turns at the same room.
        Each turn is a flush, whatever is left unused.
        """
        (held_bytes, unused_bytes), self._fullest = self._fullest, (0, 0)
        self.count_flushes()
        has_flushed, self._has_flushed = self._has_flushed, False
        if not self._steps:
            # What earlier work has left in the cache would pass for this step's gaps.
            self._device.empty_cache()
        self._steps += 1
        if least_bytes is None:
            return
        self._sizes.append(largest_bytes)
        if self._steps == 2:
            self._learn(min(self._gap_bytes, free_bytes // 4), free_bytes, least_bytes)
        elif has_flushed and not is_paging:
            flushed_at, self._flushed_at = self._flushed_at, self._steps
            if self._steps - flushed_at <= _CLOSE_STEPS and self._raises < len(_SHARES):
                given_up = int(_SHARES[self._raises] * max(held_bytes - least_bytes(), 0))
                self._raises += 1
                self._learn(max(self.nbytes, unused_bytes) + given_up, free_bytes, least_bytes)
        elif max(self._sizes) * _CHANGE < self._learned_on[0] or free_bytes > self._learned_on[1] * _CHANGE:
            self.nbytes = self._raises = 0
            self._flushed_at, self._learned_on = self._steps, (max(self._sizes), free_bytes)

    def _learn(self, nbytes: int, free_bytes: int, least_bytes: Callable[[], int]) -> None:
        self.nbytes, self._least_bytes = nbytes, least_bytes()
        self._learned_on = max(self._sizes), free_bytes
