"""One sequence of ops, and what has been learned about it: its costs, its plans and its scripts."""

from __future__ import annotations

import array
import dataclasses
import functools
from collections.abc import Callable

from recomputed._graph.log import Log, ValueInfo, copy_of
from recomputed._graph.rows import ROW_LENGTH, Row
from recomputed._plan.floor import find_floor
from recomputed._plan.planner import Planner
from recomputed._plan.side_stream import SideStreamTrial
from recomputed._plan.trace import Link, Plan
from recomputed._plan.tracing import make_trace, was_cached

#: The first step's times include warm-up, so an op's cost is the least of a few.
TIMED_STEPS = 3
_MOST_SCRIPTS = 24
# Beyond this share of a step spent waiting, the link is trusted with less.
_STALL_SHARE = 0.02
_TRUST_STEP = 0.8
_LEAST_TRUST = 0.2
# A script that evicts serves steps that are smaller by up to this ratio.
_SCRIPT_SPAN = 1.2


@dataclasses.dataclass(eq=False)
class Script:
    """The log of a step that went to plan. A step that writes the same events can take its decisions too."""

    log: Log
    ticks: int
    #: The limit that it ran under, and the one that its plan was made for.
    limit_bytes: int
    planned_bytes: int
    peak_bytes: int
    predicted_peak_bytes: int | None
    reserved_bytes: int
    excess_bytes: int
    #: Whether more room would have led to fewer evictions.
    was_limited: bool
    had_tier: bool
    had_side_stream: bool
    #: The `marks` of its outlook, which its margins came from.
    marks: list[tuple[int, int]]
    #: How many steps in a row have followed it although they were too small for it.
    wasteful_steps: int = 0

    @functools.cached_property
    def sizes(self) -> array.array[int]:
        return array.array("q", (self.log.infos[index].nbytes for index in self.log.info_of_value))

    @functools.cached_property
    def replays(self) -> bool:
        return Row.REPLAY in self.log.rows[::ROW_LENGTH]

    @functools.cached_property
    def saves_in_backward(self) -> bool:
        """Whether its backward saved a tensor, or could come to, in the replay of a region."""
        in_backward = False
        for kind in self.log.rows[::ROW_LENGTH]:
            if kind == Row.ENTER_REGION or (kind == Row.PACK and in_backward):
                return True
            in_backward = kind == Row.END_FORWARD or (in_backward and kind != Row.END_BACKWARD)
        return False

    def scales(self, limit_bytes: int) -> tuple[float, float]:
        """How small and how large a step may be, against the recorded one, for this script to suit it."""
        ratio = limit_bytes / self.limit_bytes if self.limit_bytes > 0 else 1.0
        most = max(ratio, (limit_bytes - self.reserved_bytes) / max(self.peak_bytes, 1))
        return ratio / _SCRIPT_SPAN if self.was_limited else 0.0, most


class Pattern:
    def __init__(self, infos: list[ValueInfo], ticks: int) -> None:
        # Its own, as they change, and the log may become a script.
        self.infos = list(map(copy_of, infos))
        self.ticks = ticks
        cached = [info for info in infos if was_cached(info)]
        self.cached_bytes = sum(info.nbytes for info in cached)
        #: The part of that which the cache let go of before backward.
        self.released_bytes = sum(info.nbytes for info in cached if info.held_from is not None)
        self.timed_steps = 0
        self.next: Pattern | None = None
        #: The most recently used is last.
        self.scripts: list[Script] = []
        self.side_stream = SideStreamTrial()
        self._link_trust = 1.0
        self._planner: Planner | None = None
        #: The same, with less trust in the link.
        self._cautious: Planner | None = None

    @functools.cached_property
    def floor_bytes(self) -> int:
        floor = find_floor(self.infos, has_tier=False)
        return floor.nbytes if floor else 0

    @functools.cached_property
    def least_bytes(self) -> int:
        return Planner(make_trace(self.infos, self.ticks), None).plan(0).peak_bytes

    def matches(self, infos: list[ValueInfo], ticks: int) -> bool:
        return (
            ticks == self.ticks
            and len(infos) == len(self.infos)
            and all(a.label is b.label for a, b in zip(infos, self.infos, strict=True))
        )

    def plan(self, limit_bytes: int, link: Link | None) -> Plan:
        if self._planner is None or (self._planner.link is None) != (link is None):
            trace = make_trace(self.infos, self.ticks)
            self._use(Planner(trace, link and _slowed(link, self._link_trust)))
        assert self._planner is not None
        return self._planner.plan(limit_bytes)

    def take_times(self, infos: list[ValueInfo], with_launch: Callable[[float], float]) -> None:
        for own, info in zip(self.infos, infos, strict=True):
            stopwatch, info.stopwatch, own.stopwatch = info.stopwatch, None, None
            seconds = None if stopwatch is None else stopwatch.seconds()
            if seconds is not None:
                seconds = with_launch(seconds * (own.nbytes or 1) / (info.nbytes or 1))
                own.seconds = min(own.seconds, seconds) if own.timed else seconds
                own.timed = True
        self.timed_steps += 1
        self._use(None)

    def take_sizes(self, infos: list[ValueInfo]) -> None:
        for own, info in zip(self.infos, infos, strict=True):
            own.seconds *= (info.nbytes or 1) / (own.nbytes or 1)
            own.nbytes = info.nbytes
        for name in ("floor_bytes", "least_bytes"):
            vars(self).pop(name, None)
        self._use(None)

    def take_stalls(self, limit_bytes: int, stall_seconds: float) -> bool:
        """Trust the link with less, if a plan that does so fits, and costs less than the waiting did."""
        planner = self._planner
        if planner is None or planner.link is None or self._link_trust <= _LEAST_TRUST:
            return False
        if stall_seconds <= _STALL_SHARE * planner.trace.seconds_at[-1]:
            return False
        self._cautious = self._cautious or Planner(planner.trace, _slowed(planner.link, _TRUST_STEP))
        plan, other = planner.plan(limit_bytes), self._cautious.plan(limit_bytes)
        fits = other.peak_bytes <= max(limit_bytes, plan.peak_bytes)
        if not fits or other.extra_seconds - plan.extra_seconds >= stall_seconds:
            return False
        self._link_trust *= _TRUST_STEP
        self._use(self._cautious)
        return other.actions != plan.actions

    def _use(self, planner: Planner | None) -> None:
        self._planner, self._cautious = planner, None

    def scripts_for(self, link: Link | None, *, side_stream: bool) -> list[Script]:
        wanted = link is not None, side_stream
        return [script for script in self.scripts if (script.had_tier, script.had_side_stream) == wanted]

    def remember(self, script: Script) -> None:
        self.scripts = [*(other for other in self.scripts if other is not script), script][-_MOST_SCRIPTS:]

    def forget(self, script: Script) -> None:
        self.scripts = [other for other in self.scripts if other is not script]


def _slowed(link: Link, share: float) -> Link:
    return link._replace(bytes_per_second=link.bytes_per_second * share)
