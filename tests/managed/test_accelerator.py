"""Managed state on the simulated accelerator, which raises for any two accesses that no event orders."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from offload import Store, pinned_homes
from offload.homes import Place
from offload.pinned_homes import PinnedHome, PinnedHomes
from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from recomputed._native.uses import memory_swap
from tests.managed import test_tensors
from tests.managed.loops import WEIGHT_BYTES, Net, adamw, offloaded_bytes, start
from tests.simulated import SimulatedAccelerator
from tests.simulated.checker import RaceError
from tests.support import assert_identical

DEEP = functools.partial(Net, 24)


def budget_of(weights, host="64MiB"):
    return MemoryBudget(total=weights * WEIGHT_BYTES, host=host)


@pytest.mark.parametrize(
    ("weights", "moved"),
    [(200, [False] * 3), (80, [True, False, False]), (44, [True, True, False]), (18, [True] * 3)],
)
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["for-loop", "fused"])
def test_the_loop_is_exact_and_stays_under_total(weights, moved, options, path):
    make_optimizer = functools.partial(adamw, **options)
    expected = start(None, make_optimizer, DEEP, rows=8)
    expected.step(5)
    with SimulatedAccelerator(seed=weights) as device:
        loop = start(budget_of(weights), make_optimizer, DEEP, rows=8)
        device.reset_peak()
        loop.step(5)
        report = loop.block.report()
        assert device.peak_bytes <= weights * WEIGHT_BYTES
        assert [nbytes > 0 for nbytes in offloaded_bytes(report)] == moved
        assert report.pinned_bytes == device.pinned_bytes
        assert_identical(loop.model.state_dict(), expected.model.state_dict())
        loop.block.close()
        assert device.pinned_bytes == 0
        assert_identical(loop.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])


def on_a_stream_of_its_own(loop):
    loop.step()
    device = loop.block._steps.last.runtime.device if isinstance(loop.block, RecomputeScheduler) else None
    with contextlib.ExitStack() as stack:
        if device is not None:
            first, own = device.current_stream(), device.new_stream()
            own.wait_on(first.record())
            stack.callback(lambda: first.wait_on(own.record()))
            stack.enter_context(device.use_stream(own))
        loop.step(2)
    loop.step()


@pytest.mark.parametrize(
    "program",
    [
        *(test_tensors.accumulating, test_tensors.evaluating, test_tensors.with_backward_after_the_block),
        *(test_tensors.with_no_block, on_a_stream_of_its_own),
    ],
)
@pytest.mark.parametrize("progress", [0, 0.5])
def test_an_unedited_program_gets_the_plain_results(program, progress, path):
    expected = start(None, make_model=DEEP, rows=8)
    results = program(expected)
    with SimulatedAccelerator(progress=progress) as device:
        loop = start(budget_of(30), make_model=DEEP, rows=8)
        assert_identical(program(loop), results)
        assert device.pinned_bytes
        assert_identical(loop.model.state_dict(), expected.model.state_dict())
        loop.block.close()


class Accumulating(torch.autograd.Function):
    """Its backward adds to the weights' gradients as a fused kernel does: no op announces that."""

    @staticmethod
    def forward(ctx, x, *weights):
        ctx.weights = weights
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.autograd._enable_record_function(False)
        for weight in ctx.weights:
            weight.grad.add_(gradient.sum())
        torch.autograd._enable_record_function(True)
        return gradient, *[None] * len(ctx.weights)


def test_a_function_that_adds_to_a_gradient_unheard_loses_nothing():
    def run(budget):
        loop = start(budget, make_model=DEEP, rows=8)
        loop.backward()
        layers = loop.model.layers[2:]
        for layer in layers:
            layer.register_forward_hook(lambda _, __, x: Accumulating.apply(x, *layers.parameters()))
        for _ in range(3):
            loop.backward()
        return loop

    expected = run(None).outcome()["gradients"]
    with SimulatedAccelerator(progress=0):
        loop = run(budget_of(30))
        assert offloaded_bytes(loop.block.report())[1]
        assert_identical([weight.grad for weight in loop.model.parameters()], expected)
        loop.block.close()


def test_with_no_tier_the_error_names_host_and_with_a_disk_too():
    with SimulatedAccelerator():
        for disk in (0, "1GiB"):
            with pytest.raises(BudgetError, match='add host="'):
                start(MemoryBudget(total=30 * WEIGHT_BYTES, host=0, disk=disk))


def test_when_pinning_is_refused_the_update_is_whole():
    expected = start(rows=8)
    expected.step()
    with SimulatedAccelerator(fail_pinning=True):
        loop = start(budget_of(36), rows=8)
        with pytest.warns(RuntimeWarning) as caught:
            loop.step()
        assert "the simulator refuses" in str(caught[0].message)
        assert_identical(loop.model.state_dict(), expected.model.state_dict())
        with pytest.raises(BudgetError, match="the simulator refuses"):
            loop.step()


# Each wait is needed: a scenario passes with it, and fails without it.


@contextlib.contextmanager
def homed():
    with SimulatedAccelerator(progress=0) as device, Store(device, host_bytes=1 << 20) as store:
        homes = PinnedHomes(device, store, functools.partial(device.swap, memory_swap()))
        yield device, homes


def sent(homes, tensor):
    home = homes.take(tensor.untyped_storage())
    home.send()
    home.land()
    assert home.place is Place.AWAY
    return home


def written_on_an_unknown_stream():
    with homed() as (device, homes):
        with device.use_stream(device.new_stream()):
            x = torch.ones(4096)
        sent(homes, x)


def written_just_before_it_leaves():
    with homed() as (_, homes):
        home = homes.take((x := torch.ones(4096)).untyped_storage())
        x += 1
        home.send()


def written_in_place_just_before_it_returns():
    with homed() as (_, homes):
        home = sent(homes, x := torch.ones(4096))
        x += 1
        home.fetch()


def read_after_each_move():
    with homed() as (_, homes):
        home = sent(homes, x := torch.ones(4096))
        assert x.sum() == 4096
        home.fetch()
        home.use(writes=False)
        assert x.sum() == 4096


def read_on_a_new_stream():
    with homed() as (device, homes):
        sent(homes, x := torch.ones(4096))
        with device.use_stream(device.new_stream()):
            homes.note_stream()
            x.sum()


def unpinned_after_a_read():
    with homed() as (_, homes):
        sent(homes, x := torch.ones(4096))
        x.sum()
        del x
        homes.release_unused()


WAITS = [
    (PinnedHomes, "_wait_for_unknown_users", written_on_an_unknown_stream),
    (PinnedHome, "_wait_for_writers", written_just_before_it_leaves),
    (PinnedHome, "_wait_for_users_of_home", written_in_place_just_before_it_returns),
    (PinnedHome, "_make_users_wait", read_after_each_move),
    (PinnedHomes, "_catch_up", read_on_a_new_stream),
    (pinned_homes, "_wait_for_all_readers", unpinned_after_a_read),
]


@pytest.mark.parametrize(("owner", "wait", "scenario"), WAITS, ids=[wait for _, wait, _ in WAITS])
def test_each_wait_is_needed(owner, wait, scenario):
    scenario()
    with mock.patch.object(owner, wait, lambda *_: None), pytest.raises((RaceError, AssertionError)):
        scenario()


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
def test_on_a_gpu_the_loop_is_exact_and_stays_under_total(device, options):
    def run(headroom_bytes):
        torch.cuda.empty_cache()
        budget = headroom_bytes and MemoryBudget(total=torch.cuda.memory_reserved(device) + headroom_bytes)
        loop = start(budget, functools.partial(adamw, **options), lambda: Net(31, 2048).to(device))
        torch.cuda.reset_peak_memory_stats(device)
        loop.step(6)
        if budget:
            assert torch.cuda.max_memory_reserved(device) <= budget.total
            assert all(offloaded_bytes(loop.block.report()))
        return {name: weight.cpu() for name, weight in loop.model.state_dict().items()}

    expected = run(None)
    assert_identical(run(400 << 20), expected)
