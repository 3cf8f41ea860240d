"""Blocks become regions by themselves where nothing narrower can rebuild what they save."""

import contextlib
import types

import numpy as np
import pytest
import torch
from torch import nn

from recomputed import BudgetError, CheckpointError, never_recompute
from tests.support import assert_exact, outcome, saved_bytes, scheduler_with

WIDTH, DEPTH = 32, 12


class Block(nn.Module):
    """Its gates are made under `no_grad`, which is also how a Function written in C++ looks."""

    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = (
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.BatchNorm1d(WIDTH),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def gate(self, y):
        return torch.rand_like(y) + y.sigmoid()

    def forward(self, x, cache=None):
        y = self.up(self.norm(x))
        with torch.no_grad():
            gate = self.gate(y)
        return x + self.down(y * gate)


class Model(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))

    def forward(self, rows=64, **kwargs):
        x = torch.randn(rows, WIDTH)
        for block in self.blocks:
            x = block(x, **kwargs)
        return x.square().mean()


def step(model):
    model().backward()


def third_of(model):
    return scheduler_with(saved_bytes(model, step) // 3)


def train(model, scope, steps, rows=64):
    for _ in range(steps):
        with scope:
            model(rows).backward()


def test_the_first_step_fits_and_is_exact():
    model = Model()
    assert assert_exact(model, step, third_of(model), 3).recomputed_bytes


def test_later_steps_are_native_and_leave_the_modules_as_they_were():
    model, plain = Model(), Model()
    plain.load_state_dict(model.state_dict())
    scheduler = third_of(model)
    for each, scope in ((model, scheduler), (plain, contextlib.nullcontext())):
        torch.manual_seed(0)
        train(each, scope, 7)
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True)
    )
    assert all(map(torch.equal, model.buffers(), plain.buffers()))
    assert vars(model.blocks[3]).keys() == vars(plain.blocks[3]).keys()


def test_with_room_or_a_tier_there_are_none_and_they_go_when_room_returns():
    def has_regions(scheduler, rows):
        model.blocks[-1].gate = lambda y: seen.append("_compiled_call_impl" in vars(model.blocks[0])) or y
        with scheduler, torch.no_grad():
            model(rows)
        del model.blocks[-1].gate
        return seen.pop()

    model, seen = Model(), []
    for scheduler in (scheduler_with(), scheduler_with(saved_bytes(model, step) // 3, disk="64MiB")):
        train(model, scheduler, 1)
        assert not has_regions(scheduler, 64)
    train(model, scheduler := third_of(model), 1)
    assert has_regions(scheduler, 64)
    train(model, scheduler, 9, rows=4)
    assert not has_regions(scheduler, 4)


class Counting(Block):
    calls = 0

    def gate(self, y):
        self.calls += 1
        return y.sigmoid()


class Accumulating(Block):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def gate(self, y):
        self.total.add_(1)
        return y.sigmoid()


def hooked():
    block = Block()
    block.up.register_forward_hook(lambda *_: None)
    return block


def excluded():
    block = Block()
    never_recompute(block.down)
    return block


@pytest.mark.parametrize("block", [Counting, Accumulating, hooked, excluded])
def test_a_block_whose_second_call_would_show_gets_no_region(block):
    model = Model(block)
    with pytest.raises(BudgetError):
        train(model, third_of(model), 1)
    assert all(getattr(each, "calls", 1) == 1 == getattr(each, "total", 1) for each in model.blocks)


def test_a_block_that_is_given_a_cache_gets_no_region():
    model = Model()
    with pytest.raises(BudgetError), third_of(model):
        model(cache=types.SimpleNamespace()).backward()


def test_a_block_that_does_not_repeat_itself_raises():
    class Drifting(Block):
        def gate(self, y):
            return y.sigmoid() + np.random.default_rng().random()

    model = Model(Drifting)
    with pytest.raises(CheckpointError, match="Drifting does not repeat itself"):
        outcome(model, step, third_of(model))
