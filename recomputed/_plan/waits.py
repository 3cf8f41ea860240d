"""Plans for a step in which the program waits, as a pipeline stage does for each gradient.

    forward 0 1 2 3 | wait | backward 0 | wait | backward 1 | wait | ...

The usual plan keeps the dearest tensors of all four graphs. That leaves no room to replay in during a wait.
It is faster to keep graph 0 whole and to drop the rest: more is replayed, but each graph is rebuilt during
its wait, in the room that the backward before it has freed.

So a second plan is made, for a trace in which all that a wait is followed by is needed at that wait. A wait
may only be the program waiting for those very replays. So the steps' own times have the last word.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from recomputed._graph.log import Action
from recomputed._plan.trace import Plan, Trace

# With less of a wait left over than this, the program may have had nothing else to wait for.
_LEAST_SPARE_SHARE = 0.05
# What is believed of such a wait shrinks by this ratio with each step.
_FADING = 0.8
# Times are compared over a few steps, by a margin for noise, and are taken afresh now and then.
_SAMPLES, _MARGIN, _STEPS_TO_FORGET = 3, 1.03, 64


class Wait(NamedTuple):
    """From a call of `prefetch` or `submit` to the next pack or unpack."""

    tick: int
    seconds: float
    #: The part of that after the program had finished waiting for the call.
    spare_seconds: float


class Waits:
    def __init__(self) -> None:
        #: By tick, the time that replays can have for nothing.
        self.idle_seconds: dict[int, float] = {}
        #: The times of steps that have counted on that, and of those that have not.
        self._step_seconds: dict[bool, list[float]] = {True: [], False: []}

    def observe(self, waits: Iterable[Wait], step_seconds: float, *, was_counted_on: bool) -> None:
        self.idle_seconds = {
            tick: seconds
            if spare_seconds > _LEAST_SPARE_SHARE * seconds
            else _FADING * min(seconds, self.idle_seconds.get(tick, 0))
            for tick, seconds, spare_seconds in waits
        }
        if sum(map(len, self._step_seconds.values())) >= _STEPS_TO_FORGET:
            self._step_seconds = {True: [], False: []}
        self._step_seconds[was_counted_on].append(step_seconds)

    def may_save(self, extra_seconds: float) -> bool:
        """Whether to look for a better plan than one that takes that much longer than the plain step."""
        with_them, without = self._step_seconds[True][-_SAMPLES:], self._step_seconds[False]
        has_lost = len(with_them) == _SAMPLES and min(with_them) > _MARGIN * min(without, default=0)
        is_notable = sum(self.idle_seconds.values()) > _LEAST_SPARE_SHARE * extra_seconds > 0
        return is_notable and bool(without) and not has_lost

    def moved_forward(self, trace: Trace) -> Trace:
        ticks, values = sorted(self.idle_seconds), list(trace.values)
        for index, value in enumerate(values):
            if value.first_use is not None and value.held_from is not None:
                before = bisect.bisect_right(ticks, value.first_use)
                if before and value.held_from <= ticks[before - 1]:
                    values[index] = value._replace(first_use=ticks[before - 1])
        return dataclasses.replace(trace, values=tuple(values))

    def exposed_seconds(self, plan: Plan, trace: Trace) -> float:
        """What the waits leave of the extra time of a plan for a trace that has been moved forward."""
        by_tick: dict[int, float] = collections.defaultdict(float)
        for value, action in zip(trace.values, plan.actions, strict=True):
            if action is Action.RECOMPUTE and value.op is not None and value.first_use is not None:
                by_tick[value.first_use] += trace.ops[value.op].seconds
        ratio = plan.extra_seconds / (sum(by_tick.values()) or 1)
        hidden = (min(ratio * seconds, self.idle_seconds.get(tick, 0)) for tick, seconds in by_tick.items())
        return plan.extra_seconds - sum(hidden)
