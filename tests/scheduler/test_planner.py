import itertools
import statistics

import pytest

from recomputed._plan.planner import make_plan
from recomputed._plan.trace import Action, Link, Trace, TracedOp, TracedValue
from tests.support import MiB

pytest.importorskip("scipy")
from examples.benchmarks.planner import compare, random_trace

KEEP, RECOMPUTE, OFFLOAD = Action


def chain(*op_seconds, tick_seconds=1.0):
    """An input, and one value of 1 MiB for each op, used in reverse order."""
    count = len(op_seconds) + 1
    ops = tuple(TracedOp(seconds, (i,)) for i, seconds in enumerate(op_seconds))
    values = tuple(
        TracedValue(MiB, i - 1 if i else None, i, 2 * count - i, 2 * count - 1 - i) for i in range(count)
    )
    return Trace(ops, values, tuple(tick_seconds * tick for tick in range(2 * count + 1)))


def test_with_room_everything_is_kept():
    plan = make_plan(chain(1, 1, 1), 4 * MiB)
    assert (set(plan.actions), plan.peak_bytes, plan.extra_seconds) == ({KEEP}, 4 * MiB, 0)


def test_the_cheapest_value_is_recomputed():
    plan = make_plan(chain(5, 1, 5, 5), 4 * MiB)
    assert (plan.actions, plan.extra_seconds) == ((KEEP, KEEP, RECOMPUTE, KEEP, KEEP), 1)


def test_the_link_carries_what_is_dear_and_backward_finds_its_first_values_kept():
    link = Link(bytes_per_second=MiB, capacity_bytes=2 * MiB, busy_seconds_per_transfer=0.01)
    plan = make_plan(chain(9, 0.001, 5, 5, 5, 5, 5), 5 * MiB, link)
    assert plan.actions == (OFFLOAD, OFFLOAD, RECOMPUTE, KEEP, KEEP, KEEP, KEEP, KEEP)


def test_a_link_too_slow_to_hide_a_value_is_not_used():
    link = Link(bytes_per_second=MiB / 100, capacity_bytes=100 * MiB)
    assert OFFLOAD not in make_plan(chain(5, 5, 5, 5), 4 * MiB, link).actions


@pytest.mark.parametrize("link", [None, Link(2e8, 2**30, 1e-11, 1e-5)], ids=["no tier", "tier"])
@pytest.mark.parametrize(("count", "seed"), [*((24, seed) for seed in range(6)), (150, 0), (700, 0)])
def test_more_memory_never_gives_a_slower_plan(count, seed, link):
    trace = random_trace(count, seed)
    whole = sum(value.nbytes for value in trace.values)
    stages = 40 if count < 100 else 12
    plans = [make_plan(trace, whole * share // stages, link) for share in range(1, stages + 1)]
    assert plans[0].extra_seconds > plans[-1].extra_seconds == 0
    fitting = [plan for share, plan in enumerate(plans, 1) if plan.peak_bytes <= whole * share // stages]
    assert fitting == plans[-len(fitting) :]
    assert all(a.extra_seconds >= b.extra_seconds - 1e-12 for a, b in itertools.pairwise(fitting))


def test_it_is_close_to_an_exact_solver():
    step_gaps, _, _ = compare(traces=3, count=14)
    assert len(step_gaps) >= 9
    assert min(step_gaps) > -1e-6
    assert statistics.mean(step_gaps) < 0.05
