"""The host's cost of many kinds of step, as on a GPU that waits for its launches. It runs on one thread.

Each kind runs plain, with torch's checkpoint on every block, and under a scheduler with half of the most that
a plain step saves. The three take turns on the same data. Every figure is a time over the plain step's. The
medians and the sum leave out the first two steps. The sum shows a few slow steps, which a median hides.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import random
import statistics
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from examples.benchmarks import isolation
from examples.benchmarks.cli import make_parser, print_table, progress, sameness
from examples.benchmarks.steps.kinds import KINDS, Kind, Variant
from recomputed import MemoryBudget, RecomputeScheduler

_T = TypeVar("_T")
_UNTIMED_STEPS = 2
_HEADER = ["Kind", "Scheduler", "Checkpoint", "Scheduler, summed", "Its first step", "Gradients"]


class Figures(NamedTuple):
    median: float
    checkpoint_median: float
    summed: float
    first: float
    is_exact: bool


def _seeded(seed: int, work: Callable[[], _T]) -> tuple[_T, float]:
    """The result, and the seconds."""
    torch.manual_seed(seed)
    random.seed(seed)
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _saved_bytes(kind: Kind, steps: int) -> int:
    """The most that any plain step has saved at one time, weights aside, counting each storage once."""
    (model, step), _ = _seeded(0, partial(kind, Variant()))
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    holders: collections.Counter[int] = collections.Counter()
    now = most = 0

    def count(address: int, nbytes: int, change: int) -> None:
        nonlocal now, most
        now += nbytes * (bool(holders[address] + change) - bool(holders[address]))
        holders[address] += change
        most = max(most, now)

    def pack(tensor: Tensor) -> Tensor:
        packed, storage = tensor.detach(), tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            count(storage.data_ptr(), storage.nbytes(), 1)
            weakref.finalize(packed, count, storage.data_ptr(), storage.nbytes(), -1)
        return packed

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed):
        for index in range(steps):
            _seeded(index, step)
    return most


def _have_same_gradients(model: nn.Module, other: nn.Module) -> bool:
    pairs = ((a.grad, b.grad) for a, b in zip(model.parameters(), other.parameters(), strict=True))
    return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)


def measure(kind: Kind, steps: int) -> Figures:
    torch.set_num_threads(1)
    budget = MemoryBudget(activations=_saved_bytes(kind, steps) // 2, disk=0)
    # This one pays for what happens once in a process.
    with contextlib.closing(RecomputeScheduler(budget)) as spare:
        _seeded(steps, kind(Variant(scheduler=spare))[1])
    with contextlib.closing(RecomputeScheduler(budget)) as scheduler:
        variants = Variant(), Variant(is_checkpointed=True), Variant(scheduler=scheduler)
        models, steppers = zip(*(_seeded(0, partial(kind, each))[0] for each in variants), strict=True)
        seconds: list[list[float]] = [[], [], []]
        is_exact = True
        gc.collect()
        for index in range(steps):
            for turn in sorted(range(3), reverse=bool(index % 2)):
                models[turn].zero_grad()
                seconds[turn].append(_seeded(index, steppers[turn])[1])
            is_exact &= _have_same_gradients(models[0], models[2])
    plain, peer, ours = (each[_UNTIMED_STEPS:] for each in seconds)
    medians = (statistics.median(a / b for a, b in zip(each, plain, strict=True)) for each in (ours, peer))
    return Figures(*medians, sum(ours) / sum(plain), seconds[2][0] / seconds[0][0], is_exact)


def _measure_all(names: Sequence[str], steps: int) -> dict[str, Figures]:
    results = {}
    for name in names:
        progress(f"  {name}")
        results[name] = measure(KINDS[name], steps)
    return results


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=38)
    parser.add_argument("--kind", action="append", choices=KINDS, help="can be repeated (default: all)")
    args = parser.parse_args(argv)
    run = partial(_measure_all, args.kind or list(KINDS), _UNTIMED_STEPS + (1 if args.tiny else args.rounds))
    results = isolation.in_fresh_process(run, isolation.MALLOC_FOR_TIME)
    rows = [
        [name, *(f"{ratio:.2f}" for ratio in each[:-1]), sameness(each.is_exact)]
        for name, each in results.items()
    ]
    print_table("Kinds of step: time over the plain step", _HEADER, rows)
    return 0 if all(each.is_exact for each in results.values()) else 1
