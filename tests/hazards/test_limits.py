"""What docs/limits.md says will happen, and that its ways round work."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import BudgetError
from tests.hazards.test_layout import Tagged
from tests.hazards.ways import TENSOR_BYTES, Model
from tests.support import assert_identical, recomputing, scheduler_with


def reads_bias(model, x):
    return (x + model.bias).sin()


@pytest.mark.parametrize("name", ["bias", "second"])
def test_a_parameter_written_after_the_block_is_named(device, name):
    model = Model(device, 0)
    model.second = torch.nn.Parameter(torch.empty_like(model.bias))
    model.bias.detach().zero_()
    with torch.no_grad():
        model.bias.data, model.second.data = model.batch[:2].clone()
    with recomputing():
        loss = model.loss(lambda model, x: reads_bias(model, x) + model.second)
    getattr(model, name).detach().add_(1)
    with pytest.raises(CheckpointError, match=r"a parameter of shape \(32,\).*modified in place"):
        loss.backward()


def test_a_parameter_written_in_backward_is_not_mistaken_for_its_old_self(device):
    model = Model(device, 0)
    with pytest.raises(CheckpointError, match="modified in place"), recomputing():
        loss = model.loss(reads_bias)
        other = model.weight.sum()
        other.register_hook(lambda grad: model.bias.detach().add_(1).shape and None)
        other.backward()
        with torch.no_grad():
            model.bias.add_(1)
        loss.backward()


def test_a_scheduler_is_refused_inside_torch_func(device):
    scheduler = recomputing()

    def energy(x):
        with scheduler:
            return x.sin().sum()

    x = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"cannot be entered inside torch\.func\.grad"):
        torch.func.grad(energy)(x)
    assert_identical(torch.autograd.grad(energy(x), x)[0], x.detach().cos())


def test_a_subclass_is_kept_and_not_counted(device):
    model, scheduler = Model(device, 0), scheduler_with(TENSOR_BYTES // 2)
    with scheduler:
        (model.weight * 2).as_subclass(Tagged).sin().sin().sum().backward()
    assert scheduler.report().peak_activation_bytes == 0


def test_what_a_backward_saves_needs_a_tier(device):
    def step(scheduler):
        model = Model(device, 0)
        with scheduler:
            (gradient,) = torch.autograd.grad(model.loss(reads_bias), model.weight, create_graph=True)
            gradient.square().sum().backward()

    with pytest.raises(BudgetError, match="that no recorded op can rebuild a tier"):
        step(scheduler_with(12 * TENSOR_BYTES))
    step(scheduler_with(12 * TENSOR_BYTES, disk="64MiB"))
