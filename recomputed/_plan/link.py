"""Shares out the link's time: which values it can carry unnoticed, and when each is away.

ticks     0 . . . . . . . . . . . . . . . . . . . . . . .
a value       held ====== gone            back ====== first use
                   (queue, copy out)           (copy in)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from recomputed._plan.trace import Link, Trace


class Trip(NamedTuple):
    gone_at: int
    #: How many ticks before its use the reload has to start.
    lead: int


class _Lane:
    """One direction of the link: the bytes that each tick can still carry."""

    def __init__(self, room: list[float]) -> None:
        self._room = room
        self._next_open = list(range(len(room) + 1))

    def reach(self, start: int, nbytes: float, stop: int) -> list[int] | None:
        """The ticks that a transfer from `start` would use, or `None` if it would not end before `stop`."""
        ticks = []
        tick = self._open_from(start)
        while tick < stop:
            ticks.append(tick)
            nbytes -= self._room[tick]
            if nbytes <= 0:
                return ticks
            tick = self._open_from(tick + 1)
        return None

    def book(self, ticks: list[int], nbytes: float) -> None:
        for tick in ticks:
            taken = min(nbytes, self._room[tick])
            nbytes -= taken
            self._room[tick] -= taken
            if self._room[tick] <= 0:
                self._next_open[tick] = tick + 1

    def _open_from(self, tick: int) -> int:
        following = self._next_open
        while following[tick] != tick:
            following[tick] = tick = following[following[tick]]
        return tick


def book_trips(trace: Trace, link: Link, by_preference: Iterable[tuple[int, int]]) -> dict[int, Trip]:
    """Give the link to `(value, tick of need)` pairs in turn, for as long as it can hide them."""
    room = [(b - a) * link.bytes_per_second for a, b in itertools.pairwise(trace.seconds_at)]
    end = len(room)
    outward, inward = _Lane(room), _Lane(room[::-1])
    # A value that leaves only after backward has begun, or returns before that, frees nothing at the peak.
    turns = _turning_points(trace)
    space_bytes = link.capacity_bytes
    trips = {}
    for index, need in by_preference:
        value = trace.values[index]
        if value.nbytes > space_bytes or value.held_from is None:
            continue
        turn = turns[value.held_from]
        leaving = outward.reach(value.held_from, value.nbytes, turn)
        returning = leaving and inward.reach(end - need, value.nbytes, end - turn - 1)
        if leaving and returning:
            outward.book(leaving, value.nbytes)
            inward.book(returning, value.nbytes)
            space_bytes -= value.nbytes
            trips[index] = Trip(leaving[-1] + 1, need - (end - 1 - returning[-1]))
    return trips


def _turning_points(trace: Trace) -> list[int]:
    """For each tick, the next one at which backward first uses a value."""
    end = len(trace.seconds_at) - 1
    uses = {value.first_use for value in trace.values}
    turns = [end] * (end + 1)
    for tick in range(end - 1, -1, -1):
        turns[tick] = tick if tick in uses else turns[tick + 1]
    return turns
