"""Full fine-tuning of an 8B shape in 24 GiB, against the plain loop on a card with no limit."""

from __future__ import annotations

import contextlib
import gc
import itertools

import torch

from examples.benchmarks.cli import progress
from examples.benchmarks.modelled.device import GiB, ModelledH100
from examples.benchmarks.modelled.workloads import build_llama_8b
from recomputed import MemoryBudget, RecomputeScheduler
from recomputed._demo.methods import Scheduled, run_step

HEADER = [
    *("Method", "Loop ms", "Over plain", "Forward and backward ms", "Clipping ms", "AdamW ms"),
    *("First loop ms", "Reserved GiB", "Pinned GiB"),
]
TOTAL_BYTES = 24 * GiB


def _loop(device: ModelledH100, tiny: bool, is_managed: bool, clips: bool, rounds: int) -> list[float]:
    """The seconds of each part of the fastest loop, those of the first, and the bytes reserved and pinned."""
    gc.collect()
    workload = build_llama_8b(tiny)
    parameters = list(workload.model.parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True)
    with contextlib.closing(RecomputeScheduler(MemoryBudget(total=TOTAL_BYTES))) as scheduler:
        if is_managed:
            scheduler.manage(workload.model, optimizer)
        device.empty_cache()
        device.allocator.peak_reserved_bytes = device.allocator.reserved_bytes
        loops = []
        for _ in range((Scheduled.settling_steps if is_managed else 1) + rounds):
            marks = [device.synchronize()]
            with scheduler if is_managed else contextlib.nullcontext():
                run_step(workload.forward)
            marks.append(device.current_stream().record().at)
            if clips:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            marks.append(device.current_stream().record().at)
            optimizer.step()
            optimizer.zero_grad()
            marks.append(device.synchronize())
            loops.append([after - before for before, after in itertools.pairwise(marks)])
        return [
            *min(loops[-rounds:], key=sum),
            sum(loops[0]),
            device.allocator.peak_reserved_bytes,
            device.pinned_bytes,
        ]


def measure(rounds: int, tiny: bool) -> list[list[str]]:
    rows = []
    with ModelledH100(capacity_bytes=1024 * GiB) as device:
        for clips in (False, True):
            plain_seconds = 0.0
            for is_managed in (False, True):
                title = ('managed, total="24GiB"' if is_managed else "plain") + ", with clipping" * clips
                progress(f"  {title}")
                *parts, first, reserved, pinned = _loop(device, tiny, is_managed, clips, rounds)
                plain_seconds = plain_seconds or sum(parts)
                loop, *others = (f"{seconds * 1e3:.0f}" for seconds in (sum(parts), *parts, first))
                sizes = f"{reserved / GiB:.1f}", f"{pinned / GiB:.1f}"
                rows.append([title, loop, f"{sum(parts) / plain_seconds:.2f}", *others, *sizes])
    return rows
