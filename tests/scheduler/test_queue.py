"""The public queue: `pending()` and `submit()`."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import time

import pytest
import torch

from recomputed import (
    CheckpointError,
    CheckpointPolicy,
    checkpoint,
    clear_recompute_session,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from recomputed._plan.planner import make_plan
from recomputed._plan.trace import Trace, TracedOp, TracedValue
from recomputed._plan.waits import Wait, Waits
from tests.models import Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.support import (
    assert_identical,
    assert_same_outcome,
    offloading,
    recomputing,
    scheduler_with,
)

TENSOR = 128 * 64 * 4


class Branches(torch.nn.Module):
    """Each branch saves one tensor of its own size, whose replay makes no other."""

    def __init__(self, regions=False):
        super().__init__()
        self.regions = regions
        self.branches = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(64, 64 + 16 * i), torch.nn.Tanh()) for i in range(6)
        )
        self.register_buffer("batch", torch.randn(128, 64))

    def forward(self):
        return sum(
            (checkpoint(each, self.batch) if self.regions else each(self.batch)).sum()
            for each in self.branches
        )


def modules_brought_back(scheduler):
    modules = []
    scheduler.register_prefetch_hook(lambda event: modules.append(event.module) if event.ahead else None)
    return modules


def gradients(model):
    return [weight.grad for weight in model.parameters()]


def plain_gradients(model):
    return list(torch.autograd.grad(model(), list(model.parameters())))


@pytest.mark.parametrize(("make", "kind"), [(recomputing, "replay"), (offloading, "reload")])
def test_pending_lists_what_backward_lacks_in_the_order_of_need(device, make, kind):
    scheduler, model = make(), Branches().to(device)
    assert scheduler.pending() == []
    with scheduler:
        loss = model()
        handles = scheduler.pending()
        assert [(h.module, h.kind, h.nbytes) for h in handles] == [
            (f"branches.{i}.1", kind, 128 * (64 + 16 * i) * 4) for i in reversed(range(6))
        ]
        assert [h.priority for h in handles] == sorted({h.priority for h in handles})
        assert scheduler.submit(handles[2]).wait()
        assert scheduler.pending() == [*handles[:2], *handles[3:]]
        loss.backward()
        assert scheduler.pending() == []
    assert_identical(gradients(model), plain_gradients(model))
    assert_clean(scheduler)


@pytest.mark.parametrize("regions", [False, True])
async def test_tensors_regions_and_reloads_share_one_order(device, regions):
    def policy(saved):
        return (
            CheckpointPolicy.MUST_CPU_OFFLOAD if saved.shape[-1] % 32 else CheckpointPolicy.PREFER_RECOMPUTE
        )

    scheduler, model = scheduler_with(disk="64MiB", policy=policy), Branches(regions).to(device)
    modules, priorities = modules_brought_back(scheduler), [3, 0, 5, 1, 4, 2]
    for _ in range(2):  # The second step's regions run as plain code.
        model.zero_grad()
        modules.clear()
        async with scheduler:
            with recompute_handle_collector_ctx() as collected:
                loss = model()
            # A tensor that is still on its way out would just be held back, with no reload.
            while not all(handle._value.is_absent for handle in scheduler.pending()):
                scheduler._steps.last.engine.evict_one(False)
            handles = [h for h in scheduler.pending() if h.module.endswith(".1") or h.module == "Tanh"][::-1]
            handles[: len(collected) // 2] = collected[: len(collected) // 2]
            results = await asyncio.gather(*map(scheduler.submit, handles, priorities))
            assert all(results)
            assert modules == [f"branches.{priorities.index(i)}.1" for i in range(6)]
            await scheduler.backward(loss)
        assert_identical(gradients(model), plain_gradients(model))
    assert_clean(scheduler)


async def test_a_submission_takes_its_place_among_those_of_a_prefetch():
    scheduler, model = recomputing(), Branches()
    modules = modules_brought_back(scheduler)
    async with scheduler:
        loss = model()
        handles = scheduler.pending()
        # A prefetch starts at once, so the worker is kept busy until both are in the queue.
        release = threading.Event()
        scheduler._steps.last.runtime.service._worker.submit(lambda: release.wait(60))
        work = scheduler.prefetch(), scheduler.submit(handles[-1], priority=handles[2].priority)
        release.set()
        await asyncio.gather(*work)
        assert modules == [f"branches.{i}.1" for i in (5, 4, 0, 3, 2, 1)]
        loss.backward()


async def test_work_that_nobody_waits_for_is_done_while_the_task_sleeps(device):
    scheduler, model = recomputing(), Branches(regions=True).to(device)
    async with scheduler:
        loss = model()
        work = [scheduler.submit(handle) for handle in scheduler.pending()]
        while not all(each.done() for each in work):
            await asyncio.sleep(0.001)
        await scheduler.backward(loss)
    assert len(work) == 6 and scheduler.report().replays_on_demand == 0


def test_an_urgent_tensor_displaces_later_ones_and_the_budget_holds():
    scheduler = scheduler_with(8 * TENSOR)

    def step(model):
        loss = model(128)
        handles = scheduler.pending()
        assert scheduler.submit(handles[-1], priority=-1).wait()
        results = [
            scheduler.submit(handle, priority=i).wait() for i, handle in enumerate(scheduler.pending())
        ]
        assert not all(results) and handles[-1] not in scheduler.pending()
        loss.backward()

    assert_same_outcome(Stack(layers=12), train(128), step, scheduler, steps=3, within=8 * TENSOR)


def test_a_submission_with_no_room_goes_on_once_a_backward_has_made_some():
    scheduler, model = scheduler_with(4 * TENSOR), Stack(layers=2)
    with scheduler:
        first, second = model(128), model(128)
        work = scheduler.submit(scheduler.pending()[-1])
        second.backward()
        assert work._job.future.result(60)
        first.backward()


async def test_cancelled_work_is_not_done(device):
    scheduler, model = recomputing(), Branches().to(device)
    modules = modules_brought_back(scheduler)
    async with scheduler:
        loss = model()
        first, second, third = map(scheduler.submit, scheduler.pending()[:3])
        assert second.cancel() and second.cancelled() and second.done()
        assert await third and not first.cancel() and await first
        with pytest.raises(asyncio.CancelledError):
            await second
        with pytest.raises(concurrent.futures.CancelledError):
            second.wait()
        assert modules == ["branches.5.1", "branches.3.1"]
        loss.backward()
    assert_identical(gradients(model), plain_gradients(model))


async def test_clearing_a_session_cancels_its_work_and_frees_its_results(device):
    scheduler, model = recomputing(), Branches(regions=True).to(device)
    async with scheduler:
        with recompute_handle_collector_ctx() as handles:
            loss = model()
        before = scheduler.pending()
        assert await scheduler.submit(handles[0], session_id="a")
        assert await scheduler.submit(before[0], session_id="a")
        assert await scheduler.submit(handles[1], session_id="b")
        late = scheduler.submit(handles[2], session_id="a")
        clear_recompute_session("a")
        assert late.cancelled()
        assert [h.module for h in before if h not in scheduler.pending()] == ["branches.1.1"]
        with recompute_session_ctx("b"):
            with pytest.raises(CheckpointError, match=r"submit\(\) was called for session 'a'"):
                scheduler.submit(handles[0], session_id="a")
            loss.backward()
    assert_identical(gradients(model), plain_gradients(model))
    assert_clean(scheduler)


@pytest.mark.parametrize("is_waited_for_late", [False, True])
def test_an_error_reaches_whoever_waits_and_only_them(is_waited_for_late):
    scheduler, model = recomputing(), Branches()
    scheduler.register_prefetch_hook(lambda event: event.ahead and event.module == "branches.5.1" and 1 / 0)
    with scheduler:
        loss = model()
        failing, other = map(scheduler.submit, scheduler.pending()[:2])
        while is_waited_for_late and not failing.done():
            time.sleep(0.001)
        with pytest.raises(ZeroDivisionError):
            failing.wait()
        assert other.wait()
        loss.backward()
    assert_identical(gradients(model), plain_gradients(model))


def test_an_error_that_nobody_waits_for_reaches_the_loop():
    scheduler, model = recomputing(), Branches()
    scheduler.register_prefetch_hook(lambda event: event.ahead and 1 / 0)
    with pytest.raises(ZeroDivisionError), scheduler:
        loss = model()
        concurrent.futures.wait([scheduler.submit(scheduler.pending()[0])._job.future])
        loss.backward()


def test_handles_that_cannot_be_submitted_say_why():
    scheduler, model = recomputing(), Branches(regions=True)
    with recompute_handle_collector_ctx() as unscheduled:
        outside = model()
    with scheduler:
        with recompute_handle_collector_ctx() as collected:
            loss = model()
        handles = scheduler.pending()[0], collected[0]
        for handle in handles:
            with pytest.raises(ValueError, match="another scheduler"):
                recomputing().submit(handle)
        with pytest.raises(ValueError, match="outside any scheduler's block"):
            scheduler.submit(unscheduled[0])
        with pytest.raises(TypeError, match="one by one"):
            scheduler.submit(collected)
        with pytest.raises(TypeError, match="whole number"):
            scheduler.submit(handles[0], "high")
        (loss + outside).backward()
    for handle in handles:
        with pytest.raises(CheckpointError, match="stale"):
            scheduler.submit(handle)


def test_work_that_outlives_its_graph_or_its_scheduler_ends(no_collector):
    scheduler, model = scheduler_with(4 * TENSOR), Stack(layers=6)
    with contextlib.suppress(ZeroDivisionError), scheduler:
        loss = model(128)
        work = scheduler.submit(scheduler.pending()[-1])
        raise ZeroDivisionError(loss)
    assert work.done()
    assert_clean(scheduler)


def test_the_plan_for_a_step_that_waits_keeps_the_first_graph_and_drops_the_later_ones():
    # Four graphs of a cheap and a dear value, saved in ticks 0 to 7 and used in ticks 8 to 15.
    ops = tuple(TracedOp(seconds) for seconds in (1.0, 10.0) * 4)
    trace = Trace(ops, tuple(TracedValue(1, i, i, 9 + i, 8 + i) for i in range(8)), tuple(range(18)))
    waits = Waits()
    waits.observe([Wait(tick, 12.0, 12.0) for tick in (8, 10, 12, 14)], 1.0, was_counted_on=False)
    usual, moved = make_plan(trace, 4), waits.moved_forward(trace)
    plan = make_plan(moved, 4)
    assert plan.peak_bytes <= 4 and waits.exposed_seconds(plan, moved) == 0 < usual.extra_seconds
    assert waits.may_save(usual.extra_seconds)
    for _ in range(3):
        waits.observe([Wait(8, 12.0, 12.0)], 1.5, was_counted_on=True)
    assert not waits.may_save(usual.extra_seconds)


def test_waiting_only_for_the_prefetch_is_no_idle_time():
    waits = Waits()
    waits.observe([Wait(8, 12.0, 0.0)], 1.0, was_counted_on=False)
    assert not waits.may_save(5.0)


def test_with_graphs_in_flight_the_replays_move_into_the_waits(monkeypatch):
    def observe(self, waits, step_seconds, was_counted_on):
        real(self, [Wait(wait.tick, 9.0, 9.0) for wait in waits], 1.0, was_counted_on=was_counted_on)

    def step(model, wait):
        for loss in [model(128) for _ in range(4)]:
            wait()
            loss.backward()

    real = Waits.observe
    monkeypatch.setattr(Waits, "observe", observe)
    scheduler, model = scheduler_with(24 * TENSOR), Stack(layers=8)
    plain = functools.partial(step, wait=lambda: None)
    assert_same_outcome(
        model, plain, lambda model: step(model, lambda: scheduler.prefetch().wait()), scheduler, steps=6
    )
    report = scheduler.report()
    assert report.replays_ahead > 4 * report.replays_on_demand and report.recomputed_bytes > 32 * TENSOR


@pytest.mark.parametrize("make", [recomputing, offloading, scheduler_with])
@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_prefetch_that_no_one_waits_for_gets_done(device, make, goes_on):
    scheduler, model = make(), Branches().to(device)
    async with scheduler, asyncio.timeout(60):
        loss, prefetch = model(), scheduler.prefetch()
        if goes_on:
            loss = loss * 2
        while not prefetch.done():
            await asyncio.sleep(0.001)
        assert goes_on or scheduler.pending() == []
        assert await prefetch
        loss.backward()


async def test_a_hook_may_wait_for_the_queue():
    scheduler, model, results = recomputing(), Branches(), []

    async def hook(event):
        results.append(await scheduler.prefetch())

    scheduler.register_prefetch_hook(hook)
    async with asyncio.timeout(60), scheduler:
        loss = model()
        await scheduler.submit(scheduler.pending()[0])
        assert results == [True] * 6
        loss.backward()
