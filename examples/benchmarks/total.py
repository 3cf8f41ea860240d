"""Does `total` hold as a user would meet it: with the default malloc, which keeps freed tensors resident?

The budget is the idle process plus 200 MiB, and the peak is the kernel's own high-water mark. `total` covers
a whole process, so each method is timed alone in its own, and the times are noisier than interleaved ones.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from examples.benchmarks.cli import make_parser, print_table, sameness, verdict
from examples.benchmarks.measuring import CONTROL, PLAIN, attempt, required, same_gradients
from examples.benchmarks.models import build_llama
from recomputed._demo.isolation import MALLOC_DEFAULT
from recomputed._demo.methods import Checkpointed, Method, Plain, Runner, Scheduled
from recomputed._demo.peak import MiB, resident_bytes
from recomputed._demo.trial import run_trial
from recomputed._demo.workload import Workload

HEADROOM_MIB = 200


@dataclass(frozen=True)
class AboveIdle(Method):
    """A scheduler whose `total` is the resident set at its start, plus the headroom."""

    disk: str | int = 0
    settling_steps: ClassVar[int] = Scheduled.settling_steps

    def start(self, workload: Workload) -> contextlib.AbstractContextManager[Runner]:
        return Scheduled({"total": resident_bytes() + HEADROOM_MIB * MiB, "disk": self.disk}).start(workload)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser(__doc__, rounds=10).parse_args(argv)
    build = partial(build_llama, args.tiny)
    methods = {
        PLAIN: Plain(),
        CONTROL: Plain(),
        "checkpoint, every layer": Checkpointed(),
        f"total=idle+{HEADROOM_MIB}MiB": AboveIdle(),
        f"total=idle+{HEADROOM_MIB}MiB, disk=2GiB": AboveIdle("2GiB"),
    }
    outcomes = {
        name: attempt(
            name, partial(run_trial, build, method, method.settling_steps + args.rounds), MALLOC_DEFAULT
        )
        for name, method in methods.items()
    }
    plain = required(outcomes[PLAIN], PLAIN)
    plain_seconds = statistics.median(plain.step_seconds[-args.rounds :])

    rows, sound = [], True
    for name, trial in outcomes.items():
        if isinstance(trial, str):
            rows.append([name, trial])
            sound = False
            continue
        identical = same_gradients(trial, plain)
        sound &= identical
        peak_mib = trial.peak.above_idle_bytes / MiB
        time = statistics.median(trial.step_seconds[-args.rounds :]) / plain_seconds
        result = verdict(peak_mib <= HEADROOM_MIB) if isinstance(methods[name], AboveIdle) else ""
        idle = f"{trial.peak.idle_bytes / MiB:.0f}"
        rows.append([name, idle, f"{peak_mib:.1f}", f"{time:.2f}", sameness(identical), result])
    header = ["Method", "Idle MiB", "Peak above idle", "Time", "Gradients", f"At most {HEADROOM_MIB} MiB"]
    print_table(f"`total` with the default malloc, {args.rounds} timed steps", header, rows)
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
