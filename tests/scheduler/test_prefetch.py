"""Work ahead of backward: `prefetch()`, the queue, and the hooks that hear of it."""

import threading
import time

import pytest
import torch

from recomputed import CheckpointError, PrefetchEvent
from recomputed import CheckpointPolicy as Policy
from tests.models import Decoder, Stack, train
from tests.offload.faults import instant_disk
from tests.scheduler.leftovers import assert_clean
from tests.support import assert_exact, assert_same_outcome, offloading, outcome, recomputing, scheduler_with

TENSOR = 128 * 64 * 4


def with_prefetch(scheduler, length, between=lambda prefetch: prefetch.wait()):
    def step(model):
        loss = model(length)
        between(scheduler.prefetch())
        loss.backward()

    return step


def assert_same_as_plain(model, length, step, scheduler, within=None):
    assert_same_outcome(model, train(length), step, scheduler, within=within)
    return scheduler.report()


@pytest.mark.parametrize("make", [recomputing, offloading])
@pytest.mark.parametrize("kind", [Stack, Decoder])
def test_after_waiting_backward_replays_nothing_and_reads_nothing(device, make, kind):
    scheduler, events, counts = make(), [], []
    scheduler.register_prefetch_hook(events.append)

    def wait(prefetch):
        prefetch.wait()
        counts.append(len(events))

    report = assert_same_as_plain(kind().to(device), 32, with_prefetch(scheduler, 32, wait), scheduler)
    assert report.recomputed_bytes + report.offloaded_bytes
    assert report.replays_on_demand == report.reloads_on_demand == 0
    assert counts == [len(events)] == [report.replays_ahead + report.reloads_ahead]
    assert all(event.ahead for event in events)


def test_it_stops_at_the_budget_and_the_rest_is_done_on_demand():
    scheduler = scheduler_with(8 * TENSOR, policy=lambda saved: Policy.PREFER_RECOMPUTE)
    report = assert_same_as_plain(Stack(), 128, with_prefetch(scheduler, 128), scheduler, within=8 * TENSOR)
    assert report.replays_on_demand


@pytest.mark.parametrize("make", [recomputing, offloading])
def test_backward_may_start_while_it_is_at_work(device, make):
    scheduler, model = make(), Decoder().to(device)
    for _ in range(5):
        assert_same_as_plain(model, 32, with_prefetch(scheduler, 32, lambda prefetch: None), scheduler)
    assert_clean(scheduler)


def test_on_a_cpu_the_worker_replays_while_the_caller_is_idle():
    scheduler, threads, replayed = recomputing(), set(), threading.Event()
    scheduler.register_prefetch_hook(
        lambda event: (threads.add(threading.current_thread().name), replayed.set())
    )
    step = with_prefetch(scheduler, 128, lambda prefetch: replayed.wait(60))
    assert_same_as_plain(Stack(), 128, step, scheduler)
    assert "recomputed-replay" in threads


@pytest.mark.parametrize("submits", [False, True])
def test_a_weight_written_beside_the_worker_is_loud(submits):
    """However late its version moves: the write itself may have begun long before."""
    scheduler, model = recomputing(), Stack()
    with scheduler:
        loss = model()
    work = scheduler.submit(scheduler.pending()[0]) if submits else scheduler.prefetch()
    while not work.done():
        time.sleep(0.001)
    with torch.no_grad():
        model.layers[0][0].bias.add_(1)
    with pytest.raises(CheckpointError, match="Wait for the prefetch first"):
        loss.backward()


def test_after_the_block_and_with_nothing_to_do(device):
    scheduler, model = recomputing(), Stack().to(device)
    scheduler.prefetch().wait()
    with scheduler:
        loss = model()
    scheduler.prefetch().wait()
    loss.backward()
    report = scheduler.report()
    assert report.replays_ahead and not report.replays_on_demand
    scheduler.prefetch().wait()
    assert scheduler.report().replays_ahead == report.replays_ahead


def test_reloads_run_ahead_with_no_call(device):
    scheduler = scheduler_with(8 * TENSOR, disk="1GiB", policy=lambda saved: Policy.MUST_CPU_OFFLOAD)
    with instant_disk():
        report = assert_exact(Stack(layers=16).to(device), train(128), scheduler, steps=2)
    assert report.reloads_ahead >= 20
    assert report.reloads_on_demand <= 2


def test_the_order_of_use_is_learned():
    def step(model):
        losses = [model.layers[i : i + 2](torch.randn(128, 64)).sum() for i in range(0, 16, 2)]
        for loss in losses:
            loss.backward()

    scheduler = scheduler_with(8 * TENSOR, disk="1GiB", policy=lambda saved: Policy.MUST_CPU_OFFLOAD)
    with instant_disk():
        first, second = (assert_exact(Stack(layers=16), step, scheduler) for _ in range(2))
    assert second.reloads_on_demand <= 2 < first.reloads_on_demand


def test_a_hook_hears_until_it_is_removed(device):
    scheduler, events, model = recomputing(), [], Stack(layers=1).to(device)
    handle = scheduler.register_prefetch_hook(events.append)
    assert_exact(model, train(128), scheduler)
    handle.remove()
    assert_exact(model, train(128), scheduler)
    assert events == [PrefetchEvent("replay", TENSOR, ahead=False)]


def test_an_async_hook_works_with_no_loop_of_the_callers(device):
    scheduler, events = recomputing(), []

    async def hook(event):
        events.append(event)

    scheduler.register_prefetch_hook(hook)
    report = assert_exact(Stack().to(device), train(128), scheduler)
    scheduler.close()
    assert len(events) == report.replays_ahead + report.replays_on_demand > 0


def fail(event):
    raise ZeroDivisionError("from the hook")


async def fail_async(event):
    fail(event)


@pytest.mark.parametrize("hook", [fail, fail_async])
@pytest.mark.parametrize("prefetching", [False, True])
def test_a_hooks_exception_reaches_the_training_loop(device, hook, prefetching):
    scheduler, model = recomputing(), Stack().to(device)
    handle = scheduler.register_prefetch_hook(hook)
    with pytest.raises(ZeroDivisionError, match="from the hook"):
        outcome(model, with_prefetch(scheduler, 128) if prefetching else train(128), scheduler)
    handle.remove()
    assert_clean(scheduler)
    assert_exact(model, train(128), scheduler)
    scheduler.close()


def test_a_hook_has_to_be_a_function():
    with pytest.raises(TypeError, match="must be a function"):
        scheduler_with().register_prefetch_hook(None)
