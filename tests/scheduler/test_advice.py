"""What a step that does not fit is told, and what the next steps make of it."""

import random
import re
import warnings
import weakref

import pytest
import torch
from torch import nn

from offload.cpu import CpuDevice
from recomputed import (
    BudgetError,
    RecomputeScheduler,
    checkpoint,
    never_recompute,
)
from recomputed._step import slowdown
from tests.models import ConvNet, Decoder, MixtureOfExperts, Stack
from tests.support import KiB, scheduler_with


@never_recompute
class Opaque(torch.autograd.Function):
    """As a fused kernel does, it fills its result where no op shows it."""

    @staticmethod
    def forward(ctx, x):
        y = torch.empty_like(x)
        y.numpy()[:] = x.detach().tanh().numpy()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0].square())


class Fused(nn.Linear):
    def forward(self, x):
        return Opaque.apply(super().forward(x))


class Kernels(nn.Module):
    def __init__(self, call=lambda layer, x: layer(x)):
        super().__init__()
        self.call, self.layers = call, nn.ModuleList(Fused(32, 32) for _ in range(24))

    def forward(self, length):
        x = torch.randn(4 * length, 32)
        for layer in self.layers:
            x = self.call(layer, x)
        return x.sum()


class Recurrent(nn.LSTMCell):
    def __init__(self):
        super().__init__(32, 32)

    def forward(self, length):
        state = None
        for x in torch.randn(12, length, 32):
            state = super().forward(x, state)
        return state[0].sum()


class Branches(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(32, 32) for _ in range(16))

    def forward(self, length):
        x = torch.randn(length, 32)
        return torch.stack([branch(x).tanh() for branch in self]).sum(0).sin().sin().square().mean()


def failure(model, nbytes, **tiers):
    torch.manual_seed(0)
    try:
        with scheduler_with(f"{nbytes} bytes", **tiers):
            model(32).backward()
    except BudgetError as error:
        return error
    return None


@pytest.mark.parametrize("start", [1, 5 * KiB])
@pytest.mark.parametrize("build", [Decoder, ConvNet, MixtureOfExperts, Kernels, Recurrent, Branches])
def test_following_the_advice_fits_in_five_tries_and_not_in_half_of_it(build, start):
    model, budgets = build(), [start]
    while error := failure(model, budgets[-1]):
        budgets.append(error.needed_bytes)
        assert len(budgets) <= 6
    assert failure(model, budgets[-1] // 2)


@pytest.mark.parametrize("build", [Decoder, ConvNet, Kernels, Recurrent])
def test_the_floor_is_below_what_fits_and_not_far_below(build):
    model, scheduler = build(), scheduler_with()
    with scheduler:
        model(32).backward()
    floor_bytes = scheduler.report().floor_bytes
    assert failure(model, int(0.9 * floor_bytes))
    assert not failure(model, 3 * floor_bytes)


@pytest.mark.filterwarnings("ignore:The budget slows")
def test_a_budget_near_the_floor_that_fits_once_fits_whatever_times_are_measured(monkeypatch):
    model, nbytes, rng = ConvNet(), 128 * KiB, random.Random(0)
    while failure(model, nbytes):
        nbytes += 8 * KiB
    monkeypatch.setattr(type(CpuDevice().start_stopwatch()), "seconds", lambda _: 10 ** rng.uniform(-5, -1))
    for _ in range(4):
        scheduler = scheduler_with(nbytes)
        for _ in range(3):
            with scheduler:
                model(32).backward()
        assert scheduler.report().recomputed_bytes


def test_an_error_names_the_module_that_sets_the_floor():
    message = str(failure(Kernels(), 64 * KiB))
    assert "above all in layers.*" in message
    assert "a tier" in message and "checkpoint() region" in message


def test_an_error_does_not_advise_what_is_in_use():
    assert "checkpoint() region" not in str(failure(Kernels(checkpoint), 64 * KiB))
    with pytest.warns(RuntimeWarning, match="the tiers are full"):
        message = str(failure(Kernels(), 64 * KiB, disk="64KiB"))
    assert "a tier" not in message and "raise host or disk" in message


def test_a_budget_that_thrashes_warns_once_and_names_one_that_does_not(monkeypatch):
    monkeypatch.setattr(slowdown, "_NOTABLE_OPS", 0)
    model = Stack(layers=96)

    def said_under(activations):
        scheduler = scheduler_with(activations)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(3):
                with scheduler:
                    model().backward()
        return caught

    (warning,) = said_under(160 * KiB)
    assert warning.filename == __file__
    assert said_under(re.search(r"activations=(\S+ [KM]iB)", str(warning.message))[1]) == []


def test_an_allocation_that_nothing_could_make_room_for_teaches_nothing():
    def absurd(*args, **kwargs):
        raise torch.OutOfMemoryError("Tried to allocate 4096.00 GiB")

    model, scheduler = Stack(), scheduler_with()
    with warnings.catch_warnings(action="ignore"), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("logspace", absurd, "CPU")
        with scheduler:
            loss = model()
            with pytest.raises(torch.OutOfMemoryError):
                torch.logspace(0, 1, 2)
            loss.backward()
    assert scheduler.report().recomputed_bytes > 0
    with scheduler:
        model().backward()
    assert scheduler.report().recomputed_bytes == 0


def test_after_backward_runs_out_of_memory_the_next_steps_keep_less_for_a_while():
    layers, scheduler = [nn.Linear(64, 64) for _ in range(12)], RecomputeScheduler("90%")

    def step(most_alive):
        """Return how many activations were alive at the turn."""
        storages, alive, x = [], [], torch.randn(256, 64)

        def workspace(gradient):
            alive.append(sum(storage() is not None for storage in storages))
            if alive[0] > most_alive:
                raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

        with scheduler:
            for layer in layers:
                x = layer(x).tanh()
                storages.append(weakref.ref(x.untyped_storage()))
            x.register_hook(workspace)
            x.sum().backward()
        return alive[0]

    assert [step(12) for _ in range(6)] == [12] * 6
    with pytest.raises(BudgetError, match="The next step keeps fewer"):
        step(10)
    assert step(10) <= 10
    assert [step(12) for _ in range(9)][-1] == 12


def test_accelerates_finder_shrinks_the_batch():
    utils = pytest.importorskip("accelerate.utils")
    model, scheduler = Stack(), scheduler_with(128 * KiB)

    def train(rows):
        with scheduler:
            model(rows).backward()
        return rows

    assert 32 < utils.find_executable_batch_size(train, starting_batch_size=400)() < 400
