"""Chooses what to evict early.

A descent lowers the step's peak again and again, each time by the eviction that costs least per byte among
those that free memory at the peak. Cheap drops can join into one long chain, whose replay is then a peak that
no eviction lowers. A link can break such chains, so with one the descent is repeated under bounds on what one
tick may bring back, and the fastest result wins.

No descent depends on the budget, which only says where to stop. So more memory never gives a slower plan.
"""

from __future__ import annotations

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterator

from recomputed._plan.link import Trip, book_trips
from recomputed._plan.profile import NEVER, Profile
from recomputed._plan.trace import Action, Link, Plan, Trace

# Finding the peak takes a pass over the whole step, so a long trace makes several evictions for each.
_PEAK_SEARCHES = 150
_EXACT_UP_TO_VALUES = 600
# The bounds, in units of the largest saved value. A long trace tries only the first few, or none.
_BURSTS = (0, 4, 2, 8)
_VALUES_IN_BOUNDED_DESCENTS = 9_000

#: Seconds per byte, the value, and how it would go.
_Candidate = tuple[float, int, Action]


def make_plan(trace: Trace, activation_bytes: int, link: Link | None = None) -> Plan:
    """The fastest plan that fits, or else the one with the lowest peak."""
    options = _Options(trace, link)
    unbounded = _Descent(options, math.inf)
    plans = [unbounded.plan_for(activation_bytes)]
    if options.trips:
        largest_bytes = max(value.nbytes for value in trace.values if value.saved_until is not None)
        unbounded_bytes = max(unbounded.burst_bytes.values(), default=0)
        for burst in _BURSTS[: _VALUES_IN_BOUNDED_DESCENTS // len(trace.values)]:
            # A bound that the first descent kept to by itself would change nothing.
            if burst * largest_bytes < unbounded_bytes:
                plans.append(_Descent(options, burst * largest_bytes).plan_for(activation_bytes))
    best = min(plans, key=lambda plan: (max(plan.peak_bytes, activation_bytes), plan.extra_seconds))
    # A saved value that the program held is no source for replays, but is kept if a step lets it go.
    actions = tuple(
        Action.KEEP if value.held_from is None and value.saved_until is not None else action
        for value, action in zip(trace.values, best.actions, strict=True)
    )
    return dataclasses.replace(best, actions=actions)


class _Options:
    """The evictions that every descent starts with. They are priced only if one needs them."""

    def __init__(self, trace: Trace, link: Link | None) -> None:
        self.trace = trace
        self.trips: dict[int, Trip] = {}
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
            order = sorted(
                (i for i in prices if values[i].nbytes),
                key=lambda i: (self.trip_seconds(i) >= prices[i] * values[i].nbytes, -prices[i]),
            )
            self.trips = book_trips(self.trace, self._link, ((i, min(profile.need(i), end)) for i in order))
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

    def plan_for(self, activation_bytes: int) -> Plan:
        best: Plan | None = None
        for peak_bytes in self._peaks():
            if best is None or peak_bytes < best.peak_bytes:
                best = Plan(tuple(self._profile.actions), peak_bytes, self._profile.extra_seconds)
            if peak_bytes <= activation_bytes:
                break
        assert best is not None
        return best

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
