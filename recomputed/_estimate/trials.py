"""Runs a step under one budget after another, to find the least that fits."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from offload import Device
from offload.device import Accelerator
from recomputed._budget.budget import MemoryBudget
from recomputed._budget.census import Census
from recomputed._budget.sizes import format_bytes
from recomputed._compat import groups
from recomputed._errors import BudgetError
from recomputed._estimate.preserve import Preserved
from recomputed._estimate.ranks import Ranks
from recomputed._plan.pattern import Pattern
from recomputed._report.report import Report
from recomputed._scheduler import RecomputeScheduler

SAFE_TOTAL = "90%"
# The search ends when the gap is this narrow, and its result is then given this much to spare.
_CLOSE_RATIO, _SPARE_RATIO = 1.07, 1.02


class Trial(NamedTuple):
    device: Device
    #: The time and the report of each step.
    steps: list[tuple[float, Report]]
    pattern: Pattern | None
    census: Census


class Trials:
    def __init__(self, step: Callable[[], object], state: Preserved, say: Callable[[str], None]) -> None:
        self._step, self._state, self.say = step, state, say
        self.ranks = Ranks(state)
        self._has_finished_once = False

    def run(self, count: int = 1, **limits: int | str) -> Trial:
        """`count` steps under a new scheduler with no tier."""
        sizes = {name: f"{size} bytes" if isinstance(size, int) else size for name, size in limits.items()}
        steps = []
        with contextlib.closing(RecomputeScheduler(MemoryBudget(host=0, **sizes))) as scheduler:  # type: ignore[arg-type]
            scheduler._steps.is_rehearsal = groups.has_other_ranks()
            for _ in range(count):
                self._state.reseed()
                watching = contextlib.nullcontext() if self._has_finished_once else self._state.watching()
                start = time.perf_counter()
                with self._failing_together(), watching, scheduler:
                    self._step()
                last = scheduler._steps.last
                if last is not None:
                    last.runtime.device.current_stream().record().synchronize()
                seconds = time.perf_counter() - start
                if last is None or not any(info.first_use is not None for info in last.log.infos()):
                    raise ValueError(
                        "estimate() needs a function that runs a forward and a backward, on the CPU or on "
                        "CUDA, but no backward has used a saved tensor. "
                        "Try `lambda: model(x).sum().backward()`."
                    )
                steps.append((seconds, scheduler.report()))
                self._has_finished_once = True
            assert last is not None
            last.pass_on()
            return Trial(last.runtime.device, steps, last.runtime.learner.last, last.runtime.limit.census)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """A rehearsal runs to its end on every rank, so they can all compare their outcomes there."""
        try:
            yield
        except BudgetError as error:
            # One with a cause is the device's own refusal, which has ended the step half way.
            if not self.ranks.are_involved or error.__cause__ is not None:
                raise
            own = [(error.needed_bytes or 0, str(error))]
        else:
            own = []
        if failures := [failure for each in self.ranks.gather(own) for failure in each]:
            needed_bytes, message = max(failures)
            raise BudgetError(message, needed_bytes)

    def first_fit(self, field: str, nbytes: int, count: int = 1, **limits: str) -> tuple[int, int, Trial]:
        """Follow the errors' advice. Return the last budget that failed or 0, and the one that fits."""
        failed_bytes = 0
        while isinstance(outcome := self._attempt(field, nbytes, count, limits), int):
            failed_bytes, nbytes = nbytes, outcome
        return failed_bytes, nbytes, outcome

    def least_total(self, device: Device, idle_bytes: int, least_activation_bytes: int) -> int:
        if self.ranks.are_involved:
            # An allocation that is refused would end a rank's step half way. So this is only a peak.
            device.empty_cache() if isinstance(device, Accelerator) else device.trim()
            steps = self.run(2, activations=least_activation_bytes, total=SAFE_TOTAL).steps
            return int(_SPARE_RATIO**2 * max(report.peak_total_bytes for _, report in steps))
        # Advice grows with the whole process, so the room is at most doubled.
        failed_bytes, room_bytes = idle_bytes, max(2 * least_activation_bytes, idle_bytes // 50)
        while isinstance(advised := self._attempt("total", idle_bytes + room_bytes, 1, {}), int):
            failed_bytes, room_bytes = idle_bytes + room_bytes, min(advised - idle_bytes, 2 * room_bytes)
        return self.least("total", failed_bytes, idle_bytes + room_bytes, count=2)[0]

    def least(self, field: str, low_bytes: int, high_bytes: int, count: int) -> tuple[int, Trial]:
        """`high_bytes` is known to fit. The result has fitted `count` steps in a row."""
        while high_bytes > _CLOSE_RATIO * low_bytes + 1:
            middle = max(math.isqrt(low_bytes * high_bytes), high_bytes // 2)
            if isinstance(self._attempt(field, middle, 1, {}), int):
                low_bytes = middle
            else:
                high_bytes = middle
        # Later steps go by measured times and so choose otherwise, and more room is not always enough.
        while True:
            high_bytes = math.ceil(high_bytes * _SPARE_RATIO)
            if not isinstance(outcome := self._attempt(field, high_bytes, count, {}), int):
                return high_bytes, outcome

    def _attempt(self, field: str, nbytes: int, count: int, limits: dict[str, str]) -> Trial | int:
        """For a failure, the budget to try next."""
        self.say(f"trying {field}={format_bytes(nbytes)}")
        try:
            trial = self.run(count, **{field: nbytes}, **limits)
        except BudgetError as error:
            if f"but {field}=" not in str(error) and limits:
                raise  # It is the device that is too small.
            assert error.needed_bytes is not None
            return error.needed_bytes
        # Where the allocator has no cap, a step can pass `total` and go on.
        peak_bytes = max(report.peak_total_bytes for _, report in trial.steps)
        return peak_bytes if field == "total" and peak_bytes > nbytes else trial
