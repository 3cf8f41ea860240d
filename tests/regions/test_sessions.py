"""Handles replay regions early, and sessions share a replay between backward calls."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import threading

import pytest
import torch
import torch.utils.checkpoint

from recomputed import (
    CheckpointError,
    GraphExecGroup,
    checkpoint,
    clear_recompute_session,
    is_recomputing,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from tests.regions.programs import Block, batch, plain_gradients
from tests.support import assert_identical


class Stage:
    """A forward through two regions, whose backward can be taken in parts."""

    def __init__(self, device, call=checkpoint):
        self.blocks = torch.nn.Sequential(Block(), Block()).to(device)
        self.x = batch(device)
        self.expected = plain_gradients(self.blocks, self.x)
        with recompute_handle_collector_ctx() as self.handles:
            self.loss = call(self.blocks[1], call(self.blocks[0], self.x)).sum()

    def replay(self, session_id):
        for handle in self.handles:
            recompute_handle(handle, session_id)

    def input_pass(self):
        assert_identical(torch.autograd.grad(self.loss, self.x, retain_graph=True), self.expected[:1])

    def weight_pass(self, retain_graph=False):
        weights = list(self.blocks.parameters())
        assert_identical(
            torch.autograd.grad(self.loss, weights, retain_graph=retain_graph), self.expected[1:]
        )

    def replays(self):
        return [block.replays for block in self.blocks]

    def alive(self):
        return [block.alive() for block in self.blocks]


@pytest.mark.parametrize("early", [False, True])
def test_a_split_backward_replays_each_region_once(device, replaying, early):
    with replaying:
        stage = Stage(device)
        if early:
            stage.replay("s")
            assert stage.replays() == [1, 1]
        with recompute_session_ctx("s", retain_on_unpack=True) as session_id:
            stage.input_pass()
        with recompute_session_ctx("s"):
            stage.weight_pass()
    assert session_id == "s"
    assert stage.replays() == [1, 1]
    assert stage.alive() == [0, 0]


def test_torchs_checkpoint_replays_twice_for_a_split_backward(device):
    calls = []

    def call(block, x):
        block.register_forward_pre_hook(lambda module, _: calls.append(module))
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)

    stage = Stage(device, call)
    calls.clear()
    stage.input_pass()
    stage.weight_pass()
    assert [calls.count(block) for block in stage.blocks] == [2, 2]


def test_a_split_backward_is_exact_whatever_the_scheduler_does(device, context):
    with context:
        stage = Stage(device)
        stage.replay("s")
        with recompute_session_ctx("s", retain_on_unpack=True):
            stage.input_pass()
        clear_recompute_session("s")
        with recompute_session_ctx("s"):
            stage.weight_pass()
    assert len(stage.handles) == 2


def test_asking_again_does_nothing(device, replaying):
    with replaying:
        stage = Stage(device)
        stage.replay("s")
        stage.replay("s")
        with recompute_session_ctx("s"):
            stage.replay("s")
            stage.weight_pass()
        stage.replay("s")
    assert stage.replays() == [1, 1]


def test_without_retaining_a_used_tensor_is_released_and_replayed_again(device):
    stage = Stage(device)
    stage.replay("s")
    assert stage.alive() == [2, 2]
    with recompute_session_ctx("s"):
        stage.input_pass()
        assert (stage.replays(), stage.alive()) == ([1, 1], [0, 0])
        stage.weight_pass()
    assert stage.replays() == [2, 2]


def test_sessions_are_independent(device):
    stage = Stage(device)
    stage.replay("a")
    stage.replay(("b", 1))
    assert (stage.replays(), stage.alive()) == ([2, 2], [4, 4])
    stage.input_pass()
    assert (stage.replays(), stage.alive()) == ([3, 3], [4, 4])
    clear_recompute_session("a")
    with recompute_session_ctx(("b", 1)):
        stage.weight_pass()
    assert stage.replays() == [3, 3]


@pytest.mark.parametrize("early", [False, True])
def test_clearing_frees_everything_and_can_be_repeated(device, replaying, no_collector, early):
    with replaying:
        stage = Stage(device)
        if early:
            stage.replay("s")
        with recompute_session_ctx("s", retain_on_unpack=True):
            stage.input_pass()
        assert stage.alive() == [2, 2]
        for session_id in ("s", "s", "never used"):
            clear_recompute_session(session_id)
        assert stage.alive() == [0, 0]
        with recompute_session_ctx("s"):
            stage.weight_pass()
    assert stage.replays() == [2, 2]


def test_a_session_that_is_never_cleared_ends_with_its_graph(device, replaying, no_collector):
    with replaying:
        stage = Stage(device)
        stage.replay("s")
        del stage.loss
        assert stage.alive() == [0, 0]
        stage.replay("s")
    assert stage.replays() == [1, 1]


def test_a_session_is_found_from_autograds_own_threads(device):
    class Deep(torch.autograd.Function):
        """Past 60 backward calls inside each other, the engine goes on in a thread of its own."""

        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if ctx.depth:
                with torch.enable_grad():
                    Deep.apply(torch.zeros((), requires_grad=True), ctx.depth - 1).backward()
            else:
                threads.append(threading.get_ident())
                stage.input_pass()
            return grad, None

    stage, threads = Stage(device), []
    stage.replay("s")
    with recompute_session_ctx("s"):
        Deep.apply(torch.zeros((), requires_grad=True), 70).backward()
    assert threads[0] != threading.get_ident()
    assert stage.replays() == [1, 1]


async def test_tasks_have_their_own_sessions(device):
    async def split_backward(session_id):
        stage = Stage(device)
        with recompute_session_ctx(session_id, retain_on_unpack=True):
            await asyncio.sleep(0)
            stage.input_pass()
            await asyncio.sleep(0)
            stage.weight_pass()
        return stage.replays()

    assert await asyncio.gather(split_backward("a"), split_backward("b")) == [[1, 1], [1, 1]]


def test_a_copied_context_does_not_outlive_the_sessions(device):
    stage = Stage(device)
    with recompute_session_ctx("s", retain_on_unpack=True):
        copied = contextvars.copy_context()
    copied.run(stage.input_pass)
    assert stage.alive() == [0, 0]


def test_the_collector_lists_regions_in_forward_order(device, replaying):
    order = []

    def region(name, inner=None):
        def function(x):
            order.extend([name] * is_recomputing())
            return Block().to(device)(inner(x) if inner else x)

        return functools.partial(checkpoint, function)

    with replaying, recompute_handle_collector_ctx() as handles:
        y = region("first")(batch(device)).sin()
        with recompute_handle_collector_ctx() as later:
            y = region("outer", region("inner"))(y)
        assert handles[1:] == later
        for handle in handles:
            recompute_handle(handle, "s")
    assert list(dict.fromkeys(order)) == ["first", "outer", "inner"]
    assert len(handles) == 3


def test_a_failed_or_gradless_forward_leaves_no_handle(device, context):
    def failing(x):
        checkpoint(torch.sin, x)
        raise ZeroDivisionError

    with context, recompute_handle_collector_ctx() as handles:
        with pytest.raises(ZeroDivisionError):
            checkpoint(failing, batch(device))
        with torch.no_grad():
            checkpoint(torch.sin, batch(device))
    assert handles == []


@pytest.mark.parametrize("chosen", [(0,), (1,), (2, 1), (0, 1, 2), (2, 1, 0)], ids=str)
def test_nested_regions_replayed_early(device, replaying, chosen):
    class Outer(Block):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.ModuleList([Block(), Block()])

        def forward(self, x):
            x = super().forward(x)
            for block in self.inner:
                x = checkpoint(lambda a, b, block=block: block(a * b), x, x.cos())
            return x

    outer, x = Outer().to(device), batch(device)
    expected = plain_gradients(outer, x)
    with replaying:
        with recompute_handle_collector_ctx() as handles:
            loss = checkpoint(outer, x).sum()
        for index in chosen:
            recompute_handle(handles[index], "s")
        with recompute_session_ctx("s", retain_on_unpack=True):
            assert_identical(torch.autograd.grad(loss, x, retain_graph=True), expected[:1])
        replays = [block.replays for block in outer.inner]
        with recompute_session_ctx("s"):
            assert_identical(torch.autograd.grad(loss, list(outer.parameters())), expected[1:])
    assert [block.replays for block in outer.inner] == replays
    assert outer.replays == 1


def test_a_handle_replayed_without_grad_or_under_autocast(device, replaying):
    with replaying:
        stage = Stage(device)
        with torch.inference_mode():
            recompute_handle(stage.handles[0], "s")
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            recompute_handle(stage.handles[1], "s")
        with recompute_session_ctx("s"):
            stage.weight_pass()
    assert stage.replays() == [1, 1]


def test_a_retained_tensor_survives_a_kernel_that_overwrites_it(device, replaying):
    class Destructive(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].data.cos_()

    x = batch(device)
    with replaying, recompute_session_ctx("s", retain_on_unpack=True):
        loss = checkpoint(lambda x: Destructive.apply(x * 2), x).sum()
        for _ in range(2):
            assert_identical(torch.autograd.grad(loss, x, retain_graph=True)[0], (x * 2).cos() * 2)


@pytest.mark.parametrize("kind", [GraphExecGroup, torch.utils.checkpoint.GraphExecGroup])
def test_a_group_shares_one_replay_even_between_calls_that_share_tensors(device, replaying, kind):
    with replaying:
        stage, group = Stage(device), kind()
        with group:
            stage.input_pass()
            stage.input_pass()
        with group:
            stage.weight_pass()
    assert stage.replays() == [1, 1]


def test_a_group_frees_its_results_when_it_is_freed(device, no_collector):
    stage = Stage(device)
    with GraphExecGroup():
        stage.input_pass()
        assert stage.alive() == [2, 2]
    assert stage.alive() == [0, 0]


def test_groups_do_not_nest():
    with GraphExecGroup(), pytest.raises(RuntimeError, match="nested"), GraphExecGroup():
        pass


@pytest.mark.parametrize("session_id", [None, [], ("a", {})], ids=str)
def test_a_bad_session_id(session_id):
    stage = Stage("cpu")
    for use in (recompute_session_ctx, clear_recompute_session, stage.replay):
        with pytest.raises(ValueError, match="session_id"):
            use(session_id)


def test_a_foreign_handle_or_a_flag_that_is_no_bool():
    with pytest.raises(ValueError, match="not a handle"):
        recompute_handle(object(), "s")
    with pytest.raises(ValueError, match="retain_on_unpack"):
        recompute_session_ctx("s", retain_on_unpack=1)


@pytest.mark.parametrize("inner", ["a", "b"])
def test_session_contexts_do_not_nest(inner):
    stage = Stage("cpu")
    with recompute_session_ctx("a", retain_on_unpack=True):
        with pytest.raises(CheckpointError, match="do not nest"), recompute_session_ctx(inner):
            pass
        stage.input_pass()
        stage.weight_pass()
    assert stage.replays() == [1, 1]


def test_a_handle_inside_another_sessions_context():
    stage = Stage("cpu")
    with (
        recompute_session_ctx("a"),
        pytest.raises(CheckpointError, match="inside the context of session 'a'"),
    ):
        stage.replay("b")


@pytest.mark.parametrize("early", [False, True])
def test_two_sessions_active_on_one_region(device, replaying, early):
    with replaying:
        stage = Stage(device)

    def use(session_id, inside=lambda: None):
        with recompute_session_ctx(session_id, retain_on_unpack=True):
            stage.input_pass()
            inside()

    if early:
        stage.replay("b")
    with contextlib.ExitStack() as stack:
        thread = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        with pytest.raises(CheckpointError, match="active on one region"):
            use("a", lambda: thread.submit(use, "b").result())
    use("b")
