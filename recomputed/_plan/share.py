"""Shares the room and the link between activations and state: weights, gradients and optimizer state."""

from __future__ import annotations

import math
from typing import NamedTuple

from recomputed._plan.pattern import Pattern
from recomputed._plan.trace import Link

# Each candidate for the activations' share is this much larger than the last.
_STRIDE = 1.1
# A weight that is away crosses the link for forward and backward too, though mostly unnoticed.
_WEIGHT_PRICE = 2
_LEAST_LINK_SHARE = 0.1


class StateBytes(NamedTuple):
    """In the order in which they leave the device."""

    optimizer: int = 0
    gradients: int = 0
    weights: int = 0

    def beyond(self, room_bytes: int) -> StateBytes:
        """The part that is away, if the rest has that much room."""
        excess_bytes, parts = sum(self) - room_bytes, []
        for nbytes in self:
            parts.append(min(nbytes, max(excess_bytes, 0)))
            excess_bytes -= nbytes
        return StateBytes(*parts)


def activation_share(
    pattern: Pattern, link: Link | None, room_bytes: int, at_turn: StateBytes, at_end: StateBytes, rate: float
) -> int | None:
    """The part of `room_bytes` that gives the fastest loop, or `None` if there is room for everything.

    `at_turn` is the state when backward begins, and `at_end` when it is over. The optimizer's step is too
    short to hide a transfer, so each byte that is away at either point costs a trip at `rate` bytes a second.
    """
    roomy_bytes = int(_STRIDE * pattern.plan(2**62, link).peak_bytes) + 1
    if roomy_bytes + sum(at_end) <= room_bytes:
        return None
    least_bytes = int(_STRIDE * pattern.plan(0, link).peak_bytes) + 1
    away_at_end = at_end.beyond(room_bytes - least_bytes)

    def seconds(nbytes: int) -> float:
        optimizer, gradients, weights = map(max, at_turn.beyond(room_bytes - nbytes), away_at_end)
        trips = (optimizer + gradients + _WEIGHT_PRICE * weights) / rate
        return trips + pattern.plan(nbytes, link).extra_seconds

    count = math.ceil(math.log(max(min(roomy_bytes, room_bytes) / least_bytes, 1), _STRIDE))
    return min((int(least_bytes * _STRIDE**power) for power in range(count + 1)), key=seconds)


def link_beside(link: Link, pattern: Pattern, state_bytes: int) -> Link:
    """What is left of the link in a step in which it also carries that much state each way."""
    # Half of it goes in the forward, which is the shorter part.
    capacity_bytes = 2 * link.bytes_per_second * sum(info.seconds for info in pattern.infos)
    share = max(1 - state_bytes / max(capacity_bytes, 1), _LEAST_LINK_SHARE)
    return link._replace(bytes_per_second=link.bytes_per_second * share)
