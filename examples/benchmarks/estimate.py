"""How close `estimate` comes: its times against interleaved ones, and its least budget against what fits."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Sequence
from functools import partial

import recomputed
from examples.benchmarks.cli import make_parser, print_table
from examples.benchmarks.isolation import MALLOC_FOR_TIME
from examples.benchmarks.measuring import CONTROL, PLAIN, attempt, measure_time, required
from examples.benchmarks.methods import Method, Plain, Scheduled
from examples.benchmarks.models import WORKLOADS
from examples.benchmarks.peak import MiB
from examples.benchmarks.timing import paired_ratio
from examples.benchmarks.workload import Build, Workload

TIGHTER = 1.15


def fits(workload: Workload, nbytes: int) -> bool:
    with Scheduled({"activations": nbytes}).start(workload) as runner, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The budget slows")
        try:
            for _ in range(Scheduled.settling_steps):
                workload.timed(runner.step)
        except recomputed.BudgetError:
            return False
    return True


def estimate_and_try(build: Build) -> tuple[recomputed.Estimate, float, bool, bool]:
    """The estimate, the seconds it took, and whether its least budget and a tighter one fit."""
    workload = build()
    workload.warm_up()
    start = time.perf_counter()
    found = recomputed.estimate(lambda: workload.forward().backward())
    seconds, least = time.perf_counter() - start, found.least_activation_bytes
    return found, seconds, fits(workload, least), fits(workload, int(least / TIGHTER))


def compare(name: str, build: Build, rounds: int) -> bool:
    outcome = attempt(f"estimate on {name}", partial(estimate_and_try, build), MALLOC_FOR_TIME)
    found, seconds, least_fits, tighter_fits = required(outcome, name)
    methods: dict[str, Method] = {PLAIN: Plain()}
    predicted = {CONTROL: found.plain_seconds}
    for cost in found.costs[::2]:
        for disk, step_seconds in ((0, cost.seconds), ("2GiB", cost.seconds_with_tier)):
            if step_seconds is not None and (not disk or step_seconds < cost.seconds):
                label = f"activations={cost.activation_bytes / MiB:.3g}MiB" + f", disk={disk}" * bool(disk)
                methods[label] = Scheduled({"activations": cost.activation_bytes, "disk": disk})
                predicted[label] = step_seconds
    times = measure_time({label: (build, method) for label, method in methods.items()}, rounds)
    rows = []
    for label, step_seconds in predicted.items():
        expected, measured = step_seconds / found.plain_seconds, paired_ratio(times[label], times[PLAIN])
        rows.append([label, f"{expected:.2f}", f"{measured:.2f}", f"{expected / measured - 1:+.0%}"])
    print_table(f"`estimate` on {name}, {rounds} rounds", ["Budget", "Predicted", "Measured", "Error"], rows)
    print(
        f"It took {seconds:.0f} s, and gave {found.plain_seconds:.3f} s for the plain step, which then took "
        f"{min(times[PLAIN]):.3f} to {max(times[PLAIN]):.3f} s. Its least budget "
        f"{'fits' if least_fits else 'DOES NOT FIT'}, and one that is {TIGHTER} times smaller "
        f"{'fits too' if tighter_fits else 'does not'}.\n"
    )
    return least_fits


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(__doc__, rounds=7)
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="(default: all)")
    args = parser.parse_args(argv)
    names = args.workload or WORKLOADS
    sound = [compare(name, partial(WORKLOADS[name], args.tiny), args.rounds) for name in names]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
