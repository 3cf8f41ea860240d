"""The tiny workload: a Llama whose arithmetic is next to free, so that the host's time for each op shows.

It stands for a GPU whose kernels are shorter than their launches. It runs on one thread. Time is the median
ratio to the plain step of the same round, which has the same number of tokens.
"""

from __future__ import annotations

import contextlib
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch

from examples.benchmarks import isolation
from examples.benchmarks.cli import make_parser, print_table, sameness
from examples.benchmarks.hardware import describe_hardware
from examples.benchmarks.measuring import CONTROL, PLAIN
from examples.benchmarks.methods import Method, Plain, Runner, Scheduled
from examples.benchmarks.models import build_llama_of
from examples.benchmarks.peers import PartlyCheckpointed
from examples.benchmarks.timing import paired_ratio, time_methods
from examples.benchmarks.trial import run_trial
from examples.benchmarks.workload import Workload
from recomputed._demo.decoder import DecoderSize

SIZE = DecoderSize(24, hidden=32, intermediate=64, heads=2, vocabulary=64, sequences=1, length=16)
FEWEST_TOKENS = 9
VARYING = f"{FEWEST_TOKENS} to {SIZE.length} tokens"
#: The steps whose gradients are compared: those that settle, and as many steady ones.
CHECKED_STEPS = 2 * Scheduled.settling_steps


@dataclass(frozen=True)
class VaryingLength(Method):
    """Cuts each step's batch to a random length. All settle alike, so a round has one length for all."""

    method: Method
    settling_steps: ClassVar[int] = Scheduled.settling_steps

    def start(self, workload: Workload) -> contextlib.AbstractContextManager[Runner]:
        lengths = random.Random(0)

        def loss_of(batch: torch.Tensor) -> torch.Tensor:
            return workload.loss_of(batch[:, : lengths.randint(FEWEST_TOKENS, batch.shape[1])])

        return self.method.start(replace(workload, loss_of=loss_of))


@dataclass(frozen=True)
class Outcome:
    time: float
    step_seconds: float
    identical: bool


def measure(size: DecoderSize, rounds: int) -> dict[str, Outcome]:
    build = partial(build_llama_of, size)
    at_half = Scheduled({"activations": build().saved_bytes() // 2})
    methods: dict[str, Method] = {
        PLAIN: Plain(),
        CONTROL: Plain(),
        "torch checkpoint": PartlyCheckpointed(full=size.layers),
        "torch selective checkpoint": PartlyCheckpointed(selective=size.layers),
        "scheduler, with room to spare": Scheduled({"activations": "1GiB"}),
        "scheduler, at half of the saved bytes": at_half,
        f"{PLAIN}, {VARYING}": VaryingLength(Plain()),
        f"scheduler, the same budget, {VARYING}": VaryingLength(at_half),
    }
    trials = {name: run_trial(build, method, CHECKED_STEPS) for name, method in methods.items()}
    seconds = time_methods({name: (build, method) for name, method in methods.items()}, rounds)
    outcomes = {}
    for name, trial in trials.items():
        baseline = f"{PLAIN}, {VARYING}" if isinstance(methods[name], VaryingLength) else PLAIN
        outcomes[name] = Outcome(
            time=paired_ratio(seconds[name], seconds[baseline]),
            step_seconds=statistics.median(seconds[name]),
            identical=trial.gradient_digests == trials[baseline].gradient_digests,
        )
    return outcomes


def measure_on_one_thread(size: DecoderSize, rounds: int) -> tuple[str, dict[str, Outcome]]:
    """The hardware, and each method's outcome."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return describe_hardware(torch.device("cpu")), measure(size, rounds)
    finally:
        torch.set_num_threads(threads)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__, rounds=101).parse_args(argv)
    size = replace(SIZE, layers=4) if args.tiny else SIZE
    run = partial(measure_on_one_thread, size, args.rounds)
    hardware, outcomes = isolation.in_fresh_process(run, isolation.MALLOC_FOR_TIME)
    rows = [
        [name, f"{each.time:.3f}", f"{each.step_seconds * 1000:.1f}", sameness(each.identical)]
        for name, each in outcomes.items()
    ]
    title = f"Llama, {size}: time over the plain step, {args.rounds} rounds"
    print_table(title, ["Method", "Time", "Step ms", "Gradients"], rows, hardware)
    return 0 if all(outcome.identical for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
