"""A step that spans asyncio tasks, and the threads that they hand work to."""

import asyncio
import concurrent.futures
import threading

import pytest
import torch

from recomputed import checkpoint
from recomputed._record.randomness import letting_replays_draw, watch_draw
from tests.models import Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.scheduler.test_async import Gate
from tests.support import assert_identical, assert_same_outcome, recomputing, saved_bytes, scheduler_with

TENSOR = 128 * 64 * 4


async def call(function):
    return function()


async def in_task(function):
    return await asyncio.create_task(call(function))


async def in_group(function):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(in_task(function))
    return task.result()


async def in_executor(function):
    return await asyncio.get_running_loop().run_in_executor(None, function)


WAYS = [in_task, in_group, asyncio.to_thread, in_executor]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_async", [False, True])
def test_work_that_the_block_hands_on_keeps_to_the_budget(device, way, is_async):
    scheduler = scheduler_with(6 * TENSOR)

    async def in_block(model):
        async with scheduler:
            return await way(model)

    def step(model):
        if is_async:
            loss = asyncio.run(in_block(model))
        else:
            with scheduler:
                loss = asyncio.run(way(model))
        loss.backward()

    # The profiler that measures this hears only its own thread.
    within = 6 * TENSOR if way in (in_task, in_group) else None
    assert_same_outcome(Stack().to(device), train(128), step, torch.enable_grad(), steps=2, within=within)
    assert scheduler.report().recomputed_bytes > 8 * TENSOR
    assert_clean(scheduler)


@pytest.mark.parametrize("way", [call, asyncio.to_thread])
async def test_a_task_from_outside_the_block_stays_outside(device, way):
    model, scheduler, is_open = Stack().to(device), scheduler_with(), asyncio.Event()

    async def other():
        await is_open.wait()
        return await way(lambda: Stack().to(device)(512))

    task = asyncio.create_task(other())
    async with scheduler:
        loss = model()
        is_open.set()
        others_loss = await task
        await scheduler.backward(loss)
    assert scheduler.report().kept_bytes == saved_bytes(model, train(128))
    others_loss.backward()


@pytest.mark.parametrize("way", [in_task, asyncio.to_thread])
async def test_a_child_may_enter_the_same_scheduler_or_have_a_step_of_its_own(way):
    outer, own, model = recomputing(), recomputing(), Stack()

    def under(scheduler, rows):
        with scheduler:
            model(rows).backward()

    async with outer:
        await way(lambda: under(outer, 128))
        await way(lambda: under(own, 256))
    assert 0 < 2 * outer.report().recomputed_bytes == own.report().recomputed_bytes
    assert_clean(outer)


async def test_a_thread_that_outlives_the_block_goes_on_outside_it():
    scheduler, model, has_begun, is_over = recomputing(), Stack(), threading.Event(), threading.Event()

    def late():
        has_begun.set()
        assert is_over.wait(60)
        return model()

    async with scheduler:
        model().backward()
        task = asyncio.create_task(asyncio.to_thread(late))
        await asyncio.to_thread(has_begun.wait, 60)
    async with scheduler:
        is_over.set()
        (await task).backward()
    assert scheduler.report().recomputed_bytes == 0
    assert_clean(scheduler)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


async def test_several_threads_run_their_forwards_at_once(device):
    models, batch = [Stack(layers=12).to(device) for _ in range(3)], torch.randn(128, 64, device=device)
    together, scheduler = threading.Barrier(len(models), timeout=60), scheduler_with(30 * TENSOR)

    def forward(model, meet=together.wait):
        x = batch
        for index, layer in enumerate(model.layers):
            meet()
            x = checkpoint(layer, x) if index % 2 else Square.apply(layer(x)).tanh_()
        return x.sum()

    expected = [torch.autograd.grad(forward(m, lambda: None), list(m.parameters())) for m in models]
    for _ in range(3):
        async with scheduler:
            losses = await asyncio.gather(*(asyncio.to_thread(forward, model) for model in models))
            actual = [
                torch.autograd.grad(loss, list(m.parameters()))
                for loss, m in zip(losses, models, strict=True)
            ]
        assert_identical(actual, expected)
        assert 0 < scheduler.report().peak_activation_bytes <= 30 * TENSOR
    assert_clean(scheduler)


async def test_a_forward_beside_an_awaited_backward_keeps_its_recipes():
    first, second, batch = Stack(layers=12), Stack(layers=12), torch.randn(128, 64)
    gates = [(threading.Event(), threading.Event()) for _ in first.layers]
    expected = [torch.autograd.grad(m.layers(batch).sum(), list(m.parameters())) for m in (first, second)]
    scheduler = recomputing()

    async def forward_in_step_with_backward():
        x = batch
        for layer, (reached, release) in zip(second.layers, reversed(gates), strict=True):
            await asyncio.to_thread(reached.wait, 60)
            x = layer(x)
            release.set()
        return x.sum()

    async with scheduler:
        x = batch
        for layer, gate in zip(first.layers, gates, strict=True):
            x = Gate.apply(layer(x), *gate)
        before = scheduler.report().recomputed_bytes
        _, loss = await asyncio.gather(scheduler.backward(x.sum()), forward_in_step_with_backward())
        assert scheduler.report().recomputed_bytes - before >= 20 * TENSOR
        await scheduler.backward(loss)
    assert_identical([tuple(w.grad for w in m.parameters()) for m in (first, second)], expected)


async def test_a_pool_that_is_used_without_asyncio_stays_outside():
    """As in a notebook, where a loop is always running."""
    scheduler, model, is_in_region = recomputing(), Stack(), threading.Event()

    def load():
        assert is_in_region.wait(60)
        return torch.ones(64) * 2

    def region(x):
        is_in_region.set()
        return (x * batch.result(60)).tanh()

    with concurrent.futures.ThreadPoolExecutor(1) as pool, scheduler:
        batch = pool.submit(load)
        checkpoint(region, model()).sum().backward()
    assert_clean(scheduler)


async def test_a_block_ends_though_its_child_is_still_inside():
    scheduler, model, is_inside, is_over = recomputing(), Stack(), threading.Event(), threading.Event()

    def child():
        with scheduler:
            is_inside.set()
            assert is_over.wait(60)

    async with scheduler:
        task = asyncio.create_task(asyncio.to_thread(child))
        await asyncio.to_thread(is_inside.wait, 60)
    assert not torch._C._len_torch_dispatch_stack()
    async with scheduler:
        is_over.set()
        await task
        model().backward()
    assert scheduler.report().recomputed_bytes > 0
    assert_clean(scheduler)


def test_a_replay_may_borrow_the_generator_while_a_draw_waits_for_room():
    def draw(_=None):
        return torch.rand(8, generator=generator)

    def draw_slowly():
        with letting_replays_draw():
            assert_identical(pool.submit(recorded.repeat_in_place, draw, "rand").result(60), first)
        return draw()

    generator = torch.Generator().manual_seed(0)
    expected = draw(), draw()
    first, recorded = watch_draw(generator.manual_seed(0), draw)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_identical((first, watch_draw(generator, draw_slowly)[0]), expected)
