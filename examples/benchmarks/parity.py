"""The scheduler against torch's checkpoint on every block, in the same memory, with no tier and no edit.

Each model runs plainly, checkpointed, with room to spare, and under an `activations` that brings the process
to checkpointing's peak plus at most a tenth. That budget comes from trials, as a user's would.
The exit status is 1 if any gradients differ, or a run does not finish.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from examples.benchmarks.cli import make_parser, print_table, progress, sameness
from examples.benchmarks.fine_tuning import WORKLOADS
from examples.benchmarks.isolation import MALLOC_FOR_MEMORY
from examples.benchmarks.measuring import (
    CONTROL,
    PLAIN,
    attempt,
    measure_memory,
    measure_time,
    required,
    same_gradients,
)
from examples.benchmarks.methods import Checkpointed, Plain, Scheduled
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio
from examples.benchmarks.trial import Trial, run_trial
from examples.benchmarks.workload import Build

_MARGIN = 1.1
_TRIES = 4
_HEADER = [
    *("Model", "Plain MiB", "With room to spare", "Checkpointed MiB", "Time"),
    *("activations", "Scheduled MiB", "Time", "Control", "Gradients"),
]


def _fit(name: str, build: Build, target_bytes: int) -> tuple[Scheduled, Trial]:
    """What `activations` leaves out, such as gradients in flight, is taken to be a quarter at first."""
    activation_bytes, tried = target_bytes * 3 // 4, {}
    for _ in range(_TRIES):
        method = Scheduled({"activations": f"{activation_bytes / MiB:.1f}MiB"})
        trial = required(measure_memory(f"{name}, {method}", build, method), name)
        spare_bytes = target_bytes - trial.peak.above_idle_bytes
        tried[min(spare_bytes, 0), activation_bytes] = method, trial
        if 0 <= spare_bytes < target_bytes / 40:
            break
        activation_bytes += max(spare_bytes - target_bytes // 200, -activation_bytes // 3)
    # The largest budget that fits, or else the one that comes nearest.
    return tried[max(tried)]


def _measure(name: str, build: Build, rounds: int, tiny: bool, budget: str | None) -> tuple[list[str], bool]:
    plain = required(measure_memory(f"{name}, plain", build, Plain()), name)
    checkpointed = required(measure_memory(f"{name}, checkpointed", build, Checkpointed()), name)
    roomy_steps = partial(run_trial, build, Scheduled({"activations": "64GiB"}), 4)
    roomy = required(attempt(f"{name}, with room to spare", roomy_steps, MALLOC_FOR_MEMORY), name)
    if budget or tiny:  # Tiny peaks are noise.
        method = Scheduled({"activations": budget or build().saved_bytes() // 2})
        scheduled = required(measure_memory(f"{name}, {method}", build, method), name)
    else:
        method, scheduled = _fit(name, build, int(_MARGIN * checkpointed.peak.above_idle_bytes))
    methods = {PLAIN: Plain(), "checkpointed": Checkpointed(), "scheduled": method}
    seconds = measure_time({key: (build, each) for key, each in methods.items()}, rounds)
    identical = same_gradients(roomy, plain) and same_gradients(scheduled, plain)

    def mib(trial: Trial) -> str:
        return f"{trial.peak.above_idle_bytes / MiB:.1f}"

    def time(key: str) -> str:
        return f"{paired_ratio(seconds[key], seconds[PLAIN]):.3f}"

    row = [name, mib(plain), mib(roomy), mib(checkpointed), time("checkpointed")]
    row += [str(method.budget["activations"]), mib(scheduled), time("scheduled"), time(CONTROL)]
    progress(" | ".join(row))
    return [*row, sameness(identical)], identical


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=11)
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="can be repeated (default: all)"
    )
    parser.add_argument("--activations", help="a budget to use in place of the trials, such as 40MiB")
    args = parser.parse_args(argv)
    results = [
        _measure(name, partial(WORKLOADS[name], args.tiny), args.rounds, args.tiny, args.activations)
        for name in args.workload or WORKLOADS
    ]
    print_table("Against checkpointing, in the same memory", _HEADER, [row for row, _ in results])
    return 0 if all(identical for _, identical in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
