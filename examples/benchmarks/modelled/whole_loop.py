"""Whole loops with clipping and AdamW in 24 GiB, against the plain loop on a card with no limit.

The link's bound is the checkpointed loop, if its forward and its backward each took no longer than their
kernels or their transfers. All the state has to come in before the forward can end, and the weights before
backward can. Only the part that fits beside checkpointing's own activations is spared that.
"""

from __future__ import annotations

from collections.abc import Callable

from examples.benchmarks.cli import progress
from examples.benchmarks.measuring import GPU_SETTLING_STEPS
from examples.benchmarks.methods import Checkpointed, Plain
from examples.benchmarks.modelled.workloads import build_llama_8b, build_lora_32b
from examples.benchmarks.workload import Workload
from recomputed import MemoryBudget
from recomputed._modelled.device import LINK_BYTES_PER_SECOND, GiB, ModelledH100
from recomputed._modelled.loop import Outcome, run_loops

WORKLOADS = {"managed": build_llama_8b, "managed-lora": build_lora_32b}
HEADER = [
    *("Method", "Loop ms", "Over plain", "Forward ms", "Backward ms", "Clipping and step ms"),
    *("First loop ms", "Reserved GiB", "Pinned GiB", "State in the tier GiB"),
]
TOTAL_BYTES = 24 * GiB


def _run(device: ModelledH100, workload: Workload, method: str, rounds: int) -> Outcome:
    is_managed = method == "managed"
    count, budget = (
        (GPU_SETTLING_STEPS + rounds, MemoryBudget(total=TOTAL_BYTES)) if is_managed else (2, None)
    )
    with (Checkpointed() if method == "checkpointed" else Plain()).start(workload) as runner:
        outcome = run_loops(
            device, workload.model, runner.step, count, budget, manages=is_managed, clips=True
        )
    first, *rest = outcome.seconds
    return outcome._replace(seconds=[first, min(rest[-rounds:], key=sum)])


def _bound(workload: Workload, checkpointed: Outcome) -> list[float]:
    weights = list(workload.model.parameters())
    weight_bytes = sum(weight.nbytes for weight in weights)
    state_bytes = weight_bytes + 3 * sum(weight.nbytes for weight in weights if weight.requires_grad)
    room_bytes = max(TOTAL_BYTES - (checkpointed.reserved_bytes - state_bytes), 0)
    transfers = ((nbytes - room_bytes) / LINK_BYTES_PER_SECOND for nbytes in (state_bytes, weight_bytes))
    return [*map(max, checkpointed.seconds[-1], transfers), 0.0]


def measure(build: Callable[[bool], Workload], rounds: int, tiny: bool) -> list[list[str]]:
    results = {}
    with ModelledH100(capacity_bytes=1024 * GiB) as device:
        workload = build(tiny)
        for method in ("plain", "checkpointed", "managed"):
            progress(f"  {method}")
            results[method] = _run(device, workload, method, rounds)

    def times(seconds: list[float]) -> list[str]:
        whole, *parts = (f"{each * 1e3:.0f}" for each in (sum(seconds), *seconds))
        return [whole, f"{sum(seconds) / sum(results['plain'].seconds[-1]):.2f}", *parts]

    rows = []
    for method, ((first, seconds), reserved_bytes, _, pinned_bytes, report) in results.items():
        away_bytes = (
            report.offloaded_weight_bytes + report.offloaded_gradient_bytes + report.offloaded_optimizer_bytes
        )
        sizes = (f"{nbytes / GiB:.1f}" for nbytes in (reserved_bytes, pinned_bytes, away_bytes))
        rows.append([method, *times(seconds), f"{sum(first) * 1e3:.0f}", *sizes])
    return [*rows, ["the link's bound", *times(_bound(workload, results["checkpointed"]))]]
