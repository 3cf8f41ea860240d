"""A step that differs from the planned one is exact, stays in its budget, and leaves nothing behind."""

import contextlib
import itertools
import weakref

import pytest
import torch

from recomputed import BudgetError, CheckpointError, CheckpointPolicy
from tests.engine.programs import CASES, SETTLING_STEPS, assert_step_is_exact
from tests.models import Stack, train
from tests.offload.faults import failing
from tests.scheduler.leftovers import assert_clean
from tests.support import (
    always,
    assert_exact,
    assert_identical,
    offloading,
    on_a_thread,
    outcome,
    recomputing,
    saved_bytes,
    scheduler_with,
)


@pytest.mark.parametrize("name", [name for name in CASES if name != "fused"])  # Its buffers have one length.
def test_with_other_sizes(name, device):
    case = CASES[name]
    with case.settled(device) as (model, scheduler):
        for length in (9, 16, 13):
            assert_step_is_exact(model, lambda model, length=length: case.step(model, length), scheduler)
            assert_clean(scheduler)


def settled(model, share, **options):
    scheduler = scheduler_with(int(share * saved_bytes(model, train(128))), **options)
    assert_exact(model, train(128), scheduler, SETTLING_STEPS)
    return scheduler


@pytest.mark.parametrize("layer", [0, 3, 7])
def test_when_the_program_holds_on_to_a_tensor_and_writes_it(device, layer):
    def step(model):
        held = []
        model.layers[layer][1].register_forward_hook(lambda module, inputs, output: held.append(inputs[0]))
        loss = model(128)
        held[0].data.mul_(2)
        loss.backward()

    model = Stack().to(device)
    scheduler = settled(model, 0.6)
    assert_step_is_exact(model, step, scheduler)


def test_when_the_program_lets_go_of_what_it_held(device):
    def holding(model):
        held = []
        for layer in model.layers:
            layer[1].register_forward_hook(lambda module, inputs, output: held.extend((inputs[0], output)))
        model(128).backward()

    model = Stack().to(device)
    scheduler = scheduler_with(saved_bytes(model, train(128)) // 2)
    assert_exact(model, holding, scheduler, SETTLING_STEPS)
    assert assert_step_is_exact(model, train(128), scheduler).recomputed_bytes


def test_a_step_that_goes_on_for_longer_can_drop_what_it_saved_under_its_plan(device):
    model = Stack().to(device)
    scheduler = settled(model, 1.2)
    report = assert_step_is_exact(
        model, lambda model: sum(model(128) for _ in range(4)).backward(), scheduler
    )
    assert report.kept_bytes + report.recomputed_bytes == 4 * saved_bytes(model, train(128))


def test_a_policy_that_changes_its_mind_is_followed_and_asked_once(device):
    asked = []

    def policy(saved):
        asked.append(saved)
        return CheckpointPolicy.MUST_SAVE if len(asked) > turn else CheckpointPolicy.PREFER_RECOMPUTE

    model, turn = Stack().to(device), 10**9
    scheduler = settled(model, 4, policy=policy)
    each_step, all_bytes = len(asked) // SETTLING_STEPS, scheduler.report().recomputed_bytes
    asked.clear()
    turn = 6
    report = assert_step_is_exact(model, train(128), scheduler)
    assert len(asked) == each_step
    assert report.recomputed_bytes == all_bytes - sum(saved.nbytes for saved in asked[turn:])


def test_a_saved_tensor_that_is_written_raises(device):
    model = Stack().to(device)
    scheduler, seen = settled(model, 4), []
    model.layers[3].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"), scheduler:
        loss = model(128)
        torch.autograd.graph.increment_version(seen.pop())
        loss.backward()


def test_a_weight_that_is_written_unseen_is_named(device):
    model = Stack().to(device)
    scheduler = settled(model, 4, policy=always(CheckpointPolicy.PREFER_RECOMPUTE))
    with pytest.raises(CheckpointError, match="modified in place"), scheduler:
        loss = model(128)
        torch.autograd.graph.increment_version(model.layers[2][0].bias)
        loss.backward()


def test_an_op_that_raises_does_so_as_usual_and_frees_the_graph(device):
    model = Stack().to(device)
    scheduler = settled(model, 0.6)
    with model.layers[4].register_forward_pre_hook(lambda module, inputs: inputs[0][:, :5]):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), scheduler:
            model(128)
        assert_clean(scheduler)
    assert_step_is_exact(model, train(128), scheduler)


def test_a_batch_that_cannot_fit_is_a_budget_error(device):
    model = Stack().to(device)
    scheduler = settled(model, 0.6)
    with pytest.raises(BudgetError):
        outcome(model, train(128 * 32), scheduler)
    assert_step_is_exact(model, train(128), scheduler)


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("call", ["write", "read"])
def test_when_the_disk_fails(call, after):
    def policy(saved):
        return CheckpointPolicy.MUST_SAVE if saved.op is None else CheckpointPolicy.PREFER_CPU_OFFLOAD

    def step(model):
        model.layers(model.layers[0][0].weight.repeat(2, 1)).sum().backward()

    model = Stack(layers=16)
    scheduler = scheduler_with(saved_bytes(model, step) // 4, disk="64MiB", policy=policy)
    assert_exact(model, step, scheduler, SETTLING_STEPS)
    with failing(call, after=after), pytest.warns(RuntimeWarning, match="Offloading has stopped short"):
        assert_step_is_exact(model, step, scheduler)
    assert_clean(scheduler)


@pytest.mark.parametrize("ops_after", range(10))
def test_when_the_program_lets_go_of_a_slices_base_after_the_block(ops_after):
    def gradient(block):
        layer.zero_grad()
        with block:
            wide = layer(x)
            y = wide[:, :16].sin()
            for _ in range(ops_after):
                y = y.sin()
            loss = y.sum()
        del wide, y
        loss.backward()
        return layer.weight.grad

    layer, x = torch.nn.Linear(8, 1024), torch.randn(64, 8)
    with contextlib.closing(offloading()) as scheduler:
        assert_identical(gradient(scheduler), gradient(contextlib.nullcontext()))


@pytest.mark.usefixtures("first_drops_unchecked")
def test_when_another_thread_writes_a_kept_tensor_that_a_dropped_one_was_made_from():
    def step(model):
        source = model.layers[0][0](torch.randn(128, 64))
        unused, loss = source.sin(), (source * 2).sin().sum()
        on_a_thread(source.detach().mul_, 3)
        del source
        (loss + model(128)).backward()
        del unused

    def all_but_matmuls(saved):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(saved.op) else CheckpointPolicy.PREFER_RECOMPUTE

    assert_exact(Stack(), step, scheduler_with(policy=all_but_matmuls), steps=2)


def test_when_backward_needs_what_is_away_while_another_graph_fills_the_budget():
    def step(model):
        for module in model.layers.modules():
            module.register_forward_hook(lambda *call: made.add(call[2].untyped_storage()))
        first, second = model(2048), model(2048)
        first.backward()
        second.backward()

    def first_half_away(saved):
        return CheckpointPolicy.PREFER_CPU_OFFLOAD if next(saves) < 16 else CheckpointPolicy.PREFER_SAVE

    def count_what_is_alive(reload):
        levels.append(reload.nbytes + sum(storage.nbytes() for storage in made))

    model, saves, made, levels = Stack(), itertools.count(), weakref.WeakSet(), []
    limit_bytes = saved_bytes(model, train(2048)) // 2
    with contextlib.closing(scheduler_with(limit_bytes, disk="1GiB", policy=first_half_away)) as scheduler:
        scheduler.register_prefetch_hook(count_what_is_alive)
        assert assert_exact(model, step, scheduler).reloads_on_demand
    assert limit_bytes // 2 < max(levels) <= limit_bytes


def test_when_a_hook_updates_a_weight_that_a_replay_has_yet_to_read(device):
    def step(model):
        def update(gradient):
            model.layers[3][0].bias.detach().add_(1)

        loss = model(128)
        loss.register_hook(update)
        loss.backward()

    model, scheduler = Stack().to(device), recomputing()
    assert_exact(model, train(128), scheduler, SETTLING_STEPS)
    with pytest.raises(CheckpointError, match=r"a parameter of shape .* has been modified in place"):
        outcome(model, step, scheduler)


def test_when_numpy_writes_a_weight_for_the_first_time_after_steps_without_checksums():
    model, scheduler = Stack(), recomputing()
    for _ in range(SETTLING_STEPS):
        with scheduler:
            model(16).backward()
    with pytest.raises(CheckpointError, match="with no new version"), scheduler:
        loss = model(16)
        model(16)  # Now all of the first graph has been dropped.
        model.layers[3][0].bias.detach().numpy()[:] += 1
        loss.backward()
