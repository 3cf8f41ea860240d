"""The plan for a running step. The engine finds each value's part of it (`_native/engine/advice.h`)."""

from __future__ import annotations

import dataclasses
import math

from recomputed._plan.pattern import Pattern
from recomputed._plan.trace import MOST_CACHED_SHARE, Link

# Limits and sizes that drift are rounded to steps of this ratio, so that a plan can be used again.
_GRAIN = 1.04
_STRETCH = 1.25
_NEAR_FLOOR = 2.25


@dataclasses.dataclass(eq=False)
class Advice:
    #: The earlier step that this one is likely to resemble.
    pattern: Pattern | None = None
    #: Whether this step's ops are to be timed.
    is_timing: bool = False
    limit_bytes: int = 0
    drifts: bool = False
    link: Link | None = None

    def __post_init__(self) -> None:
        self.predicted_peak_bytes: int | None = None
        #: The limit that the plan in use was made for.
        self.planned_bytes = 0
        #: How large the step seemed, against the pattern, when a plan was first asked for.
        self.first_scale: float | None = None
        #: Whether the plan in use counts on the program's waits.
        self.counts_on_waits = False
        self.has_costs = self.pattern is not None and not self._is_near_floor(self.pattern, self.limit_bytes)

    def _is_near_floor(self, pattern: Pattern, limit_bytes: int) -> bool:
        """There, whether a step fits depends on what is evicted, and measured times differ from step to step.

        So the ledger gets no advice, and chooses as it did in the first step.
        """
        return (
            self.link is None
            and limit_bytes < _NEAR_FLOOR * pattern.floor_bytes
            and pattern.plan(limit_bytes, None).peak_bytes > limit_bytes
        )

    def plan_for(self, scale: float) -> tuple[bytes, bool, bool, float, float]:
        """The engine calls this when the step turns out to be `scale` times as large as the pattern.

        Returns:
            An `Action` for each of the pattern's values, or none. Whether the pattern's costs still apply.
            Whether the plan needs more than the limit. And the least and the greatest scale that it serves.
        """
        assert self.pattern is not None
        self.first_scale = self.first_scale or scale
        # A limit that drifts comes from `total`, and has the cache taken off already.
        allowance = 0 if self.drifts else int(self.limit_bytes * MOST_CACHED_SHARE)
        limit_bytes = self.limit_bytes - min(self.pattern.cached_bytes, allowance)
        if (scale != 1 or self.drifts) and limit_bytes > 0 and scale > 0:
            limit_bytes = int(_GRAIN ** math.floor(math.log(limit_bytes / scale, _GRAIN)))
        if scale > 1 and self._is_near_floor(self.pattern, limit_bytes):
            return b"", False, True, 0, math.inf
        plan = self.pattern.plan(limit_bytes, self.link)
        waiting = self.pattern.plan_around_waits(limit_bytes, plan)
        plan, self.counts_on_waits = waiting or plan, waiting is not None
        is_tight = plan.peak_bytes > limit_bytes
        if is_tight and self.link is None:
            # The ledger closes a small gap by replaying cheap ops twice, which a plan never does. With a
            # large gap it does better by itself.
            plan = self.pattern.plan(limit_bytes := int(limit_bytes * _STRETCH), None)
        self.planned_bytes = limit_bytes
        peak_bytes = int(plan.peak_bytes * scale) + self.pattern.released_bytes
        self.predicted_peak_bytes = min(peak_bytes, self.limit_bytes)
        actions = bytes(plan.actions) if plan.peak_bytes <= limit_bytes or self.link else b""
        return actions, True, is_tight, scale / _GRAIN**2, scale * _GRAIN
