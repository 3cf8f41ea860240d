"""Keeps a few past steps as patterns to plan from, and says which the next step is likely to resemble.

A plan serves a step that differs from its pattern too, only less well. Making one costs as much as several
small steps. So where every step differs, as with experts or LayerDrop, new patterns become ever rarer:

    step          1  2  3  4  5 ... 9 ... 17 ... 33
    new pattern   x  x  x     x     x     x      x

A step that was predicted twice in a row gets one at once.
"""

from __future__ import annotations

from collections.abc import Callable

from recomputed._graph.log import Log
from recomputed._plan.advice import Advice
from recomputed._plan.floor import find_floor
from recomputed._plan.pattern import TIMED_STEPS, Pattern
from recomputed._plan.trace import Link
from recomputed._plan.waits import Wait

_MOST_PATTERNS, _MOST_SIGNATURES = 6, 64
# After so many right predictions in a row, the steps count as regular again.
_REGULAR_STEPS = 3


class Learner:
    def __init__(self, with_launch: Callable[[float], float]) -> None:
        self._with_launch = with_launch
        #: By signature. The most recently used is last.
        self._patterns: dict[int, Pattern] = {}
        self.last: Pattern | None = None
        #: For a step's signature, that of the step that came after it last time.
        self._follows: dict[int, int] = {}
        self._signature = 0
        self._right_predictions = self._strange_steps = 0

    @property
    def expected(self) -> Pattern | None:
        return self._patterns.get(self._follows.get(self._signature, self._signature), self.last)

    def least_bytes(self, has_tier: bool) -> int:
        """How little a step like the last can hold, with no op replayed twice."""
        if self.last is None:
            return 0
        floor = find_floor(self.last.infos, has_tier=True) if has_tier else None
        return min(self.last.least_bytes, floor.nbytes) if floor else self.last.least_bytes

    def advise(self, limit_bytes: int, *, drifts: bool, link: Link | None) -> Advice:
        expected = self.expected
        return Advice(
            expected, expected is None or expected.timed_steps < TIMED_STEPS, limit_bytes, drifts, link
        )

    def learn(self, advice: Advice, log: Log, scale: float, stall_seconds: float) -> None:
        """`scale` is how large the step was, against the advice's pattern."""
        if not log.clock or not log.is_whole:
            return
        self._note_order(log.signature)
        pattern = self._patterns.pop(log.signature, None)
        if pattern is None and self._deserves_pattern():
            pattern = Pattern(log.infos(), log.clock, log.signature, like=advice.pattern)
            if advice.is_timing:
                pattern.take_times(pattern.infos, self._with_launch)
        elif advice.is_timing and (timed := pattern or advice.pattern):
            timed.take_times(log.infos(), self._with_launch)
        elif pattern is not None and pattern is advice.pattern:
            if log.was_limited and not advice.counts_on_waits:
                pattern.take_stalls(advice.planned_bytes, stall_seconds)
            if pattern.shows_sizes_late(advice.first_scale or scale, scale):
                pattern.take_sizes(log.infos())
        if pattern is not None and pattern is advice.pattern and (log.waits or pattern.waits.idle_seconds):
            waits, seconds = map(Wait._make, log.waits), log.levels[-1][0] / (scale or 1)
            pattern.waits.observe(waits, seconds, was_counted_on=advice.counts_on_waits)
        if pattern is not None:
            self.last = self._patterns[log.signature] = pattern
            if len(self._patterns) > _MOST_PATTERNS:
                del self._patterns[next(iter(self._patterns))]

    def _note_order(self, signature: int) -> None:
        is_right = self._follows.pop(self._signature, self._signature) == signature
        self._right_predictions = self._right_predictions + 1 if is_right else 0
        if self._right_predictions >= _REGULAR_STEPS:
            self._strange_steps = 0
        self._follows[self._signature], self._signature = signature, signature
        if len(self._follows) > _MOST_SIGNATURES:
            del self._follows[next(iter(self._follows))]

    def _deserves_pattern(self) -> bool:
        before, self._strange_steps = self._strange_steps, self._strange_steps + 1
        return before.bit_count() <= 1 or self._right_predictions >= 2
