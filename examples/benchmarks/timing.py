"""Step times from interleaved rounds in one process.

A machine's speed drifts by more than the methods differ. So each round runs every method once, in a new
order, and a method is only ever compared with the baseline of the same round.
"""

from __future__ import annotations

import contextlib
import functools
import random
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from examples.benchmarks.methods import Method
from examples.benchmarks.workload import Build, Workload


def interleave(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Call each timer once a round, and collect the seconds that it returns."""
    seconds: dict[str, list[float]] = {name: [] for name in timers}
    shuffler = random.Random(0)
    print(f"timing {rounds} rounds ", end="", file=sys.stderr, flush=True)
    for _ in range(rounds):
        for name in shuffler.sample(list(timers), len(timers)):
            seconds[name].append(timers[name]())
        print(".", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return seconds


def time_methods(entries: Mapping[str, tuple[Build, Method]], rounds: int) -> dict[str, list[float]]:
    """The steady step times of each method. Entries with the same `Build` object share one model."""
    workloads: dict[Build, Workload] = {}
    timers = {}
    with contextlib.ExitStack() as stack:
        for name, (build, method) in entries.items():
            if build not in workloads:
                workloads[build] = build()
                workloads[build].warm_up()
            runner = stack.enter_context(method.start(workloads[build]))
            timers[name] = functools.partial(_step_seconds, workloads[build], runner.step)
            for _ in range(method.settling_steps):
                timers[name]()
        return interleave(timers, rounds)


def paired_ratio(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(seconds, baseline_seconds, strict=True))


def _step_seconds(workload: Workload, step: Callable[[], Tensor]) -> float:
    _, seconds = workload.timed(step)
    return seconds
