"""Runs a whole training loop with fused AdamW on the modelled card."""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed._modelled.device import ModelledH100


class Outcome(NamedTuple):
    #: For each loop: its forward, its backward, and the rest. An update that is put off falls into the next.
    seconds: list[list[float]]
    #: The most at any time.
    reserved_bytes: int
    allocated_bytes: int
    pinned_bytes: int
    report: Report


def run_loops(
    device: ModelledH100,
    model: torch.nn.Module,
    step: Callable[[], object],
    count: int,
    budget: MemoryBudget | None = None,
    *,
    manages: bool = False,
    clips: bool = False,
) -> Outcome:
    """`step` runs a forward and a backward. With no `budget` there is no scheduler."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    device.start_afresh([*model.parameters(), *model.buffers()], by_manage=manages)
    marks: list[float] = []
    loops = []

    def mark(*_: object) -> None:
        marks.append(device.current_stream().record().at)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        scheduler = stack.enter_context(contextlib.closing(RecomputeScheduler(budget)))
        # Otherwise the scheduler would bring all of it back when it closes.
        stack.callback(optimizer.state.clear)
        stack.callback(optimizer.zero_grad)
        stack.enter_context(model.register_forward_hook(mark))
        if manages:
            scheduler.manage(model, optimizer)
            # A real model would have come from the host, and would never have been on the card whole.
            device.empty_cache()
            device.allocator.reset_peaks()
        # What lives for good would slow whichever step a full collection falls in.
        gc.freeze()
        stack.callback(gc.unfreeze)
        for _ in range(count):
            marks[:] = [device.synchronize()]
            with contextlib.nullcontext() if budget is None else scheduler:
                step()
            mark()
            if clips:
                torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            marks.append(device.synchronize())
            loops.append([after - before for before, after in itertools.pairwise(marks)])
        peaks = device.allocator.peak_reserved_bytes, device.allocator.peak_allocated_bytes
        return Outcome(loops, *peaks, device.pinned_bytes, scheduler.report())
