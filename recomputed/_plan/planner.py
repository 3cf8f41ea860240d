"""Chooses what to evict early.

It lowers the step's peak again and again, each time by the eviction that costs least per byte among those
that free memory at the peak. That sequence does not depend on the budget, which only says where to stop. So
more memory never gives a slower plan.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Iterator

from recomputed._plan.link import Trip, book_trips
from recomputed._plan.profile import NEVER, Profile
from recomputed._plan.trace import Action, Link, Plan, Trace

# Finding the peak takes a pass over the whole step, so a long trace makes several evictions for each.
_PEAK_SEARCHES = 150
_EXACT_UP_TO_VALUES = 600


def make_plan(trace: Trace, activation_bytes: int, link: Link | None = None) -> Plan:
    """The first plan in the sequence that fits, or else the one with the lowest peak."""
    profile = Profile(trace)
    best: Plan | None = None
    for peak_bytes in _Descent(trace, profile, link).peaks():
        if best is None or peak_bytes < best.peak_bytes:
            best = Plan(tuple(profile.actions), peak_bytes, profile.extra_seconds)
        if peak_bytes <= activation_bytes:
            break
    assert best is not None
    # A saved value that the program held is no source for replays, but is kept if a step lets it go.
    actions = tuple(
        Action.KEEP if value.held_from is None and value.saved_until is not None else action
        for value, action in zip(trace.values, best.actions, strict=True)
    )
    return dataclasses.replace(best, actions=actions)


class _Descent:
    def __init__(self, trace: Trace, profile: Profile, link: Link | None) -> None:
        self._trace = trace
        self._profile = profile
        self._link = link
        self._trips: dict[int, Trip] = {}
        self._heap: list[tuple[float, int, Action]] = []
        self._idle: list[tuple[float, int, Action]] = []

    def peaks(self) -> Iterator[int]:
        """Evict more and more, and yield the peak at each stage."""
        usage = self._profile.bytes_at_each_tick()
        yield max(usage)
        self._list_candidates()
        count = len(self._heap)
        batch = 1 if count <= _EXACT_UP_TO_VALUES else count // _PEAK_SEARCHES
        last_tick = None
        while True:
            peak_bytes = max(usage)
            tick = usage.index(peak_bytes)
            if tick != last_tick:
                self._wake(tick)
            last_tick = tick
            if not sum(self._evict_one(tick, peak_bytes, usage) for _ in range(batch)):
                return
            usage = self._profile.bytes_at_each_tick()
            yield max(usage)

    def _list_candidates(self) -> None:
        prices = {
            index: self._drop_price(index)
            for index, action in enumerate(self._profile.actions)
            if action is Action.KEEP and self._trace.values[index].saved_until is not None
        }
        self._heap = [(price, index, Action.RECOMPUTE) for index, price in prices.items() if price < NEVER]
        if self._link is not None:
            values, end = self._trace.values, len(self._trace.seconds_at) - 1
            worthwhile = [i for i in prices if self._trip_seconds(i) < prices[i] * values[i].nbytes]
            worthwhile.sort(key=lambda index: -prices[index])
            self._trips = book_trips(
                self._trace, self._link, ((i, min(self._profile.need(i), end)) for i in worthwhile)
            )
            self._heap += [(self._trip_seconds(i) / values[i].nbytes, i, Action.OFFLOAD) for i in self._trips]
        heapq.heapify(self._heap)

    def _drop_price(self, index: int) -> float:
        drop = self._profile.weigh_drop(index)
        if drop is None:
            return NEVER
        values = self._trace.values
        op = values[index].op
        assert op is not None
        # One replay makes all of an op's outputs, so they share its cost.
        outputs = self._profile.outputs[op]
        freed_bytes = sum(values[i].nbytes for i in outputs if i == index or values[i].saved_until)
        freed_bytes -= sum(values[anchor].nbytes for anchor in drop.anchors)
        return drop.seconds / max(freed_bytes, values[index].nbytes / 4, 1)

    def _trip_seconds(self, index: int) -> float:
        assert self._link is not None
        nbytes = self._trace.values[index].nbytes
        return nbytes * self._link.busy_seconds_per_byte + self._link.busy_seconds_per_transfer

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
        gone_at, lead = self._trips[index]
        return gone_at <= tick < self._profile.need(index) - lead

    def _evict_one(self, tick: int, peak_bytes: int, usage: list[int]) -> bool:
        profile = self._profile
        while self._heap:
            candidate = _, index, action = heapq.heappop(self._heap)
            if profile.actions[index] is not Action.KEEP:
                continue
            if not self._frees_at(index, action, tick):
                self._idle.append(candidate)
            elif action is Action.OFFLOAD:
                profile.offload(index, self._trips[index], self._trip_seconds(index))
                return True
            elif (drop := profile.weigh_drop(index)) is not None:
                if drop.early_bytes and usage[drop.need] + drop.early_bytes >= peak_bytes:
                    # Its replay would bring back so much at once that the peak would only move there.
                    self._idle.append(candidate)
                    continue
                profile.drop(index, drop)
                for anchor in drop.anchors:
                    if (price := self._drop_price(anchor)) < NEVER:
                        heapq.heappush(self._heap, (price, anchor, Action.RECOMPUTE))
                return True
        return False
