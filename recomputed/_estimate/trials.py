"""Runs a step under one budget after another, to find the least that fits."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from offload import Device
from recomputed._budget.budget import MemoryBudget
from recomputed._errors import BudgetError
from recomputed._estimate.preserve import Preserved
from recomputed._plan.pattern import Pattern
from recomputed._report.report import Report
from recomputed._scheduler import RecomputeScheduler

# The search ends when the gap is this narrow, and its result is then given this much to spare.
_CLOSE_RATIO, _SPARE_RATIO = 1.07, 1.02


class Trial(NamedTuple):
    device: Device
    #: The time and the report of each step.
    steps: list[tuple[float, Report]]
    pattern: Pattern | None
    models: list[torch.nn.Module]


class Trials:
    def __init__(self, step: Callable[[], object], state: Preserved) -> None:
        self._step, self._state = step, state
        self._has_finished_once = False

    def run(self, count: int = 1, **limits: int | str) -> Trial:
        """`count` steps under a new scheduler with no tier."""
        sizes = {name: f"{size} bytes" if isinstance(size, int) else size for name, size in limits.items()}
        steps = []
        with contextlib.closing(RecomputeScheduler(MemoryBudget(host=0, **sizes))) as scheduler:  # type: ignore[arg-type]
            for _ in range(count):
                self._state.reseed()
                watching = contextlib.nullcontext() if self._has_finished_once else self._state.watching()
                start = time.perf_counter()
                with watching, scheduler:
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
            models = list(last.runtime.limit.census.models.values())
            return Trial(last.runtime.device, steps, last.runtime.learner.last, models)

    def first_fit(self, field: str, nbytes: int, count: int = 1, **limits: str) -> tuple[int, int, Trial]:
        """Follow the errors' advice. Return the last budget that failed or 0, and the one that fits."""
        failed_bytes = 0
        while isinstance(outcome := self._attempt(field, nbytes, count, limits), int):
            failed_bytes, nbytes = nbytes, outcome
        return failed_bytes, nbytes, outcome

    def first_total(self, idle_bytes: int, room_bytes: int) -> tuple[int, int]:
        """The same for `total`. Advice grows with the whole process, so the room is at most doubled."""
        failed_bytes = idle_bytes
        while isinstance(advised := self._attempt("total", idle_bytes + room_bytes, 1, {}), int):
            failed_bytes, room_bytes = idle_bytes + room_bytes, min(advised - idle_bytes, 2 * room_bytes)
        return failed_bytes, idle_bytes + room_bytes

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
