"""Another thread or task draws random numbers in the middle of a replay."""

import asyncio
import concurrent.futures
import contextlib
import functools
import random
import threading

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

from recomputed import (
    CheckpointError,
    checkpoint,
    create_selective_checkpoint_contexts,
    is_recomputing,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from tests.regions.programs import OpaqueSine, batch
from tests.support import assert_identical, on_a_thread, scheduler_with

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rand": lambda x: x * torch.rand(x.shape, device=x.device),
    "randn_like": lambda x: x * torch.randn_like(x),
    "randperm": lambda x: x[torch.randperm(len(x), device=x.device)],
    "none": lambda x: x * 2,
}
SELECTIVE = {
    "context_fn": functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.rand.default, torch.ops.aten.randn_like.default]
    )
}


def noisy(draw, meanwhile):
    def function(x):
        x = OpaqueSine.apply(draw(x))
        if is_recomputing():
            meanwhile()
        return OpaqueSine.apply(draw(x) + 1)

    return function


def plain_outcome(device, draw):
    torch.manual_seed(0)
    x = batch(device)
    gradient = torch.autograd.grad(noisy(draw, None)(x).sum(), x)
    return gradient, [torch.rand(3, device=device) for _ in range(2)]


@pytest.mark.parametrize("options", [{}, SELECTIVE], ids=["whole", "selective"])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_handle_on_a_worker_leaves_the_programs_draws_alone(replaying, device, draw, options):
    expected, drawn = plain_outcome(device, DRAWS[draw]), []
    function = noisy(
        DRAWS[draw], lambda: drawn or drawn.append(on_a_thread(lambda: torch.rand(3, device=device)))
    )
    torch.manual_seed(0)
    x = batch(device)
    with replaying:
        with recompute_handle_collector_ctx() as handles:
            loss = checkpoint(function, x, **options).sum()
        on_a_thread(recompute_handle, handles[0], "early")
        assert len(drawn) == 1
        with recompute_session_ctx("early"):
            gradient = torch.autograd.grad(loss, x)
    assert_identical((gradient, [*drawn, torch.rand(3, device=device)]), expected)


@pytest.mark.parametrize("draw", ["dropout", "none"])
def test_a_replay_on_the_forwards_thread_that_is_disturbed_runs_again(device, draw):
    expected, _ = plain_outcome(device, DRAWS[draw])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        function = noisy(DRAWS[draw], lambda: pool.submit(torch.rand, 3, device=device).result())
        pool.submit(int).result()
        torch.manual_seed(0)
        x = batch(device)
        assert_identical(torch.autograd.grad(checkpoint(function, x).sum(), x), expected)


def test_a_draw_by_another_thread_during_the_forward_is_an_error(device):
    def function(x):
        if not is_recomputing():
            pool.submit(torch.rand, 3, device=device).result()
        return F.dropout(x, 0.5).sin()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        loss = checkpoint(function, batch(device)).sum()
        with pytest.raises(CheckpointError, match="Another thread may have drawn"):
            loss.backward()


def test_a_region_that_draws_nothing_does_not_mind_who_does(device):
    def function(x):
        pool.submit(torch.rand, 3).result()
        return x.sin()

    x = batch(device)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        (gradient,) = torch.autograd.grad(checkpoint(function, x).sum(), x)
    assert_identical(gradient, x.detach().cos())


def test_pythons_generator_has_no_private_copy_so_a_disturbed_worker_raises(replaying, device):
    function = noisy(lambda x: x * random.random(), lambda: on_a_thread(random.random))
    with replaying, recompute_handle_collector_ctx() as handles:
        loss = checkpoint(function, batch(device)).sum()
    with pytest.raises(CheckpointError, match="Another thread may have drawn"):
        on_a_thread(recompute_handle, handles[0], "early")
    if not isinstance(replaying, contextlib.nullcontext):  # It already has the tensors of that replay.
        with pytest.raises(CheckpointError, match="Another thread may have drawn"):
            loss.backward()


class Reversible(torch.autograd.Function):
    """Winds the random state back by hand."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.state = function, torch.get_rng_state()
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        now, x = torch.get_rng_state(), ctx.saved_tensors[0].detach().requires_grad_()
        torch.set_rng_state(ctx.state)
        with torch.enable_grad():
            y = ctx.function(x)
        torch.set_rng_state(now)
        return None, *torch.autograd.grad(y, x, grad)


REWINDERS = {
    "torch's checkpoint": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
    "reentrant": functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    "by hand": Reversible.apply,
}


@pytest.mark.parametrize("rewinder", REWINDERS)
async def test_the_loop_waits_while_an_awaited_backward_has_wound_the_state_back(rewinder):
    def function(x):
        if threading.current_thread() is not threading.main_thread():
            # A loop that is free takes these two in order, and one that is held takes neither.
            passed = threading.Event()
            loop.call_soon_threadsafe(lambda: drawn.append(torch.rand(3)))
            loop.call_soon_threadsafe(passed.set)
            passed.wait(0.2)
        return F.dropout(x, 0.5).sin()

    loop, drawn, x = asyncio.get_running_loop(), [], torch.randn(8, 8, requires_grad=True)
    torch.manual_seed(0)
    expected = torch.autograd.grad(function(x).sum(), x)[0], [torch.rand(3)]
    torch.manual_seed(0)
    with contextlib.closing(scheduler_with()) as scheduler:
        async with scheduler:
            await scheduler.backward(REWINDERS[rewinder](function, x).sum())
    assert_identical((x.grad, drawn), expected)
