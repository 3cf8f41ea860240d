"""The plan for a running step, for as long as the step repeats the pattern that it was expected to."""

from __future__ import annotations

import dataclasses
import math

from recomputed._graph.log import ValueInfo
from recomputed._graph.rows import Action
from recomputed._plan.pattern import Pattern
from recomputed._plan.trace import MOST_CACHED_SHARE, Link

# Limits and sizes that drift are rounded to steps of this ratio, so that a plan can be used again.
_GRAIN = 1.04
_STRETCH = 1.25
_NEAR_FLOOR = 2.25


@dataclasses.dataclass(eq=False)
class Advice:
    #: `None` from the first value that differs.
    pattern: Pattern | None = None
    #: Whether this step's ops are to be timed.
    timing: bool = False
    limit_bytes: int = 0
    drifts: bool = False
    link: Link | None = None

    def __post_init__(self) -> None:
        #: Whether the plan needs more than the limit, so that its drops may not fit when they come back.
        self.is_tight = False
        self.predicted_peak_bytes: int | None = None
        #: The limit that the plan in use was made for.
        self.planned_bytes = 0
        self._actions: tuple[Action, ...] | None = None
        self._scale = 0.0
        self._sizes_changed = True
        self._changed_bytes = self._bytes_they_had = 0
        # Close to the floor, whether a step fits depends on what is evicted, and measured times differ from
        # step to step. So the ledger gets no advice there, and chooses as it did in the first step.
        self._is_silent = (
            self.pattern is not None
            and self.link is None
            and self.limit_bytes < _NEAR_FLOOR * self.pattern.floor_bytes
            and self.pattern.plan(self.limit_bytes, None).peak_bytes > self.limit_bytes
        )

    @property
    def has_costs(self) -> bool:
        return self.pattern is not None and not self._is_silent

    def compare(self, info: ValueInfo) -> None:
        """Take the step's next value, and fill in what is known of it."""
        if self.pattern is None:
            return
        known = self.pattern.infos
        if info.index >= len(known) or (expected := known[info.index]).label is not info.label:
            self.pattern = self._actions = self.predicted_peak_bytes = None
            return
        info.seconds, info.inputs = expected.seconds * self.has_costs, expected.inputs
        info.module, info.site = expected.module, expected.site
        if info.nbytes != expected.nbytes:
            info.seconds *= info.nbytes / max(expected.nbytes, 1)
            self._sizes_changed = True
            self._changed_bytes += info.nbytes
            self._bytes_they_had += expected.nbytes

    def action_for(self, info: ValueInfo) -> Action | None:
        actions = self.actions()
        return actions[info.index] if actions and info.index < len(actions) else None

    def actions(self) -> tuple[Action, ...] | None:
        """The plan for this step's sizes, as far as they are known."""
        if self.pattern is None or self._is_silent or not self._sizes_changed:
            return self._actions
        self._sizes_changed = False
        scale = (self._changed_bytes or 1) / (self._bytes_they_had or 1)
        if not self._scale / _GRAIN**2 <= scale <= self._scale * _GRAIN:
            self._scale = scale
            # A limit that drifts comes from `total`, and has the cache taken off already.
            allowance = 0 if self.drifts else int(self.limit_bytes * MOST_CACHED_SHARE)
            limit_bytes = self.limit_bytes - min(self.pattern.cached_bytes, allowance)
            if (scale != 1 or self.drifts) and limit_bytes > 0:
                limit_bytes = int(_GRAIN ** math.floor(math.log(limit_bytes / scale, _GRAIN)))
            plan = self.pattern.plan(limit_bytes, self.link)
            self.is_tight = plan.peak_bytes > limit_bytes
            if self.is_tight and self.link is None:
                # The ledger closes a small gap by replaying cheap ops twice, which a plan never does. With a
                # large gap it does better by itself.
                plan = self.pattern.plan(limit_bytes := int(limit_bytes * _STRETCH), None)
            self.planned_bytes = limit_bytes
            self._actions = plan.actions if plan.peak_bytes <= limit_bytes or self.link else None
            peak_bytes = int(plan.peak_bytes * scale) + self.pattern.released_bytes
            self.predicted_peak_bytes = min(peak_bytes, self.limit_bytes)
        return self._actions

    def expected_uses(self, info: ValueInfo) -> tuple[float, float] | None:
        """The ticks of the first and the last unpack, in the step that this one repeats."""
        if self.pattern is None or self._is_silent or info.index >= len(self.pattern.infos):
            return None
        expected = self.pattern.infos[info.index]
        if expected.first_use is None or expected.last_use is None:
            return math.inf, math.inf
        return expected.first_use, expected.last_use
