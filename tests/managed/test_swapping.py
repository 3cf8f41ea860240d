"""`swap_tensors` refuses a tensor that anything else refers to, even weakly. The scheduler must not."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils import swap_tensors

import recomputed
from recomputed import CheckpointPolicy, RecomputeScheduler
from tests.managed.loops import WIDTH, is_in_a_file, on_disk, start
from tests.support import always, assert_identical

pytestmark = pytest.mark.usefixtures("starved")


@pytest.fixture(autouse=True)
def _modules_swap():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def swapping_two(model):
    swap_tensors(model.layers[2].weight, model.layers[3].weight)


def swapping_in(model):
    swap_tensors(model.layers[2].weight, nn.Parameter(torch.randn(WIDTH, WIDTH)))


def loading(model):
    model.load_state_dict({name: weight / 2 for name, weight in model.state_dict().items()})


def converting(model):
    model.double().float()


@pytest.mark.parametrize("change", [swapping_two, swapping_in, loading, converting])
def test_managed_weights_and_gradients_can_be_swapped_and_are_managed_afterwards(change):
    def run(loop):
        for _ in range(2):
            change(loop.model)
            loop.step(2)
            loop.backward()
        return loop.outcome()

    loop = start(on_disk())
    assert_identical(run(loop), run(start()))
    loop.optimizer.zero_grad()
    loop.backward()
    assert is_in_a_file(loop.model.layers[2].weight.grad)
    loop.optimizer.step()
    assert all(map(is_in_a_file, loop.model.parameters()))


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_hook_that_is_added_after_a_swap_runs(is_closed):
    loop, calls = start(on_disk()), []
    if is_closed:
        loop.block.close()
        loop.block = contextlib.nullcontext()
    loading(loop.model)
    loop.model.layers[2].weight.register_post_accumulate_grad_hook(calls.append)
    loop.step(2)
    assert len(calls) == 2


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum(0)


def with_ops(x, weight):
    return (x * weight).sin()


FORWARDS = {
    "ops": with_ops,
    "a Function": lambda x, weight: Scale.apply(x, weight).sin(),
    "a region's argument": lambda x, weight: recomputed.checkpoint(with_ops, x, weight),
    "a region's closure": lambda x, weight: recomputed.checkpoint(lambda x: with_ops(x, weight), x),
}


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("is_inside", [True, False], ids=["backward in the block", "backward after it"])
@pytest.mark.parametrize("name", FORWARDS)
def test_any_weight_that_a_step_has_used_can_be_swapped_while_its_loss_lives(name, is_inside, is_trained):
    def run(block):
        torch.manual_seed(0)
        weights, losses = [nn.Parameter(torch.randn(WIDTH), is_trained) for _ in range(2)], []
        for _ in range(8):
            x = torch.randn(256, WIDTH, requires_grad=True)
            with block:
                loss = FORWARDS[name](FORWARDS[name](x, weights[0]), weights[1]).sum()
                if is_inside:
                    loss.backward()
            if not is_inside:
                loss.backward()
            swap_tensors(*weights)
            losses.append((loss.detach(), x.grad))
            del loss  # torch refuses a backward through the nodes that it keeps.
        return losses, [weight.grad for weight in weights]

    scheduler = RecomputeScheduler(on_disk(), policy=always(CheckpointPolicy.PREFER_RECOMPUTE))
    assert_identical(run(scheduler), run(contextlib.nullcontext()))


def test_weights_can_be_swapped_after_an_estimate():
    loop = start()
    found = recomputed.estimate(lambda: loop.model().backward())
    before = loop.model.layers[2].weight.detach().clone()
    loading(loop.model)
    assert found.managed_costs and torch.equal(loop.model.layers[2].weight, before / 2)
