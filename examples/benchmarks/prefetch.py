"""What the queue gains in a loop that waits, against the plain loop and against torch's checkpoint.

labels     forward | await 20 ms | backward, under asyncio, with a disk
in flight  four forwards | wait | backward 0 | wait | backward 1 ..., with room for one and a half graphs

Each of the four waits is as long as a plain forward, and a prefetch that outlasts it is on the clock. The
share that is hidden is that of the replay time which the same budget costs with no prefetch.
"""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from examples.benchmarks import isolation
from examples.benchmarks.cli import make_parser, print_table, sameness
from examples.benchmarks.measuring import CONTROL, PLAIN
from examples.benchmarks.methods import Checkpointed, Scheduled
from examples.benchmarks.models import build_llama
from examples.benchmarks.timing import interleave, paired_ratio
from examples.benchmarks.workload import Workload
from recomputed import MemoryBudget, RecomputeScheduler

CHECKPOINTED, KEPT, ON_DEMAND, PREFETCHED = (
    "checkpoint, every layer",
    "scheduler, with room to spare",
    "scheduler, no prefetch",
    "scheduler, with prefetch()",
)
GRAPHS, ROOM_IN_GRAPHS, LABEL_SECONDS = 4, 1.5, 0.02

Step = Callable[[RecomputeScheduler | None, bool], None]


def labels(tiny: bool, stack: contextlib.ExitStack) -> tuple[Workload, Step, MemoryBudget]:
    layers = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(8)]
    model, batch = nn.Sequential(*layers), torch.randn(512, 256)
    loop = stack.enter_context(asyncio.Runner())

    async def fetch_labels() -> torch.Tensor:
        await asyncio.sleep(LABEL_SECONDS)
        return batch.roll(1, dims=1)

    async def step(scheduler: RecomputeScheduler | None, prefetches: bool) -> None:
        async with scheduler or contextlib.nullcontext():
            output = model(batch)
            wanted, *_ = await asyncio.gather(fetch_labels(), *([scheduler.prefetch()] if prefetches else []))
            loss = nn.functional.mse_loss(output, wanted)
            await scheduler.backward(loss) if scheduler else loss.backward()

    workload = Workload(model, layers, lambda x: model(x).sum(), batch, batch)
    return workload, lambda *how: loop.run(step(*how)), MemoryBudget(activations="5MiB", disk="64MiB")


def in_flight(tiny: bool, stack: contextlib.ExitStack) -> tuple[Workload, Step, MemoryBudget]:
    workload = build_llama(tiny, layers=4)
    workload.warm_up()
    wait_seconds = statistics.median(workload.timed(workload.forward)[1] for _ in range(7))

    def step(scheduler: RecomputeScheduler | None, prefetches: bool) -> None:
        with scheduler or contextlib.nullcontext():
            for loss in [workload.forward() for _ in range(GRAPHS)]:
                arrival = time.perf_counter() + wait_seconds
                if prefetches:
                    scheduler.prefetch().wait()
                time.sleep(max(0, arrival - time.perf_counter()))
                loss.backward()

    return workload, step, MemoryBudget(activations=int(ROOM_IN_GRAPHS * workload.saved_bytes()))


LOOPS = {"labels": labels, "in flight": in_flight}


def measure(name: str, tiny: bool, rounds: int) -> tuple[dict[str, list[float]], dict[str, list[str]]]:
    """Each method's seconds, and its other cells."""
    with contextlib.ExitStack() as stack:
        workload, step, budget = LOOPS[name](tiny, stack)
        budgets = {KEPT: MemoryBudget(activations="16GiB"), ON_DEMAND: budget, PREFETCHED: budget}
        schedulers = {
            m: stack.enter_context(contextlib.closing(RecomputeScheduler(b))) for m, b in budgets.items()
        }
        digests: dict[str, set[str]] = {m: set() for m in (PLAIN, CONTROL, CHECKPOINTED, *budgets)}

        def timed(method: str) -> float:
            workload.reset()
            with Checkpointed().applied(workload) if method == CHECKPOINTED else contextlib.nullcontext():
                start = time.perf_counter()
                step(schedulers.get(method), method == PREFETCHED)
                seconds = time.perf_counter() - start
            digests[method].add(workload.gradient_digest())
            return seconds

        for method in digests:
            for _ in range(Scheduled.settling_steps if method in (ON_DEMAND, PREFETCHED) else 2):
                timed(method)
        seconds = interleave({method: partial(timed, method) for method in digests}, rounds)
        reports = {method: scheduler.report() for method, scheduler in schedulers.items()}
        replays = {method: f"{r.replays_ahead} / {r.replays_on_demand}" for method, r in reports.items()}
        return seconds, {
            m: [replays.get(m, ""), sameness(len(digests[m] | digests[PLAIN]) == 1)] for m in digests
        }


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--loop", action="append", choices=LOOPS, help="can be repeated (default: both)")
    args, are_identical = parser.parse_args(argv), True
    for name in args.loop or LOOPS:
        run = partial(measure, name, args.tiny, args.rounds)
        seconds, cells = isolation.in_fresh_process(run, isolation.MALLOC_FOR_TIME)
        rows = [
            [
                method,
                f"{statistics.median(own) * 1000:.1f}",
                f"{paired_ratio(own, seconds[PLAIN]):.3f}",
                *cells[method],
            ]
            for method, own in seconds.items()
        ]
        header = ["Method", "ms", "Time", "Replays ahead / on demand", "Gradients"]
        print_table(f"{name}, {args.rounds} rounds", header, rows)
        are_identical &= all(row[-1] == sameness(True) for row in rows)
        cost, saving = (
            statistics.median(
                slow - fast for slow, fast in zip(seconds[ON_DEMAND], seconds[other], strict=True)
            )
            for other in (KEPT, PREFETCHED)
        )
        if name == "in flight" and cost > 0:
            print(f"`prefetch()` hides {saving / cost:.0%} of {cost * 1000:.0f} ms of replay.\n")
    return 0 if are_identical else 1


if __name__ == "__main__":
    sys.exit(main())
