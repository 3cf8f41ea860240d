"""Sets the scheduler against torch's checkpoint on two gloo ranks of one thread.

A peak is the resident set above the idle rank, from the first step on. Each rank gets the largest
`activations` whose peak is within a given ratio of the checkpoint's, and in another row half of the plain
step's peak. A step's time runs from one barrier to the next.
"""

from __future__ import annotations

import contextlib
import io
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from examples.benchmarks import isolation
from examples.benchmarks.cli import print_table, progress, sameness
from examples.benchmarks.hardware import describe_hardware
from examples.benchmarks.measuring import CONTROL, PLAIN, same_gradients
from examples.benchmarks.methods import Method
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio, time_methods
from examples.benchmarks.trial import Trial, run_trial
from examples.benchmarks.workload import Build
from examples.integrations import ranks

T = TypeVar("T")

_HEADER = ["Method", "ms", "Time", "Peak MiB by rank", "Replays ahead / on demand", "Gradients"]
_TRIES, _STEPS = 5, 4


def _on_fresh_ranks(function: Callable[[], T], malloc: Mapping[str, str]) -> list[T]:
    with isolation._environment(malloc):
        return ranks.run_on_ranks(function)


def _measure(name: str, build: Build, method: Method) -> list[Trial]:
    progress(f"running {name}")
    trial = partial(run_trial, build, method, min(method.settling_steps + 1, _STEPS))
    return _on_fresh_ranks(trial, isolation.MALLOC_FOR_MEMORY)


def _time(build: Build, methods: Mapping[str, Method], rounds: int) -> dict[str, list[float]]:
    with contextlib.redirect_stderr(io.StringIO()) if dist.get_rank() else contextlib.nullcontext():
        return time_methods({name: (build, method) for name, method in methods.items()}, rounds)


def _fit(
    build: Build, under: Callable[[tuple[int, ...]], Method], most: Sequence[int], given: Sequence[int] | None
) -> tuple[str, Method, list[Trial]]:
    """Bisect for each rank's largest budget with a peak within `most`, or else the least that runs."""
    low, high, tried = [0] * len(most), list(most), []
    for _ in range(1 if given else _TRIES):
        budgets = tuple(given or ((a + b) // 2 for a, b in zip(low, high, strict=True)))
        name = "activations=" + " and ".join(f"{nbytes / MiB:.1f}MiB" for nbytes in budgets)
        try:
            trials = _measure(name, build, under(budgets))
        except RuntimeError as error:
            if "BudgetError" not in str(error) or given:
                raise
            low = list(budgets)
            continue
        excess = [trial.peak.above_idle_bytes - nbytes for trial, nbytes in zip(trials, most, strict=True)]
        for rank, nbytes in enumerate(budgets):
            (high if excess[rank] > 0 else low)[rank] = nbytes
        tried.append(((max(0, *excess), -sum(budgets)), (name, under(budgets), trials)))
    if not tried:
        raise SystemExit("No budget near the checkpoint's memory fits.")
    return min(tried, key=lambda each: each[0])[1]


def compare(
    title: str,
    build: Build,
    plain: Method,
    peer: tuple[str, Method],
    under: Callable[[tuple[int, ...]], Method],
    rounds: int,
    budgets: Sequence[int] | None = None,
    memory_ratio: float = 1.0,
) -> bool:
    """`under` makes the scheduled method from each rank's budget. Returns whether all gradients agree."""
    methods = {PLAIN: plain, peer[0]: peer[1]}
    trials = {name: _measure(name, build, method) for name, method in methods.items()}
    most = [int(memory_ratio * trial.peak.above_idle_bytes) for trial in trials[peer[0]]]
    halves = [trial.peak.above_idle_bytes // 2 for trial in trials[PLAIN]]
    for given in [budgets] if budgets else [None, halves]:
        name, methods[name], trials[name] = _fit(build, under, most, given)
    seconds = _on_fresh_ranks(
        partial(_time, build, {**methods, CONTROL: plain}, rounds), isolation.MALLOC_FOR_TIME
    )[0]
    rows = []
    for name, own in seconds.items():
        rows.append(
            [name, f"{statistics.median(own) * 1000:.0f}", f"{paired_ratio(own, seconds[PLAIN]):.3f}"]
        )
        if name in trials:
            reports = [trial.report for trial in trials[name] if trial.report]
            rows[-1] += [
                " and ".join(f"{trial.peak.above_idle_bytes / MiB:.1f}" for trial in trials[name]),
                " and ".join(f"{report.replays_ahead} / {report.replays_on_demand}" for report in reports),
                sameness(all(map(same_gradients, trials[name], trials[PLAIN]))),
            ]
    hardware = describe_hardware(torch.device("cpu"))
    hardware = hardware.replace(f"{torch.get_num_threads()} threads", "2 ranks of 1 thread")
    print_table(f"{title}, {rounds} rounds", _HEADER, rows, hardware)
    return all(row[-1] != sameness(False) for row in rows)
