"""Chooses what to evict early.

A descent lowers the step's peak again and again, each time by the eviction that costs least per byte among
those that free memory at the peak. Cheap drops can join into one long chain, whose replay is then a peak that
no eviction lowers. A link can break such chains, so with one the descent is repeated under bounds on what one
tick may bring back. And a link that cannot take all is also given to the largest values first, since each
transfer has a fixed cost. The fastest result wins.

No descent depends on the budget, which only says where to stop. So more memory never gives a slower plan,
and a plan for another budget is a look-up among the stages that the descents have passed.
"""

from __future__ import annotations

import collections
import heapq
import logging
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from recomputed._graph.log import Action
from recomputed._plan.link import Trip, book_trips
from recomputed._plan.profile import NEVER, Profile
from recomputed._plan.trace import Link, Plan, Trace

_log = logging.getLogger("recomputed")

# Finding the peak takes a pass over the whole step, so a long trace makes several evictions for each.
_PEAK_SEARCHES = 150
_EXACT_UP_TO_VALUES = 600
# The bounds, in units of the largest saved value. A long trace tries only the first few, or none.
_BURSTS = (0, 4, 2, 8)
_VALUES_IN_BOUNDED_DESCENTS = 9_000

#: Seconds per byte, the value, and how it would go.
_Candidate = tuple[float, int, Action]


class _Stage(NamedTuple):
    peak_bytes: int
    extra_seconds: float
    #: How many of the descent's changes lead to it.
    changes: int
    burst_bytes: int


class Planner:
    def __init__(self, trace: Trace, link: Link | None = None) -> None:
        self.trace, self.link = trace, link
        self._options = _Options(trace, link)
        self._bulk_options = _Options(trace, link, largest_first=True)
        self._descents: dict[tuple[_Options, float], _Descent] = {}

    def plan(self, activation_bytes: int) -> Plan:
        """The fastest plan that fits, or else the one with the lowest peak."""
        values, start, before = self.trace.values, time.perf_counter(), self._stage_count()
        found = [self._descend(self._options, math.inf, activation_bytes)]
        if self._options.trips:
            largest_bytes = max(value.nbytes for value in values if value.saved_until is not None)
            for burst in _BURSTS[: _VALUES_IN_BOUNDED_DESCENTS // len(values)]:
                # A bound that the first descent kept to by itself would change nothing.
                if burst * largest_bytes < found[0][1].burst_bytes:
                    found.append(self._descend(self._options, burst * largest_bytes, activation_bytes))
            if self._options.is_link_full and len(values) <= _VALUES_IN_BOUNDED_DESCENTS:
                found.append(self._descend(self._bulk_options, math.inf, activation_bytes))
        descent, stage = min(
            found, key=lambda f: (max(f[1].peak_bytes, activation_bytes), f[1].extra_seconds)
        )
        # A saved value that the program held is no source for replays, but is kept if a step lets it go.
        actions = tuple(
            Action.KEEP if value.held_from is None and value.saved_until is not None else action
            for value, action in zip(values, descent.actions_at(stage), strict=True)
        )
        if self._stage_count() > before:
            _log.debug(
                "planned %d values in %.3f s: peak %d bytes, %.3f s extra",
                *(len(values), time.perf_counter() - start, stage.peak_bytes, stage.extra_seconds),
            )
        return Plan(actions, stage.peak_bytes, stage.extra_seconds)

    def _descend(
        self, options: _Options, most_burst_bytes: float, activation_bytes: int
    ) -> tuple[_Descent, _Stage]:
        key = options, most_burst_bytes
        descent = self._descents[key] = self._descents.get(key) or _Descent(*key)
        return descent, descent.stage_for(activation_bytes)

    def _stage_count(self) -> int:
        return sum(len(descent.stages) for descent in self._descents.values())


def make_plan(trace: Trace, activation_bytes: int, link: Link | None = None) -> Plan:
    return Planner(trace, link).plan(activation_bytes)


class _Options:
    """The evictions that every descent starts with. They are priced only if one needs them."""

    def __init__(self, trace: Trace, link: Link | None, *, largest_first: bool = False) -> None:
        self.trace = trace
        self.trips: dict[int, Trip] = {}
        self.is_link_full = False
        self._largest_first = largest_first
        self._link = link
        self._heap: list[_Candidate] | None = None

    def heap(self, untouched: Profile) -> list[_Candidate]:
        if self._heap is None:
            self._heap = self._list(untouched)
            heapq.heapify(self._heap)
        return self._heap.copy()

    def _list(self, profile: Profile) -> list[_Candidate]:
        values, end = self.trace.values, len(self.trace.seconds_at) - 1
        prices = {
            index: profile.drop_price(index)
            for index, action in enumerate(profile.actions)
            if action is Action.KEEP and values[index].saved_until is not None
        }
        candidates = [(price, index, Action.RECOMPUTE) for index, price in prices.items() if price < NEVER]
        if self._link is not None:
            # A trip that is dearer than a replay comes last, as it may still be the only way to fit.
            pays = {
                i: self.trip_seconds(i) < prices[i] * values[i].nbytes for i in prices if values[i].nbytes
            }
            order = sorted(
                pays, key=lambda i: (not pays[i], -values[i].nbytes * self._largest_first, -prices[i])
            )
            self.trips = book_trips(self.trace, self._link, ((i, min(profile.need(i), end)) for i in order))
            self.is_link_full = any(pays[i] and i not in self.trips for i in order)
            candidates += [(self.trip_seconds(i) / values[i].nbytes, i, Action.OFFLOAD) for i in self.trips]
        return candidates

    def trip_seconds(self, index: int) -> float:
        assert self._link is not None
        nbytes = self.trace.values[index].nbytes
        return nbytes * self._link.busy_seconds_per_byte + self._link.busy_seconds_per_transfer


class _Descent:
    def __init__(self, options: _Options, most_burst_bytes: float) -> None:
        #: What the replays at each tick bring back.
        self.burst_bytes: collections.Counter[int] = collections.Counter()
        self._most_burst_bytes = most_burst_bytes
        self._options = options
        self._profile = Profile(options.trace)
        self._heap: list[_Candidate] = []
        self._idle: list[_Candidate] = []
        self._first_actions = self._profile.actions.copy()
        self._further = self._peaks()
        #: Each has a lower peak than the one before.
        self.stages: list[_Stage] = []

    def stage_for(self, activation_bytes: int) -> _Stage:
        stages, profile = self.stages, self._profile
        while not stages or stages[-1].peak_bytes > activation_bytes:
            peak_bytes = next(self._further, None)
            burst_bytes = max(self.burst_bytes.values(), default=0)
            if peak_bytes is None:
                return stages[-1]._replace(burst_bytes=burst_bytes)
            if not stages or peak_bytes < stages[-1].peak_bytes:
                stages.append(_Stage(peak_bytes, profile.extra_seconds, len(profile.changes), burst_bytes))
        return next(stage for stage in stages if stage.peak_bytes <= activation_bytes)

    def actions_at(self, stage: _Stage) -> list[Action]:
        actions = self._first_actions.copy()
        for index, action in self._profile.changes[: stage.changes]:
            actions[index] = action
        return actions

    def _peaks(self) -> Iterator[int]:
        """Evict more and more, and yield the peak at each stage."""
        usage = self._profile.bytes_at_each_tick()
        yield (peak_bytes := max(usage))
        self._heap = self._options.heap(self._profile)
        count = len({index for _, index, _ in self._heap})
        batch = 1 if count <= _EXACT_UP_TO_VALUES else count // _PEAK_SEARCHES
        last_tick = None
        while True:
            tick = usage.index(peak_bytes)
            if tick != last_tick:
                self._wake(tick)
            last_tick = tick
            if not sum(self._evict_one(tick, peak_bytes, usage) for _ in range(batch)):
                return
            usage = self._profile.bytes_at_each_tick()
            yield (peak_bytes := max(usage))

    def _wake(self, tick: int) -> None:
        idle, self._idle = self._idle, []
        for candidate in idle:
            _, index, action = candidate
            if self._profile.actions[index] is Action.KEEP:
                if self._frees_at(index, action, tick):
                    heapq.heappush(self._heap, candidate)
                else:
                    self._idle.append(candidate)

    def _frees_at(self, index: int, action: Action, tick: int) -> bool:
        if not self._profile.is_in_memory(index, tick):
            return False
        if action is Action.RECOMPUTE:
            return tick < self._profile.need(index)
        gone_at, lead = self._options.trips[index]
        return gone_at <= tick < self._profile.need(index) - lead

    def _evict_one(self, tick: int, peak_bytes: int, usage: list[int]) -> bool:
        profile, options = self._profile, self._options
        while self._heap:
            candidate = _, index, action = heapq.heappop(self._heap)
            if profile.actions[index] is not Action.KEEP:
                continue
            if not self._frees_at(index, action, tick):
                self._idle.append(candidate)
            elif action is Action.OFFLOAD:
                profile.offload(index, options.trips[index], options.trip_seconds(index))
                return True
            elif self._most_burst_bytes and (drop := profile.weigh_drop(index)) is not None:
                nbytes = options.trace.values[index].nbytes + drop.early_bytes
                if drop.early_bytes and usage[drop.need] + drop.early_bytes >= peak_bytes:
                    # Its replay would bring back so much at once that the peak would only move there.
                    self._idle.append(candidate)
                elif self.burst_bytes[drop.need] + nbytes <= self._most_burst_bytes:
                    self.burst_bytes[drop.need] += nbytes
                    profile.drop(index, drop)
                    for anchor in drop.anchors:
                        if (price := profile.drop_price(anchor)) < NEVER:
                            heapq.heappush(self._heap, (price, anchor, Action.RECOMPUTE))
                    return True
        return False
