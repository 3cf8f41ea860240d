"""A kernel that writes behind the dispatcher, outside any Function: only the first drop's check sees it."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy

from recomputed import CheckpointError
from tests.hazards.kernels import through_pointer
from tests.support import always, assert_exact, first_drops_unchecked, recomputing, scheduler_with

WIDTH, STEPS = 32, 6
TENSOR_BYTES = 4 * WIDTH * WIDTH


def launch(x):
    through_pointer(x)[: WIDTH // 2] *= 0.5


def reverse(x):
    rows = through_pointer(x)
    rows[:] = rows[::-1].copy()


def layers(count):
    return nn.Sequential(*(m for _ in range(count) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def written_out(model):
    x = model[0](torch.randn(WIDTH, WIDTH)).sin()
    x = model[2](x.cos()).sin()
    x = model[4](x.cos())
    launch(x)
    x.sin().exp().sum().backward()


def in_a_loop(model):
    x = torch.randn(WIDTH, WIDTH)
    for number, linear in enumerate(model[::2]):
        x = linear(x)
        if number == 4:
            launch(x)
        x = x.sin()
    x.sum().backward()


def from_a_hook(model):
    model[8].register_forward_hook(lambda module, args, output: launch(output))
    model(torch.randn(WIDTH, WIDTH)).exp().sum().backward()


def with_shared_weights(model):
    x = torch.randn(WIDTH, WIDTH)
    for number in range(6):
        x = model[0](x)
        if number == 4:
            launch(x)
        x = x.sin()
    x.sum().backward()


def in_a_second_result(model):
    x = model[0](torch.randn(WIDTH, WIDTH))
    first, second = torch._foreach_mul([x, x], 2.0)
    launch(second)
    x = first.sin()
    del first
    x = model[2:](x) * second.sin()
    del second
    x.sum().backward()


@pytest.mark.parametrize(
    "step", [written_out, in_a_loop, from_a_hook, with_shared_weights, in_a_second_result]
)
def test_a_result_is_checked_although_others_like_it_have_passed(step):
    report = assert_exact(layers(6), step, recomputing(), STEPS)
    assert report.recomputed_bytes


@pytest.mark.parametrize("written", range(1, 12, 2))
def test_the_planner_does_not_drop_a_later_layer_that_was_written(written):
    def step(model):
        x = torch.randn(WIDTH, WIDTH)
        for number, linear in enumerate(model[::2]):
            x = linear(x) * 2
            if number == written:
                launch(x)
            x = x.sin()
        x.sum().backward()

    report = assert_exact(layers(12), step, scheduler_with(16 * TENSOR_BYTES), STEPS)
    assert report.recomputed_bytes


@pytest.mark.parametrize("write", [launch, reverse], ids=["scaled", "reversed"])
def test_with_no_room_for_a_check_a_step_raises_and_the_next_are_exact(write):
    def step(model):
        x = torch.randn(WIDTH, WIDTH)
        for number, linear in enumerate(model[::2]):
            x = linear(x) * 2
            if number == 5:
                write(x)
            x = x.sin()
        x.sum().backward()

    model, scheduler = layers(8), recomputing()
    with first_drops_unchecked():
        for expected in (pytest.raises(CheckpointError, match="gave other bytes"), contextlib.nullcontext()):
            with expected:
                report = assert_exact(model, step, scheduler, STEPS)
    assert report.recomputed_bytes


def test_a_mismatch_leaves_the_same_op_at_another_place_to_be_recomputed():
    def step(model):
        x = model[0](torch.randn(WIDTH, WIDTH)).sin()
        x = model[2](x)
        if is_written:
            launch(x)
        x = model[4](x.sin())
        x = x.sin().sum()
        x.backward()

    recomputed_bytes = {}
    for is_written in (False, True):
        recomputed_bytes[is_written] = assert_exact(layers(3), step, recomputing()).recomputed_bytes
    assert recomputed_bytes[False] - recomputed_bytes[True] == TENSOR_BYTES


def replays_in_forward(model, scheduler):
    with scheduler:
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
        ) as profile:
            loss = model(torch.randn(WIDTH, WIDTH)).sum()
        loss.backward()
    return sum(len(event.cpu_children) for event in profile.events() if event.name == "recomputed::verify")


def test_each_result_is_checked_once():
    model = layers(4)
    with contextlib.closing(recomputing()) as scheduler:
        assert [replays_in_forward(model, scheduler) > 0 for _ in range(3)] == [True, False, False]


def test_the_checks_of_a_long_chain_do_not_grow_with_its_square():
    shorter, longer = (replays_in_forward(layers(count), recomputing()) for count in (100, 200))
    assert longer < 2 * shorter


def test_a_check_leaves_room_for_the_results_that_wait_their_turn(monkeypatch):
    saves, alive, counts, empty_like = 12, weakref.WeakSet(), [], torch.empty_like

    def counted(x):
        result = empty_like(x)
        alive.add(result.untyped_storage())
        counts.append(len(alive))
        return result

    def make(x):
        result = torch.empty_like(x)
        through_pointer(result)[:] = through_pointer(x)
        return result

    class Block(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(*(make(x) for _ in range(saves)))
            return make(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * sum(ctx.saved_tensors)

    def step(model):
        x = model(torch.randn(WIDTH, WIDTH))
        for _ in range(4):
            x = Block.apply(x)
        x.sum().backward()

    monkeypatch.setattr(torch, "empty_like", counted)
    model, scheduler = (
        layers(1),
        scheduler_with(20 * TENSOR_BYTES, policy=always(CheckpointPolicy.PREFER_RECOMPUTE)),
    )
    for _ in range(STEPS):
        with scheduler:
            step(model)
    assert saves < max(counts) <= 20
