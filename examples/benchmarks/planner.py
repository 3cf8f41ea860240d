"""The planner against an exact solver on small random traces, and its speed on a large one.

The traces are made up, so these figures are simulated: they compare two solutions of the planner's own model.
The solver is SciPy's HiGHS.
"""

from __future__ import annotations

import argparse
import itertools
import math
import random
import statistics
import time

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from recomputed._plan.planner import make_plan
from recomputed._plan.trace import Trace, TracedOp, TracedValue


def random_trace(count: int, seed: int) -> Trace:
    """A chain with skip connections, a mix of cheap and dear ops, and a backward in reverse order."""
    rng = random.Random(seed)
    ops: list[TracedOp] = []
    values = []
    for i in range(count):
        nbytes = rng.choice((1, 1, 2, 3, 4)) * 2**20
        if i:
            inputs = {i - 1, rng.randrange(max(0, i - 6), i)} if rng.random() < 0.3 else {i - 1}
            seconds_per_byte = rng.uniform(0.05, 0.2) if rng.random() < 0.5 else rng.uniform(1, 3)
            ops.append(TracedOp(nbytes * seconds_per_byte * 1e-9, tuple(inputs)))
        use = 2 * count - 1 - i
        values.append(TracedValue(nbytes, i - 1 if i else None, i, saved_until=use + 1, first_use=use))
    forward = [0.0, *(op.seconds for op in ops)]
    lengths = [*forward, *(2 * seconds for seconds in reversed(forward))]
    return Trace(tuple(ops), tuple(values), (0.0, *itertools.accumulate(lengths)))


def least_extra_seconds(trace: Trace, limit_bytes: int) -> float | None:
    """The optimum for a trace from `random_trace`, or `None` if nothing fits.

    `absent[v, t]` says that value `v` is not in memory at tick `t` of backward, and tick 0 is the end of
    forward. A value never leaves again, is there for its use, and brings its inputs with it when it returns.
    """
    count = len(trace.values)
    ticks = count + 1
    size = count * ticks
    rows: list[dict[int, float]] = []
    tops: list[float] = []

    def absent(value: int, tick: int) -> int:
        return value * ticks + tick

    upper, cost = np.ones(size), np.zeros(size)
    for v, value in enumerate(trace.values):
        use = count - v
        upper[absent(v, 0 if value.op is None else use) : absent(v + 1, 0)] = 0
        if value.op is None:
            continue
        op = trace.ops[value.op]
        cost[absent(v, 0)] = op.seconds * 1e3
        for t in range(1, use + 1):
            rows.append({absent(v, t): 1, absent(v, t - 1): -1})
            tops.append(0)
            for parent in op.inputs:
                rows.append({absent(v, t - 1): 1, absent(v, t): -1, absent(parent, t): 1})
                tops.append(1)
    for t in range(ticks):
        alive = [(v, value.nbytes / 2**20) for v, value in enumerate(trace.values) if t <= count - v]
        rows.append({absent(v, t): -mib for v, mib in alive})
        tops.append(limit_bytes / 2**20 - sum(mib for _, mib in alive))
    matrix = np.zeros((len(rows), size))
    for i, row in enumerate(rows):
        matrix[i, list(row)] = list(row.values())
    limits = LinearConstraint(matrix, -np.inf, tops)
    result = milp(cost, constraints=limits, integrality=np.ones(size), bounds=Bounds(0, upper))
    return float(result.fun) / 1e3 if result.success else None


def compare(traces: int, count: int) -> tuple[list[float], list[float], int]:
    """The gaps in step time and in replay time, and how often only the solver found a plan that fits."""
    step_gaps, replay_gaps, misses = [], [], 0
    for seed, share in itertools.product(range(traces), (0.8, 0.65, 0.5, 0.4)):
        trace = random_trace(count, seed)
        limit_bytes = int(share * sum(value.nbytes for value in trace.values))
        best, plan = least_extra_seconds(trace, limit_bytes), make_plan(trace, limit_bytes)
        if best is not None and plan.peak_bytes > limit_bytes:
            misses += 1
        elif best is not None:
            plain = trace.seconds_at[-1]
            step_gaps.append((plain + plan.extra_seconds) / (plain + best) - 1)
            replay_gaps.append(plan.extra_seconds / best - 1)
    return step_gaps, replay_gaps, misses


def planning_seconds(count: int, share: float) -> float:
    trace = random_trace(count, 0)
    limit_bytes = int(share * sum(value.nbytes for value in trace.values))
    seconds = math.inf
    for _ in range(3):
        start = time.perf_counter()
        make_plan(trace, limit_bytes)
        seconds = min(seconds, time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--traces", type=int, default=25, help="how many small traces, each at four budgets")
    parser.add_argument("--values", type=int, default=24, help="saved tensors in a small trace")
    arguments = parser.parse_args()
    step_gaps, replay_gaps, misses = compare(arguments.traces, arguments.values)
    print("| Gap to the optimum (simulated) | Mean | Worst |\n|---|---|---|")
    for name, gaps in (("step time", step_gaps), ("replay time alone", replay_gaps)):
        print(f"| {name} | {statistics.mean(gaps):.1%} | {max(gaps):.1%} |")
    print(f"\n{len(step_gaps)} cases. In {misses} more, only the solver's plan fitted.")
    for share in (0.5, 0.1):
        print(
            f"Planning 10,000 saved tensors into {share:.0%} takes {planning_seconds(10_000, share):.2f} s."
        )


if __name__ == "__main__":
    main()
