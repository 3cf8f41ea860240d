"""The whole training loop under one budget: forward, backward, clipping and AdamW, with a disk.

Memory is the kernel's peak above the idle model, from the moment that `manage` returns, in a process whose
malloc returns freed memory at once. For time, each method has a process of its own, and they take turns.
A turn is two loops, of which the second is timed: as in training, it follows another at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from examples.benchmarks import isolation
from examples.benchmarks.cli import make_parser, print_table, progress, sameness
from examples.benchmarks.measuring import CONTROL, PLAIN
from examples.benchmarks.methods import Checkpointed, Plain, Scheduled
from examples.benchmarks.models import REFERENCE, build_llama_of
from examples.benchmarks.peak import MiB, resident_bytes, watch_peak
from examples.benchmarks.timing import interleave, paired_ratio
from recomputed import MemoryBudget, RecomputeScheduler
from recomputed._demo.decoder import TINY_DECODER

SIZE = replace(REFERENCE, hidden=768, intermediate=2048, heads=12)
_MEMORY_STEPS = 3


@dataclass(frozen=True)
class Way:
    is_checkpointed: bool = False
    #: With `manage`, `total` is this far above the idle model.
    headroom_mib: int | None = None


class _Loop:
    def __init__(self, way: Way, tiny: bool) -> None:
        self.workload = workload = build_llama_of(TINY_DECODER if tiny else SIZE)
        workload.warm_up()
        workload.model.zero_grad()
        self.optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-4)
        self.stack, self.idle_bytes = contextlib.ExitStack(), resident_bytes()
        self.scheduler: RecomputeScheduler | None = None
        if way.headroom_mib is not None:
            headroom_mib = 256 if tiny else way.headroom_mib
            budget = MemoryBudget(total=self.idle_bytes + headroom_mib * MiB, disk="4GiB")
            self.scheduler = self.stack.enter_context(contextlib.closing(RecomputeScheduler(budget)))
            self.scheduler.manage(workload.model, self.optimizer)
        self.runner = self.stack.enter_context(
            (Checkpointed() if way.is_checkpointed else Plain()).start(workload)
        )

    def step(self) -> float:
        start = time.perf_counter()
        with self.scheduler or contextlib.nullcontext():
            self.runner.step()
        torch.nn.utils.clip_grad_norm_(self.workload.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - start

    def weight_digest(self) -> str:
        digest = hashlib.sha256()
        for weight in self.workload.model.parameters():
            digest.update((ctypes.c_char * weight.nbytes).from_address(weight.data_ptr()))
        return digest.hexdigest()


#: What each process keeps between calls.
_loops: dict[str, _Loop] = {}


def _peak_bytes(way: Way, tiny: bool) -> int:
    loop = _Loop(way, tiny)
    with loop.stack, watch_peak(loop.workload.device) as peak:
        for _ in range(_MEMORY_STEPS if way.headroom_mib is None else Scheduled.settling_steps + 1):
            loop.step()
    return peak.highest_bytes - loop.idle_bytes


def _start(name: str, way: Way, tiny: bool) -> None:
    _loops[name] = _Loop(way, tiny)
    for _ in range(Scheduled.settling_steps - 1):
        _loops[name].step()


def _turn(name: str) -> float:
    _loops[name].step()
    return _loops[name].step()


def _finish(name: str) -> tuple[str, list[str]]:
    """The weights' digest, and the cells that come from the report."""
    loop = _loops.pop(name)
    with loop.stack:
        if loop.scheduler is None:
            return loop.weight_digest(), ["", ""]
        report = loop.scheduler.report()
        away = (
            report.offloaded_optimizer_bytes,
            report.offloaded_gradient_bytes,
            report.offloaded_weight_bytes,
        )
        cells = [
            " / ".join(f"{nbytes / MiB:.0f}" for nbytes in away),
            f"{report.disk_written_bytes / MiB:.0f}",
        ]
    return loop.weight_digest(), cells


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__, rounds=7).parse_args(argv)
    ways = {
        PLAIN: Way(),
        CONTROL: Way(),
        "checkpoint, every layer": Way(is_checkpointed=True),
        "managed, total=idle+500MiB": Way(headroom_mib=500),
        "managed, total=idle-36MiB": Way(headroom_mib=-36),
    }
    peaks = {}
    for name, way in ways.items():
        if way not in peaks:
            progress(f"measuring {name}")
            peaks[way] = isolation.in_fresh_process(
                partial(_peak_bytes, way, args.tiny), isolation.MALLOC_FOR_MEMORY
            )
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, way in ways.items():
            progress(f"starting {name}")
            # Under `total` the resident set is the budget, so malloc cannot be left to keep everything.
            malloc = isolation.MALLOC_FOR_TIME if way.headroom_mib is None else isolation.MALLOC_DEFAULT
            processes[name] = stack.enter_context(isolation.fresh_process(malloc))
            processes[name].submit(_start, name, way, args.tiny).result()
        turns = {name: lambda name=name: processes[name].submit(_turn, name).result() for name in ways}
        seconds = interleave(turns, args.rounds)
        outcomes = {name: processes[name].submit(_finish, name).result() for name in ways}
    rows = [
        [
            *(name, f"{peaks[ways[name]] / MiB:+.0f}", f"{paired_ratio(seconds[name], seconds[PLAIN]):.2f}"),
            *(*cells, sameness(digest == outcomes[PLAIN][0])),
        ]
        for name, (digest, cells) in outcomes.items()
    ]
    header = [
        "Method",
        "Peak MiB",
        "Time",
        "On disk: state / gradients / weights",
        "MiB written a step",
        "Weights",
    ]
    print_table(f"The whole loop, {args.rounds} rounds", header, rows)
    return 0 if len({digest for digest, _ in outcomes.values()}) == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
