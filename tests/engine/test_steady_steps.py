"""Steps run in C++, wherever they are started from, and go by their plans."""

import asyncio
import contextlib
import logging
import random
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recomputed import CheckpointPolicy, RecomputeScheduler
from recomputed._compat import settings
from recomputed._plan import learner
from recomputed._step.hooks import ThreadHooks
from tests.engine.programs import CASES, SETTLING_STEPS, assert_step_is_exact
from tests.models import Decoder, Stack, train
from tests.scheduler.leftovers import assert_clean
from tests.support import always, assert_exact, assert_identical, outcome, saved_bytes, scheduler_with

RECOMPUTE = always(CheckpointPolicy.PREFER_RECOMPUTE)


@pytest.mark.parametrize("name", CASES)
def test_no_op_reaches_python_even_in_a_first_step(name, device):
    case = CASES[name]
    with case.settled(device) as (model, settled):
        scheduler = RecomputeScheduler(settled.budget, policy=case.policy and always(case.policy))
        with (
            contextlib.closing(scheduler),
            mock.patch.object(ThreadHooks, "_resend", side_effect=AssertionError),
        ):
            assert assert_step_is_exact(model, case.step, scheduler).memory[-1][1] == 0
        assert_clean(scheduler)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_under_a_mode_of_the_users(device):
    def step(model):
        with Passing():
            loss = model(16)
        loss.backward()

    assert assert_exact(Decoder().to(device), step, scheduler_with(policy=RECOMPUTE), 3).recomputed_bytes


def test_under_total(device):
    assert assert_exact(Stack().to(device), train(128), RecomputeScheduler(), 3).kept_bytes


def test_in_a_task_while_another_runs_ops(device):
    model, scheduler = Stack().to(device), scheduler_with(policy=RECOMPUTE)

    async def train_once(model):
        async with scheduler:
            x = model.layers[:4](torch.ones(8, 64, device=device))
            await asyncio.sleep(0)
            model.layers[4:](x).sum().backward()

    async def both(model):
        async def other():
            torch.ones(3, requires_grad=True).exp().sum().backward()

        await asyncio.gather(train_once(model), other())

    plain = contextlib.nullcontext()
    expected = outcome(model, lambda m: m.layers(torch.ones(8, 64, device=device)).sum().backward(), plain)
    for _ in range(3):
        assert_identical(outcome(model, lambda model: asyncio.run(both(model)), plain), expected)
    assert scheduler.report().recomputed_bytes


def test_with_backward_after_the_block_and_a_branch_that_outlives_its_step(device):
    model, scheduler, kept = Stack().to(device), scheduler_with(policy=RECOMPUTE), []

    def step(model, scope):
        with scope:
            loss, unused = model(32), model.layers[0](torch.ones(4, 64, device=device))
        kept[:] = [unused]
        loss.backward()

    plain = contextlib.nullcontext()
    for _ in range(4):
        actual, survivor = outcome(model, lambda model: step(model, scheduler), plain), kept.pop()
        assert_identical(actual, outcome(model, lambda model: step(model, plain), plain))
        kept[:] = [survivor]
        del survivor
    assert scheduler.report().recomputed_bytes


def test_lengths_that_vary_are_not_planned_again(device, caplog):
    model, lengths = Decoder(3).to(device), random.Random(0)
    scheduler = scheduler_with(saved_bytes(model, train(16)) // 2)
    for length in [16] * 4 + [*range(16, 8, -1)] * 2:
        assert_step_is_exact(model, train(length), scheduler)
    with caplog.at_level(logging.DEBUG, "recomputed"):
        reports = [assert_step_is_exact(model, train(lengths.randint(9, 16)), scheduler) for _ in range(12)]
    assert len({report.kept_bytes + report.recomputed_bytes for report in reports}) > 3
    assert not caplog.records


def test_steps_that_skip_layers_keep_their_advice_and_are_seldom_planned_again(device, monkeypatch):
    def without(skipped):
        def step(model):
            x = torch.randn(128, 64, device=device)
            for number, layer in enumerate(model.layers):
                x = x if number in skipped else layer(x)
            x.sum().backward()

        return step

    # With measured times, which layers the plan drops would depend on the clock.
    take_times = learner.Pattern.take_times
    monkeypatch.setattr(learner.Pattern, "take_times", lambda self, _, launch: take_times(self, [], launch))
    model, choices = Stack(24).to(device), random.Random(0)
    scheduler = scheduler_with(3 * saved_bytes(model, without(())) // 4)
    whole_bytes = assert_exact(model, without(()), scheduler, SETTLING_STEPS).recomputed_bytes
    # All of this one would fit, so only advice drops anything in its first half.
    report = assert_step_is_exact(model, without({1, *range(17, 24)}), scheduler)
    assert report.recomputed_bytes >= whole_bytes // 4 > 0

    monkeypatch.setattr(learner, "Pattern", made := mock.Mock(wraps=learner.Pattern))
    for _ in range(30):
        assert_step_is_exact(model, without(choices.sample(range(24), 3)), scheduler)
    assert 0 < made.call_count <= 5


def test_a_short_batch_does_not_recompute_for_a_long_one(device):
    model = Stack().to(device)
    scheduler = scheduler_with(saved_bytes(model, train(128)) // 2)
    assert assert_exact(model, train(128), scheduler, SETTLING_STEPS).recomputed_bytes
    for rows in (32, 128, 32):
        assert bool(assert_step_is_exact(model, train(rows), scheduler).recomputed_bytes) == (rows == 128)


def test_a_late_long_branch_does_not_slow_the_steps_after_it(device):
    def towers(rows):
        return lambda model: (model(128) + model(rows)).backward()

    model = Stack().to(device)
    scheduler = scheduler_with(int(1.5 * saved_bytes(model, train(128))))
    assert assert_exact(model, towers(256), scheduler, SETTLING_STEPS).recomputed_bytes
    report = assert_exact(model, towers(8), scheduler, 8)
    assert report.recomputed_bytes == 0


def test_what_is_dropped_is_really_freed(device):
    model, storages = Stack().to(device), []
    scheduler = scheduler_with(policy=RECOMPUTE)
    for layer in model.layers:
        layer[0].register_forward_hook(lambda *call: storages.append(weakref.ref(call[2].untyped_storage())))
    for _ in range(3):
        storages.clear()
        with scheduler:
            loss = model(128)
            alive = sum(storage() is not None for storage in storages)
            loss.backward()
    # The program lets go of the last one after the last tensor is saved.
    assert alive == 1


@pytest.mark.parametrize("setting", range(len(settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)))
def test_every_setting_is_noticed(setting):
    read, write = (settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)[setting]
    before = read()
    others = {torch.float32: torch.float64, "highest": "medium", "none": "bf16", "ieee": "bf16"}
    other = not before if isinstance(before, bool) else others.get(before) or before + 1
    model, scheduler, seen = Stack(), scheduler_with(policy=RECOMPUTE), []
    everything = settings.Settings(settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)
    assert_exact(model, train(8), scheduler, 2)
    applied = settings.Settings.applied

    def spy(own, values):
        seen.append(values[setting])
        return applied(own, values)

    with (
        everything.applied(everything.read()),
        mock.patch.object(settings.Settings, "applied", spy),
        scheduler,
    ):
        loss = model(8)
        gradient = torch.ones_like(loss)
        try:
            write(other)
        except RuntimeError as error:
            pytest.skip(str(error))
        loss.backward(gradient)
    assert set(seen) == {before}
