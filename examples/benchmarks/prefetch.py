"""How much replay time does `prefetch()` hide while a pipeline stage waits for its gradient?

    forward | wait, as long as a plain forward | backward
                                               ^ the gradient arrives, and the clock starts

A policy drops every activation, under a budget with room to rebuild them all. The replay time is what that
adds to the backward of a scheduler that keeps everything. A prefetch that outlasts the wait is on the clock.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from examples.benchmarks.cli import make_parser, print_table, sameness
from examples.benchmarks.measuring import CONTROL, PLAIN
from examples.benchmarks.models import build_llama
from recomputed import CheckpointPolicy, MemoryBudget, RecomputeScheduler
from recomputed._demo import isolation
from recomputed._demo.methods import Scheduled
from recomputed._demo.timing import interleave, paired_ratio
from recomputed._demo.workload import Workload

KEPT = "scheduler, all kept"
ON_DEMAND = "all dropped"
PREFETCHED = "all dropped, prefetch()"


@dataclass
class Stage:
    workload: Workload
    wait_seconds: float
    scheduler: RecomputeScheduler | None = None
    prefetch: bool = False
    gradient_digests: set[str] = field(default_factory=set)

    def step(self) -> float:
        """The seconds from the gradient's arrival to the end of backward."""
        self.workload.reset()
        with self.scheduler or contextlib.nullcontext():
            loss = self.workload.forward()
            arrival = time.perf_counter() + self.wait_seconds
            if self.scheduler and self.prefetch:
                self.scheduler.prefetch().wait()
            time.sleep(max(0, arrival - time.perf_counter()))
            loss.backward()
            seconds = time.perf_counter() - arrival
        self.gradient_digests.add(self.workload.gradient_digest())
        return seconds


@dataclass(frozen=True)
class Outcome:
    seconds: list[float]
    identical: bool
    replays: str


def measure(tiny: bool, rounds: int) -> tuple[float, dict[str, Outcome]]:
    """The length of the wait, and each kind of stage's outcome."""
    workload = build_llama(tiny)
    workload.warm_up()
    wait_seconds = statistics.median(workload.timed(workload.forward)[1] for _ in range(7))
    with contextlib.ExitStack() as stack:

        def scheduler(choice: CheckpointPolicy) -> RecomputeScheduler:
            made = RecomputeScheduler(MemoryBudget(activations="1GiB"), policy=lambda saved: choice)
            return stack.enter_context(contextlib.closing(made))

        stage = partial(Stage, workload, wait_seconds)
        stages = {
            PLAIN: stage(),
            CONTROL: stage(),
            KEPT: stage(scheduler(CheckpointPolicy.PREFER_SAVE)),
            ON_DEMAND: stage(scheduler(CheckpointPolicy.PREFER_RECOMPUTE)),
            PREFETCHED: stage(scheduler(CheckpointPolicy.PREFER_RECOMPUTE), prefetch=True),
        }
        for settling in stages.values():
            for _ in range(Scheduled.settling_steps if settling.scheduler else 1):
                settling.step()
        seconds = interleave({name: stage.step for name, stage in stages.items()}, rounds)
        return wait_seconds, {name: _outcome(stages[name], stages[PLAIN], seconds[name]) for name in stages}


def _outcome(stage: Stage, plain: Stage, seconds: list[float]) -> Outcome:
    report = stage.scheduler.report() if stage.scheduler else None
    replays = f"{report.replays_ahead} / {report.replays_on_demand}" if report else ""
    return Outcome(seconds, len(stage.gradient_digests | plain.gradient_digests) == 1, replays)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__).parse_args(argv)
    run = partial(measure, args.tiny, args.rounds)
    wait_seconds, outcomes = isolation.in_fresh_process(run, isolation.MALLOC_FOR_TIME)
    rows = [
        [
            name,
            f"{statistics.median(outcome.seconds) * 1000:.1f}",
            f"{paired_ratio(outcome.seconds, outcomes[PLAIN].seconds):.3f}",
            outcome.replays,
            sameness(outcome.identical),
        ]
        for name, outcome in outcomes.items()
    ]
    header = [
        "Method",
        "ms after the gradient arrives",
        "Over plain",
        "Replays ahead / on demand",
        "Gradients",
    ]
    print_table(
        f"A gradient that arrives {wait_seconds * 1000:.0f} ms late, {args.rounds} rounds", header, rows
    )

    def saving(name: str) -> float:
        pairs = zip(outcomes[ON_DEMAND].seconds, outcomes[name].seconds, strict=True)
        return statistics.median(slow - fast for slow, fast in pairs)

    replay_seconds = saving(KEPT)
    if replay_seconds > 0:
        hidden = saving(PREFETCHED) / replay_seconds
        print(f"`prefetch()` hides {hidden:.0%} of {replay_seconds * 1000:.0f} ms of replay.")
    else:
        print("The replay time is lost in the noise, so `prefetch()` cannot be measured.")
    return 0 if all(outcome.identical for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
