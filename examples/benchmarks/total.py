"""Does `total` hold as a user would meet it: with the default malloc, which keeps freed tensors resident?

The budget is the idle process plus 200 MiB, and the peak is the kernel's own high-water mark. `total` covers
a whole process, so each method has its own, and they take turns. A turn is two steps, of which the second is
timed: like a step in a training loop, it follows another at once. `--pause` times the first.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

from examples.benchmarks import isolation
from examples.benchmarks.cli import make_parser, print_table, progress, sameness
from examples.benchmarks.isolation import MALLOC_DEFAULT
from examples.benchmarks.measuring import CONTROL, PLAIN
from examples.benchmarks.methods import Checkpointed, Method, Plain, Runner, Scheduled
from examples.benchmarks.models import build_llama
from examples.benchmarks.peak import MiB, Peak, resident_bytes, watch_peak
from examples.benchmarks.timing import interleave, paired_ratio
from examples.benchmarks.workload import Build, Workload

T = TypeVar("T")

HEADROOM_MIB = 200


@dataclass(frozen=True)
class AboveIdle(Method):
    """A scheduler whose `total` is the resident set at its start, plus the headroom."""

    disk: str | int = 0
    settling_steps: ClassVar[int] = Scheduled.settling_steps

    def start(self, workload: Workload) -> contextlib.AbstractContextManager[Runner]:
        return Scheduled({"total": resident_bytes() + HEADROOM_MIB * MiB, "disk": self.disk}).start(workload)


class _Run:
    def __init__(self, build: Build, method: Method) -> None:
        self.workload, self.stack = build(), contextlib.ExitStack()
        self.digests: set[str] = set()
        self.workload.warm_up()
        self.peak = self.stack.enter_context(watch_peak(self.workload.device))
        self.runner = self.stack.enter_context(method.start(self.workload))


#: What each process keeps between calls.
_runs: dict[str, _Run] = {}


def _start(name: str, build: Build, method: Method) -> None:
    _runs[name] = _Run(build, method)
    _steps(name, method.settling_steps)


def _steps(name: str, count: int) -> float:
    """Return the time of the last."""
    run = _runs[name]
    for _ in range(count):
        _, seconds = run.workload.timed(run.runner.step)
        run.digests.add(run.workload.gradient_digest())
    return seconds


def _finish(name: str) -> tuple[Peak, set[str]]:
    run = _runs.pop(name)
    run.stack.close()
    return run.peak, run.digests


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=15)
    parser.add_argument("--pause", action="store_true", help="time steps that follow a pause")
    args = parser.parse_args(argv)
    build = partial(build_llama, args.tiny)
    methods = {
        PLAIN: Plain(),
        CONTROL: Plain(),
        "checkpoint, every layer": Checkpointed(),
        f"total=idle+{HEADROOM_MIB}MiB": AboveIdle(),
        f"total=idle+{HEADROOM_MIB}MiB, disk=2GiB": AboveIdle("2GiB"),
    }
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(isolation.fresh_process(MALLOC_DEFAULT)) for name in methods}

        def call(name: str, function: Callable[..., T], *args: object) -> T:
            return processes[name].submit(function, name, *args).result()

        for name, method in methods.items():
            progress(f"starting {name}")
            call(name, _start, build, method)
        turns = {name: partial(call, name, _steps, 1 if args.pause else 2) for name in methods}
        seconds = interleave(turns, args.rounds)
        outcomes = {name: call(name, _finish) for name in methods}

    rows, sound = [], True
    for name, (peak, digests) in outcomes.items():
        identical = len(digests | outcomes[PLAIN][1]) == 1
        sound &= identical
        idle, above = f"{peak.idle_bytes / MiB:.0f}", f"{peak.above_idle_bytes / MiB:.1f}"
        rows.append(
            [name, idle, above, f"{paired_ratio(seconds[name], seconds[PLAIN]):.2f}", sameness(identical)]
        )
    header = ["Method", "Idle MiB", "Peak above idle", "Time", "Gradients"]
    print_table(f"`total` with the default malloc, {args.rounds} rounds", header, rows)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
