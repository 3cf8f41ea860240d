"""Full-size training steps on a model of an H100. All is modelled except the host's time for each op.

Real model code and the real scheduler run on tensors with no data. Kernels take their time from FLOPs and
bytes. "The same memory" is a `total` of what checkpointing every block reserves.
"""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from unittest import mock

from examples.benchmarks.cli import make_parser, print_table, progress
from examples.benchmarks.isolation import MALLOC_FOR_TIME
from examples.benchmarks.measuring import GPU_SETTLING_STEPS, PLAIN, attempt, required
from examples.benchmarks.methods import Checkpointed, Method, Plain, Runner, Scheduled
from examples.benchmarks.modelled import whole_loop
from examples.benchmarks.modelled.workloads import WORKLOADS
from examples.benchmarks.workload import Workload
from recomputed import BudgetError
from recomputed._modelled.device import GiB, ModelledH100
from recomputed._plan.tracing import make_trace

_HEADER = [
    *("Method", "Step ms", "Over plain", "First step ms", "Reserved GiB", "Pinned GiB", "Host ms"),
    *("Host µs a kernel", "Predicted ms", "Steps run again"),
]
_HARDWARE = "A model of an H100. Nothing here has run on a GPU."
_MOST_RETRIES = 8


@dataclass(frozen=True)
class Result:
    seconds: float
    first_seconds: float
    host_seconds: float
    launches: int
    reserved_bytes: int
    pinned_bytes: int
    predicted_seconds: float | None
    retries: int


def _run(device: ModelledH100, workload: Workload, method: Method, rounds: int) -> Result:
    gc.collect()
    device.empty_cache()
    device.allocator.reset_peaks()
    seconds, host_seconds, retries = [], [], 0
    with method.start(workload) as runner:
        while len(seconds) < (GPU_SETTLING_STEPS if isinstance(method, Scheduled) else 1) + rounds:
            start, busy, launches = device.synchronize(), device.host.busy_seconds, device.launches
            try:
                runner.step()
            except BudgetError as error:
                retries += 1
                if "run the step again" not in str(error) or retries > _MOST_RETRIES:
                    raise
                continue
            seconds.append(device.synchronize() - start)
            host_seconds.append(device.host.busy_seconds - busy)
        return Result(
            seconds=min(seconds[-rounds:]),
            first_seconds=seconds[0],
            host_seconds=min(host_seconds[-rounds:]),
            launches=device.launches - launches,
            reserved_bytes=device.allocator.peak_reserved_bytes,
            pinned_bytes=device.pinned_bytes,
            predicted_seconds=_predicted_seconds(runner) if isinstance(method, Scheduled) else None,
            retries=retries,
        )


def _predicted_seconds(runner: Runner) -> float | None:
    """The planner's own figure, which no report shows."""
    step = runner.report.__self__._steps.last
    planned_bytes = step.advice.planned_bytes
    pattern = step.advice.pattern
    if pattern is None:
        return None
    plan = pattern.plan(planned_bytes, step.advice.link)
    return make_trace(pattern.infos, pattern.ticks).seconds_at[-1] + plan.extra_seconds


def _measure(name: str, rounds: int, tiny: bool) -> dict[str, Result | None]:
    with ModelledH100() as device, mock.patch("examples.benchmarks.fused.launch", device.fused):
        workload = WORKLOADS[name](tiny)
        workload.warm_up()
        # What lives for good would otherwise slow whichever step a full collection falls in.
        gc.freeze()
        results: dict[str, Result | None] = {}

        def run(title: str, method: Method) -> Result | None:
            progress(f"  {title}")
            results[title] = None
            with contextlib.suppress(BudgetError), warnings.catch_warnings(action="ignore"):
                results[title] = _run(device, workload, method, rounds)
            return results[title]

        run(PLAIN, Plain())
        checkpointed = run("checkpoint, every block", Checkpointed())
        assert checkpointed is not None
        run("the same memory", Scheduled({"total": checkpointed.reserved_bytes}))
        if name == "llama":
            run('total="90%"', Scheduled({"total": "90%"}))
            run(
                "activations, a third of the saved bytes",
                Scheduled({"activations": workload.saved_bytes() // 3}),
            )
        return results


def _row(title: str, result: Result | None, plain: Result) -> list[str]:
    if result is None:
        return [title, "BudgetError"]
    return [
        *(title, f"{result.seconds * 1e3:.0f}", f"{result.seconds / plain.seconds:.3f}"),
        f"{result.first_seconds * 1e3:.0f}",
        *(f"{nbytes / GiB:.1f}" for nbytes in (result.reserved_bytes, result.pinned_bytes)),
        *(f"{result.host_seconds * 1e3:.0f}", f"{result.host_seconds * 1e6 / result.launches:.0f}"),
        f"{result.predicted_seconds * 1e3:.0f}" if result.predicted_seconds else "",
        str(result.retries),
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=5)
    parser.add_argument(
        "--workload",
        action="append",
        choices=[*WORKLOADS, *whole_loop.WORKLOADS],
        help="can be repeated (default: all)",
    )
    args = parser.parse_args(argv)
    has_fitted = True
    for name in args.workload or [*WORKLOADS, *whole_loop.WORKLOADS]:
        if name in whole_loop.WORKLOADS:
            measure = partial(whole_loop.measure, whole_loop.WORKLOADS[name], args.rounds, args.tiny)
            rows = required(attempt(name, measure, MALLOC_FOR_TIME), name)
            print_table(f"Modelled: {name}, in 24 GiB", whole_loop.HEADER, rows, _HARDWARE)
            continue
        results = required(
            attempt(name, partial(_measure, name, args.rounds, args.tiny), MALLOC_FOR_TIME), name
        )
        plain = results[PLAIN]
        assert plain is not None
        rows = [_row(title, result, plain) for title, result in results.items()]
        print_table(f"Modelled: {name}", _HEADER, rows, _HARDWARE)
        has_fitted &= all(results.values())
    return 0 if has_fitted else 1
