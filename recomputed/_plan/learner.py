"""Sorts past steps into patterns, and says which of them the next step is likely to repeat."""

from __future__ import annotations

from collections.abc import Callable

from recomputed._graph.log import ValueInfo
from recomputed._plan.advice import Advice
from recomputed._plan.floor import find_floor
from recomputed._plan.pattern import TIMED_STEPS, Pattern, Script
from recomputed._plan.trace import Link

_MOST_PATTERNS = 4
_MOST_WASTEFUL_STEPS = 3


class Learner:
    def __init__(self, with_launch: Callable[[float], float]) -> None:
        self._with_launch = with_launch
        self._patterns: list[Pattern] = []
        self.last: Pattern | None = None
        self._misses = 0

    @property
    def expected(self) -> Pattern | None:
        # Where no step repeats another, timing and planning would be wasted.
        return None if self.last is None or self._misses > TIMED_STEPS else self.last.next or self.last

    def least_bytes(self, has_tier: bool) -> int:
        """How little a step like the last can hold, with no op replayed twice."""
        if self.last is None:
            return 0
        floor = find_floor(self.last.infos, has_tier=True) if has_tier else None
        return min(self.last.least_bytes, floor.nbytes) if floor else self.last.least_bytes

    def advise(self, limit_bytes: int, *, drifts: bool, link: Link | None) -> Advice:
        expected = self.expected
        timing = self._misses <= TIMED_STEPS and (expected is None or expected.timed_steps < TIMED_STEPS)
        return Advice(expected, timing, limit_bytes, drifts, link)

    def learn(self, advice: Advice, script: Script, stall_seconds: float) -> None:
        """Take a step that the ledger has led, from its start or from some point on."""
        log = script.log
        infos, ticks = log.infos, script.ticks
        if not ticks or not log.is_whole:
            return
        pattern = advice.pattern
        followed = pattern is not None and ticks == pattern.ticks and len(infos) == len(pattern.infos)
        if not followed:
            pattern = next((known for known in self._patterns if known.matches(infos, ticks)), None)
        self._misses = 0 if pattern else self._misses + 1
        if pattern is None:
            pattern = Pattern(infos, ticks)
            self._patterns.append(pattern)
            if len(self._patterns) > _MOST_PATTERNS:
                forgotten = self._patterns.pop(0)
                for known in self._patterns:
                    known.next = None if known.next is forgotten else known.next
        is_outdated = False
        if advice.timing and pattern.timed_steps < TIMED_STEPS:
            pattern.take_times(infos, self._with_launch)
            is_outdated = script.was_limited
        elif followed:
            is_outdated = pattern.take_stalls(script.planned_bytes, stall_seconds)
        if followed and not is_outdated and log.obstacle is None:
            pattern.remember(script)
        self._move_to(pattern)

    def learn_repeat(
        self, pattern: Pattern, script: Script, stall_seconds: float, infos: Callable[[], list[ValueInfo]]
    ) -> None:
        """Take a step that has followed `script` to its end."""
        if script.wasteful_steps >= _MOST_WASTEFUL_STEPS:
            # Its sizes show too late for a plan to allow for them, so they become the ones to expect.
            pattern.take_sizes(infos())
            pattern.scripts.clear()
        elif script.was_limited and pattern.take_stalls(script.planned_bytes, stall_seconds):
            pattern.forget(script)
        else:
            pattern.remember(script)
        self._misses = 0
        self._move_to(pattern)

    def forget_scripts(self) -> None:
        for pattern in self._patterns:
            pattern.scripts.clear()

    def _move_to(self, pattern: Pattern) -> None:
        last, self.last = self.last, pattern
        if last is not None:
            last.next = None if pattern is last else pattern
