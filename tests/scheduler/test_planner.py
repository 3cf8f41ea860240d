import itertools
import statistics
from types import SimpleNamespace

import pytest

from recomputed._graph.log import Action, ValueInfo
from recomputed._plan.pattern import Pattern
from recomputed._plan.planner import make_plan
from recomputed._plan.side_stream import SideStreamTrial
from recomputed._plan.trace import Link, Trace, TracedOp, TracedValue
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


def test_a_dear_link_breaks_a_chain_of_cheap_replays_that_would_not_fit():
    trace, limit_bytes = chain(*[0.001] * 40), 5 * MiB
    assert make_plan(trace, limit_bytes).peak_bytes > limit_bytes
    plan = make_plan(trace, limit_bytes, Link(10 * MiB, 100 * MiB, busy_seconds_per_transfer=0.01))
    assert plan.peak_bytes <= limit_bytes
    assert 0 < plan.actions.count(OFFLOAD) < plan.actions.count(RECOMPUTE)


def pattern_of(count, *, replayable):
    """Values of 1 MiB, each made in a second from the first, and used in reverse order."""
    infos = []
    for i in range(count):
        use = 2 * count - 1 - i
        ticks = {"held_from": i, "saved_from": i, "first_use": use, "last_use": use, "saved_until": use + 1}
        maker = i if i and replayable else None
        infos.append(ValueInfo(i, "op", MiB, maker=maker, seconds=1.0, inputs=(0,), **ticks))
    return Pattern(infos, 2 * count)


@pytest.mark.parametrize(
    ("replayable", "stall_seconds", "offloads_less"),
    [(True, 10, True), (True, 1.5, False), (False, 10, False)],
    ids=["a long stall", "a stall that is cheaper than the replays", "no other way to fit"],
)
def test_after_a_stall_the_link_gets_less_where_that_pays(replayable, stall_seconds, offloads_less):
    pattern, link = pattern_of(20, replayable=replayable), Link(MiB / 2, 100 * MiB)
    before = pattern.plan(11 * MiB, link)
    pattern.take_stalls(11 * MiB, stall_seconds)
    after = pattern.plan(11 * MiB, link)
    assert max(before.peak_bytes, after.peak_bytes) <= 11 * MiB
    assert after.actions.count(OFFLOAD) < before.actions.count(OFFLOAD) if offloads_less else after == before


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


@pytest.mark.parametrize(("seconds_with_it", "is_kept"), [(0.9, True), (0.995, False), (1.2, False)])
def test_the_side_stream_has_to_win_its_trial(seconds_with_it, is_kept):
    trial, tried = SideStreamTrial(), []
    for _ in range(4):
        wanted = trial.wants_it()
        tried.append(wanted)
        trial.add(wanted, SimpleNamespace(seconds=lambda w=wanted: seconds_with_it if w else 1.0), 1000)
    assert tried == [True, True, False, False]
    assert trial.wants_it() == is_kept and trial.is_over
