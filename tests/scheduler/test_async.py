import asyncio
import contextlib
import copy
import threading

import pytest
import torch

from recomputed import CheckpointPolicy, checkpoint, recompute_session_ctx
from tests.models import Decoder, Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.support import (
    KiB,
    always,
    assert_identical,
    offloading,
    outcome,
    recomputing,
    scheduler_with,
)

WAYS = {"recompute": recomputing, "offload": offloading, "planner": lambda: scheduler_with(500 * KiB)}


@pytest.fixture(params=WAYS)
def scheduler(request):
    with contextlib.closing(WAYS[request.param]()) as scheduler:
        yield scheduler
        assert_clean(scheduler)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


async def assert_an_exact_step(model, scheduler, prefetch=False):
    expected = outcome(model, train(32), contextlib.nullcontext())
    model = copy.deepcopy(model)
    torch.manual_seed(0)
    async with scheduler:
        loss = model(32)
        if prefetch:
            await scheduler.prefetch()
        await scheduler.backward(loss)
    assert_identical(gradients(model), expected["gradients"])
    assert_identical(torch.rand(4, device=loss.device), expected["next draw"])
    report = scheduler.report()
    assert report.recomputed_bytes + report.offloaded_bytes
    return report


class Gate(torch.autograd.Function):
    """Holds backward until the test lets it go."""

    @staticmethod
    def forward(ctx, x, reached, release):
        ctx.events = reached, release
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        reached, release = ctx.events
        reached.set()
        assert release.wait(60)
        return gradient, None, None


@pytest.mark.parametrize("prefetch", [False, True])
async def test_an_async_step_is_exact(device, scheduler, prefetch):
    model = Decoder().to(device)
    for _ in range(3):
        await assert_an_exact_step(model, scheduler, prefetch)


async def test_an_awaited_prefetch_leaves_nothing_on_demand_and_lets_other_tasks_run(device):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    scheduler, model = recomputing(), Decoder().to(device)
    async with scheduler:
        loss = model(32)
        counter = asyncio.create_task(count_turns())
        await scheduler.prefetch()
        counter.cancel()
        loss.backward()
    assert turns and scheduler.report().replays_ahead and not scheduler.report().replays_on_demand


async def test_the_loop_runs_while_backward_does(device, scheduler):
    reached, release = threading.Event(), threading.Event()

    async def let_go():
        await asyncio.to_thread(reached.wait, 60)
        release.set()

    model = Stack().to(device)
    async with scheduler:
        await asyncio.gather(scheduler.backward(Gate.apply(model(), reached, release)), let_go())
    assert all(parameter.grad is not None for parameter in model.parameters())


async def test_two_tasks_enter_and_leave_out_of_order(device):
    schedulers = recomputing(), offloading()
    models = [Stack().to(device) for _ in schedulers]
    batch = torch.randn(128, 64, device=device)
    expected = [torch.autograd.grad(m.layers(batch).sum(), list(m.parameters())) for m in models]
    second_is_in, first_is_out = asyncio.Event(), asyncio.Event()

    async def first():
        async with schedulers[0]:
            await second_is_in.wait()
            await schedulers[0].backward(models[0].layers(batch).sum())
        first_is_out.set()

    async def second():
        async with schedulers[1]:
            half = models[1].layers[:4](batch)
            second_is_in.set()
            await first_is_out.wait()
            await schedulers[1].backward(models[1].layers[4:](half).sum())

    await asyncio.gather(first(), second())
    assert_identical([tuple(gradients(model).values()) for model in models], expected)
    assert schedulers[0].report().recomputed_bytes and schedulers[1].report().offloaded_bytes
    assert not schedulers[0].report().offloaded_bytes and not schedulers[1].report().recomputed_bytes


async def test_a_task_that_draws_random_numbers_meanwhile_is_not_disturbed():
    def block(x):
        return torch.nn.functional.dropout(x.sin(), 0.5).cos()

    x = torch.randn(64, 64, requires_grad=True)

    def forward():
        torch.manual_seed(0)
        y = x
        for _ in range(8):
            y = checkpoint(block, y)
        return y.sum()

    (expected,) = torch.autograd.grad(forward(), x)
    draws, scheduler = [], recomputing()

    async def draw():
        while True:
            draws.append(torch.rand(1))
            await asyncio.sleep(0)

    async with scheduler:
        loss = forward()
        state = torch.get_rng_state()
        drawing = asyncio.create_task(draw())
        await scheduler.backward(loss)
        drawing.cancel()
    assert_identical(x.grad, expected)
    torch.set_rng_state(state)
    assert draws and draws == [torch.rand(1) for _ in draws]


async def test_backward_has_the_callers_autocast_and_session(device):
    seen, calls = [], []
    x = torch.randn(8, device=device, requires_grad=True)
    y = checkpoint(lambda x: calls.append(1) or x.sin().cos(), x)
    y.register_hook(lambda gradient: seen.append(torch.is_autocast_enabled(device.type)))
    scheduler = scheduler_with()
    with torch.autocast(device.type), recompute_session_ctx("shared", retain_on_unpack=True):
        for _ in range(2):
            await scheduler.backward(y, torch.ones_like(y), retain_graph=True)
    assert (seen, len(calls)) == ([True, True], 2)


async def test_cancelling_waits_for_backward_to_stop_and_leaks_nothing(device, scheduler):
    reached, release = threading.Event(), threading.Event()
    model = Stack().to(device)

    async def step():
        async with scheduler:
            await scheduler.backward(Gate.apply(model(), reached, release))

    task = asyncio.create_task(step())
    await asyncio.to_thread(reached.wait, 60)
    for _ in range(3):
        task.cancel()
        await asyncio.sleep(0)
    assert not task.done()
    release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_clean(scheduler)
    await assert_an_exact_step(Decoder().to(device), scheduler)


async def test_cancelling_a_prefetch_leaks_nothing(device, scheduler):
    model = Decoder().to(device)

    async def step():
        async with scheduler:
            loss = model(32)
            asyncio.current_task().cancel()
            await scheduler.prefetch()
            loss.backward()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(step())
    assert_clean(scheduler)
    await assert_an_exact_step(model, scheduler)


async def test_an_exception_in_backward_reaches_the_task(device, scheduler):
    with pytest.raises(ZeroDivisionError):
        async with scheduler:
            loss = Stack().to(device)()
            loss.register_hook(lambda gradient: 1 / 0)
            await scheduler.backward(loss)
    await assert_an_exact_step(Decoder().to(device), scheduler)


async def test_an_async_hook_runs_on_the_callers_loop_and_its_failure_arrives(device):
    scheduler, loops, model = recomputing(), [], Decoder().to(device)

    async def hook(event):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())

    async def fail(event):
        raise ZeroDivisionError

    scheduler.register_prefetch_hook(hook)
    report = await assert_an_exact_step(model, scheduler)
    assert loops == [asyncio.get_running_loop()] * (report.replays_ahead + report.replays_on_demand)
    scheduler.register_prefetch_hook(fail)
    with pytest.raises(ZeroDivisionError):
        await assert_an_exact_step(model, scheduler)
    assert_clean(scheduler)


async def test_backward_needs_a_tensor():
    with pytest.raises(TypeError, match="needs the loss tensor"):
        await scheduler_with().backward(1.0)


def test_an_async_backward_leaves_the_devices_autograd_thread_to_other_tasks():
    weight, shares_threads = torch.ones(4, requires_grad=True), []
    scheduler = scheduler_with()

    async def step():
        async with scheduler:
            y = weight.exp()
            y.register_hook(lambda _: shares_threads.append(torch.autograd.is_multithreading_enabled()))
            await scheduler.backward(y.sum())

    asyncio.run(step())
    assert shares_threads == [False]


def test_an_async_hook_that_blocks_does_not_hold_up_the_disk():
    scheduler = scheduler_with(100 * KiB, disk="64MiB", policy=always(CheckpointPolicy.PREFER_CPU_OFFLOAD))
    backward_is_over, waits = threading.Event(), []

    async def hook(event):
        waits.append(backward_is_over.wait(60))

    scheduler.register_prefetch_hook(hook)
    with scheduler:
        Stack()().backward()
        backward_is_over.set()
    assert len(waits) > 4 and all(waits)


@pytest.mark.parametrize("wrap", [checkpoint, torch.utils.checkpoint.checkpoint])
async def test_closing_stops_a_backward_that_needs_the_loop(wrap):
    scheduler, reached, release = recomputing(), threading.Event(), threading.Event()
    async with scheduler:
        x = wrap(torch.nn.Sequential(*Stack().layers), torch.randn(128, 64), use_reentrant=False)
        loss = Gate.apply(x, reached, release).sum()
    backward = asyncio.create_task(scheduler.backward(loss))
    await asyncio.to_thread(reached.wait, 60)
    release.set()
    scheduler.close()
    with pytest.raises(RuntimeError, match="was closed before backward had ended"):
        await backward
