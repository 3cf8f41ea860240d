"""One past step, and what has been learned about its kind: its costs and its plans."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from recomputed._graph.log import ValueInfo
from recomputed._plan.floor import find_floor
from recomputed._plan.planner import Planner
from recomputed._plan.side_stream import SideStreamTrial
from recomputed._plan.trace import Link, Plan
from recomputed._plan.tracing import make_trace, was_cached
from recomputed._plan.waits import Waits

#: The first step's times include warm-up, so an op's cost is the least of a few.
TIMED_STEPS = 3
# Beyond this share of a step spent waiting, the link is trusted with less.
_STALL_SHARE = 0.02
_TRUST_STEP = 0.8
_LEAST_TRUST = 0.2
# Sizes count as the same within this ratio.
_SAME_SIZE = 1.2
_MOST_LATE_STEPS = 3


class Expectation(NamedTuple):
    """What the engine is told of one value (`_native/engine/advice.h`)."""

    key: int
    nbytes: int
    seconds: float
    saved_from: int | None
    first_use: int | None
    last_use: int | None
    was_lent: bool
    was_held: bool
    #: Whether its size says how large a step is.
    sets_scale: bool


class Pattern:
    def __init__(
        self, infos: list[ValueInfo], ticks: int, signature: int = 0, like: Pattern | None = None
    ) -> None:
        """The values that it shares with `like` have their times from there."""
        self.infos, self.ticks, self.signature = infos, ticks, signature
        cached = [info for info in infos if was_cached(info)]
        self.cached_bytes = sum(info.nbytes for info in cached)
        #: The part of that which the cache let go of before backward.
        self.released_bytes = sum(info.nbytes for info in cached if info.held_from is not None)
        self.timed_steps = 0
        #: Stopwatches that the device had not reached, as the host was ahead, each with a ratio of sizes.
        self._unread: list[tuple[ValueInfo, Any, float]] = []
        if like is not None:
            timed = {info.key for info in like.infos if info.is_timed}
            for info in infos:
                info.is_timed = info.key in timed
            if 2 * sum(info.is_timed for info in infos) > sum(info.maker == info.index for info in infos):
                self.timed_steps = like.timed_steps
        self.side_stream = SideStreamTrial()
        self.waits = Waits()
        #: The ticks of the waits, a planner that counts on them, and its latest plan with the limit for that.
        self._waiting: tuple[list[int], Planner, int, Plan] | None = None
        self._link_trust = 1.0
        self._late_scales: list[float] = []
        self._planner: Planner | None = None
        #: The same, with less trust in the link.
        self._cautious: Planner | None = None
        self._plans: dict[int, Plan] = {}

    @functools.cached_property
    def expectations(self) -> list[Expectation]:
        return [
            Expectation(
                *(info.key, info.nbytes, info.seconds, info.saved_from, info.first_use, info.last_use),
                *(
                    info.was_lent,
                    info.held_from is not None,
                    info.saved_from is not None and not was_cached(info),
                ),
            )
            for info in self.infos
        ]

    @functools.cached_property
    def floor_bytes(self) -> int:
        floor = find_floor(self.infos, has_tier=False)
        return floor.nbytes if floor else 0

    @functools.cached_property
    def least_bytes(self) -> int:
        return Planner(make_trace(self.infos, self.ticks), None).plan(0).peak_bytes

    def plan(self, limit_bytes: int, link: Link | None) -> Plan:
        if self._planner is None or (self._planner.link is None) != (link is None):
            trace = make_trace(self.infos, self.ticks)
            self._use(Planner(trace, link and _slowed(link, self._link_trust)))
        if limit_bytes not in self._plans:
            if len(self._plans) > 64:
                self._plans.clear()
            # A planner that Ctrl-C stops half way cannot go on, so it is put back only at the end.
            planner, self._planner = self._planner, None
            assert planner is not None
            self._plans[limit_bytes] = planner.plan(limit_bytes)
            self._planner = planner
        return self._plans[limit_bytes]

    def plan_around_waits(self, limit_bytes: int, usual: Plan) -> Plan | None:
        """`None` unless it is faster than `usual`, which `plan` has just given for that limit."""
        if self._planner is None or not self.waits.may_save(usual.extra_seconds):
            return None
        ticks, known, self._waiting = sorted(self.waits.idle_seconds), self._waiting, None
        if known is None or known[0] != ticks:
            known = (
                ticks,
                Planner(self.waits.moved_forward(self._planner.trace), self._planner.link),
                -1,
                usual,
            )
        _, planner, planned_bytes, plan = known
        plan = plan if planned_bytes == limit_bytes else planner.plan(limit_bytes)
        self._waiting = ticks, planner, limit_bytes, plan
        is_faster = self.waits.exposed_seconds(plan, planner.trace) < usual.extra_seconds
        return plan if is_faster and plan.peak_bytes <= limit_bytes else None

    def take_times(self, infos: list[ValueInfo], with_launch: Callable[[float], float]) -> None:
        by_key = {info.key: info for info in self.infos}
        readings, self._unread = self._unread, []
        for info in infos:
            stopwatch, info.stopwatch = info.stopwatch, None
            if stopwatch is not None and (own := by_key.get(info.key)):
                readings.append((own, stopwatch, (own.nbytes or 1) / (info.nbytes or 1)))
        for own, stopwatch, ratio in readings:
            seconds = stopwatch if type(stopwatch) is float else stopwatch.seconds()
            if seconds is None:
                self._unread.append((own, stopwatch, ratio))
            else:
                seconds = with_launch(seconds * ratio)
                own.seconds = min(own.seconds, seconds) if own.is_timed else seconds
                own.is_timed = True
        self.timed_steps += 1
        self._forget("expectations")

    def shows_sizes_late(self, first_scale: float, scale: float) -> bool:
        """Whether steps keep turning out to be of one other size, too late for a plan to allow for it."""
        is_late = _differ(first_scale, scale)
        self._late_scales = [*(each for each in self._late_scales if is_late and not _differ(each, scale))]
        self._late_scales += [scale] * is_late
        return len(self._late_scales) >= _MOST_LATE_STEPS

    def take_sizes(self, infos: list[ValueInfo]) -> None:
        sizes = {info.key: info.nbytes for info in infos}
        for own in self.infos:
            nbytes = sizes.get(own.key, own.nbytes)
            own.seconds *= (nbytes or 1) / (own.nbytes or 1)
            own.nbytes = nbytes
        self._forget("expectations", "floor_bytes", "least_bytes")

    def take_stalls(self, limit_bytes: int, stall_seconds: float) -> None:
        """Trust the link with less, if a plan that does so fits, and costs less than the waiting did."""
        planner = self._planner
        if planner is None or planner.link is None or self._link_trust <= _LEAST_TRUST:
            return
        if stall_seconds <= _STALL_SHARE * planner.trace.seconds_at[-1]:
            return
        cautious = self._cautious or Planner(planner.trace, _slowed(planner.link, _TRUST_STEP))
        self._cautious = None
        plan, other = self.plan(limit_bytes, planner.link), cautious.plan(limit_bytes)
        self._cautious = cautious
        fits = other.peak_bytes <= max(limit_bytes, plan.peak_bytes)
        if fits and other.extra_seconds - plan.extra_seconds < stall_seconds:
            self._link_trust *= _TRUST_STEP
            self._use(cautious)

    def _forget(self, *properties: str) -> None:
        for name in properties:
            vars(self).pop(name, None)
        self._use(None)

    def _use(self, planner: Planner | None) -> None:
        self._planner, self._cautious, self._waiting, self._plans = planner, None, None, {}


def _differ(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=1 - 1 / _SAME_SIZE)


def _slowed(link: Link, share: float) -> Link:
    return link._replace(bytes_per_second=link.bytes_per_second * share)
