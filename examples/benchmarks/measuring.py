"""Takes each measurement in a fresh process, under the malloc settings that it needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import TypeVar

import recomputed
from examples.benchmarks import isolation
from examples.benchmarks.cli import progress
from examples.benchmarks.methods import Method
from examples.benchmarks.timing import time_methods
from examples.benchmarks.trial import Trial, run_trial
from examples.benchmarks.workload import Build
from offload.errors import is_out_of_memory

T = TypeVar("T")

PLAIN = "plain"
#: A second plain step in each round. How far its ratio is from 1 shows the noise.
CONTROL = "plain again (control)"
#: On a GPU a scheduler plans, and then tries its side stream.
GPU_SETTLING_STEPS = 12


def attempt(name: str, function: Callable[[], T], malloc: Mapping[str, str]) -> T | str:
    """The function's result, or why it has none: one method that does not fit must not end the run."""
    progress(f"running {name}")
    try:
        return isolation.in_fresh_process(function, malloc)
    except BrokenProcessPool:
        return "process killed"
    except recomputed.BudgetError as error:
        progress(f"BudgetError: {error}")
        return "BudgetError"
    except RuntimeError as error:
        if is_out_of_memory(error):
            return "out of memory"
        raise


def measure_memory(name: str, build: Build, method: Method) -> Trial | str:
    """The peak over the first step, the rest of the settling ones, and a steady one."""
    trial = partial(run_trial, build, method, method.settling_steps + 1)
    return attempt(name, trial, isolation.MALLOC_FOR_MEMORY)


def measure_time(entries: Mapping[str, tuple[Build, Method]], rounds: int) -> dict[str, list[float]]:
    """Step times by round, for the entries and for a control that repeats their `PLAIN`."""
    rounds_of_all = partial(time_methods, {**entries, CONTROL: entries[PLAIN]}, rounds)
    return isolation.in_fresh_process(rounds_of_all, isolation.MALLOC_FOR_TIME)


def same_gradients(trial: Trial, baseline: Trial) -> bool:
    """Whether every step of both gave the same bits. The weights and the batch never change here."""
    return len({*trial.gradient_digests, *baseline.gradient_digests}) == 1


def required(outcome: T | str, name: str) -> T:
    """The result of a run that the others cannot be judged without."""
    if isinstance(outcome, str):
        raise SystemExit(f"{name} did not finish: {outcome}")
    return outcome
