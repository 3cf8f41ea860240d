"""Whole loops with clipping and AdamW in 24 GiB, against the plain loop on a card with no limit.

The link's bound is the checkpointed loop, if its forward and its backward each took no longer than their
kernels or their transfers. All the state has to come in before the forward can end, and the weights before
backward can. Only the part that fits beside checkpointing's own activations is spared that.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from examples.benchmarks.cli import progress
from examples.benchmarks.measuring import GPU_SETTLING_STEPS
from examples.benchmarks.modelled.device import LINK_BYTES_PER_SECOND, GiB, ModelledH100
from examples.benchmarks.modelled.workloads import build_llama_8b, build_lora_32b
from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed._demo.methods import Checkpointed, Plain
from recomputed._demo.workload import Workload

WORKLOADS = {"managed": build_llama_8b, "managed-lora": build_lora_32b}
HEADER = [
    *("Method", "Loop ms", "Over plain", "Forward ms", "Backward ms", "Clipping and step ms"),
    *("First loop ms", "Reserved GiB", "Pinned GiB", "State in the tier GiB"),
]
TOTAL_BYTES = 24 * GiB


class Result(NamedTuple):
    #: Of the fastest loop: forward, backward, and the rest.
    seconds: list[float]
    first_seconds: float
    reserved_bytes: int
    pinned_bytes: int
    report: Report


def _run(device: ModelledH100, workload: Workload, method: str, rounds: int) -> Result:
    parameters = [weight for weight in workload.model.parameters() if weight.requires_grad]
    optimizer, is_managed = torch.optim.AdamW(parameters, fused=True), method == "managed"
    marks: list[float] = []

    def mark(*_: object) -> None:
        marks.append(device.current_stream().record().at)

    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(contextlib.closing(RecomputeScheduler(_budget())))
        runner = stack.enter_context(
            (Checkpointed() if method == "checkpointed" else Plain()).start(workload)
        )
        stack.enter_context(workload.model.register_forward_hook(mark))
        if is_managed:
            scheduler.manage(workload.model, optimizer)
        gc.collect()
        gc.freeze()
        device.empty_cache()
        device.allocator.peak_reserved_bytes = device.allocator.reserved_bytes
        loops = []
        # An update that is put off falls into the next loop, so each loop but the first has one whole update.
        for _ in range((GPU_SETTLING_STEPS if is_managed else 1) + rounds):
            marks[:] = [device.synchronize()]
            with scheduler if is_managed else contextlib.nullcontext():
                runner.step()
            mark()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            marks.append(device.synchronize())
            loops.append([after - before for before, after in itertools.pairwise(marks)])
        sizes = device.allocator.peak_reserved_bytes, device.pinned_bytes
        return Result(min(loops[-rounds:], key=sum), sum(loops[0]), *sizes, scheduler.report())


def _budget() -> MemoryBudget:
    with warnings.catch_warnings(action="ignore"):  # It compares `total` with this machine's own memory.
        return MemoryBudget(total=TOTAL_BYTES)


def _bound(workload: Workload, checkpointed: Result) -> list[float]:
    weights = list(workload.model.parameters())
    weight_bytes = sum(weight.nbytes for weight in weights)
    state_bytes = weight_bytes + 3 * sum(weight.nbytes for weight in weights if weight.requires_grad)
    room_bytes = max(TOTAL_BYTES - (checkpointed.reserved_bytes - state_bytes), 0)
    transfers = ((nbytes - room_bytes) / LINK_BYTES_PER_SECOND for nbytes in (state_bytes, weight_bytes))
    return [*map(max, checkpointed.seconds, transfers), 0.0]


def measure(build: Callable[[bool], Workload], rounds: int, tiny: bool) -> list[list[str]]:
    results = {}
    with ModelledH100(capacity_bytes=1024 * GiB) as device:
        workload = build(tiny)
        for method in ("plain", "checkpointed", "managed"):
            progress(f"  {method}")
            results[method] = _run(device, workload, method, rounds if method == "managed" else 1)

    def times(seconds: list[float]) -> list[str]:
        whole, *parts = (f"{each * 1e3:.0f}" for each in (sum(seconds), *seconds))
        return [whole, f"{sum(seconds) / sum(results['plain'].seconds):.2f}", *parts]

    rows = []
    for method, (seconds, first_seconds, reserved_bytes, pinned_bytes, report) in results.items():
        away_bytes = (
            report.offloaded_weight_bytes + report.offloaded_gradient_bytes + report.offloaded_optimizer_bytes
        )
        sizes = (f"{nbytes / GiB:.1f}" for nbytes in (reserved_bytes, pinned_bytes, away_bytes))
        rows.append([method, *times(seconds), f"{first_seconds * 1e3:.0f}", *sizes])
    return [*rows, ["the link's bound", *times(_bound(workload, results["checkpointed"]))]]
