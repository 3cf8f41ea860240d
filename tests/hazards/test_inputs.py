"""Recipes read the program's inputs in place. Those are copied only when something is about to write them."""

import contextlib
import weakref

import pytest
import torch
from torch import nn

from recomputed import CheckpointError
from tests.hazards.kernels import through_pointer
from tests.support import (
    KiB,
    assert_exact,
    assert_identical,
    outcome,
    recomputing,
    saved_bytes,
    scheduler_with,
)

DEPTH, ROWS, WIDTH, STEPS = 8, 512, 64, 4
TENSOR_BYTES = 4 * ROWS * WIDTH


class Reader(nn.Module):
    """It adds an input to each layer's result. Autograd saves none of those."""

    def __init__(self, sliced):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        data = torch.randn(DEPTH, ROWS, WIDTH)
        self.data = [data] if sliced else [part.clone() for part in data]

    def forward(self):
        x = self.linears[0].bias.expand(ROWS, WIDTH)
        for linear, part in zip(
            self.linears, self.data[0] if len(self.data) == 1 else self.data, strict=True
        ):
            x = (linear(x) + part).tanh()
        return x.sum()


@pytest.fixture(params=[False, True], ids=["whole", "sliced"])
def model(request):
    return Reader(request.param)


def test_nothing_is_copied_with_room_to_spare(model):
    report = assert_exact(model, lambda model: model().backward(), scheduler_with(), STEPS)
    assert report.peak_activation_bytes == DEPTH * TENSOR_BYTES


def test_inputs_set_no_floor(model):
    report = assert_exact(model, lambda model: model().backward(), scheduler_with(5 * TENSOR_BYTES), 6)
    assert report.recomputed_bytes


WRITES = {
    "in place": lambda data: data.mul_(2),
    "through data": lambda data: data.data.mul_(2),
    "overwritten": lambda data: data.copy_(torch.ones(())),
    "with out": lambda data: torch.ones(data.shape, out=data),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_before_backward_has_the_input_copied_first(model, write):
    def step(model):
        loss = model()
        for data in model.data:
            WRITES[write](data)
        loss.backward()

    report = assert_exact(model, step, recomputing(), STEPS)
    assert report.recomputed_bytes == DEPTH * TENSOR_BYTES


def test_a_write_between_the_block_and_backward(model):
    def gradients(scope):
        model.zero_grad()
        with scope:
            loss = model()
        for data in model.data:
            data.neg_()
        loss.backward()
        for data in model.data:
            data.neg_()
        return [parameter.grad for parameter in model.parameters()]

    scheduler = recomputing()
    for _ in range(STEPS):
        assert_identical(gradients(scheduler), gradients(contextlib.nullcontext()))
    assert scheduler.report().recomputed_bytes == DEPTH * TENSOR_BYTES


def test_an_input_that_the_program_lets_go_of_is_counted(model):
    def step(model):
        loss = model()
        storage = weakref.ref(model.data[0].untyped_storage())
        model.data.clear()
        loss.backward()
        assert storage() is None

    report = assert_exact(model, step, recomputing(), STEPS)
    assert report.peak_activation_bytes >= DEPTH * TENSOR_BYTES


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda data: data.add_(1), "an input of .* has been modified in place"),
        (lambda data: through_pointer(data).fill(1), "gave other bytes"),
    ],
    ids=["versioned", "pointer"],
)
def test_a_write_inside_backward_is_an_error(model, write, message):
    def step(model):
        loss = model()
        if is_written:
            loss.register_hook(lambda _: [write(data) for data in model.data] and None)
        loss.backward()

    scheduler, is_written = recomputing(), False
    assert_exact(model, step, scheduler, STEPS)
    is_written = True
    with pytest.raises(CheckpointError, match=message):
        outcome(model, step, scheduler)


def test_handing_an_input_to_numpy_is_no_write(model):
    def step(model):
        loss = model()
        model.data[0].numpy()
        loss.backward()

    assert assert_exact(model, step, recomputing(), STEPS).recomputed_bytes


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_recurrence_is_cut_like_any_other_chain(kind):
    inputs = torch.randn(32, 128, 32)

    def step(cell):
        state = None
        for x in inputs:
            state = cell(x, state)
        state[0].sum().backward()

    cell = kind(32, 32)
    budget = max((saved_bytes(cell, step) - inputs.nbytes) // 4, 200 * KiB)
    assert assert_exact(cell, step, scheduler_with(budget), 2).recomputed_bytes


def test_an_earlier_pass_without_gradients_under_autocast_costs_nothing():
    def step(model):
        x = torch.randn(ROWS, 32)
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                model(x)
            loss = model(x).float().square().mean()
        loss.backward()

    model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))))
    assert assert_exact(model, step, scheduler_with(saved_bytes(model, step) // 3), STEPS).recomputed_bytes
