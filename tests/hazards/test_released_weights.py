"""ZeRO-3 gives a parameter new data for each use, and takes it away afterwards. That has to free it."""

import contextlib
import weakref

import pytest
import torch
from torch import nn

from tests.hazards.ways import N, no_cycle_collector
from tests.support import assert_identical, offloading, recomputing, scheduler_with

LAYERS = 8
# Each saves the weight itself or not at all. A saved view would hold the memory in plain autograd too.
USES = {
    "matmul": lambda x, weight: x @ weight,
    "add": lambda x, weight: x + weight,
}
SCHEDULERS = {
    "roomy": scheduler_with,
    "recompute": recomputing,
    "offload": offloading,
    "tight": lambda: scheduler_with(8 * 4 * N * N, disk="64MiB"),
}


def sharded_step(context, device, use, seed, *, trainable, lag):
    """Each weight is released `lag` layers after its own. Return how many outlive each pass."""
    torch.manual_seed(seed)
    shards = torch.randn(LAYERS, N, N, device=device) / 4
    weights = [nn.Parameter(shards.new_empty(0), requires_grad=trainable) for _ in shards]
    x = first = torch.randn(N, N, device=device, requires_grad=True)
    gathered = []

    def gather(number):
        weights[number].data = shards[number].clone()
        gathered.append(weakref.ref(weights[number].untyped_storage()))

    def release(numbers):
        for number in numbers:
            weights[number].data = shards.new_empty(0)

    with context, no_cycle_collector():
        for number in range(LAYERS):
            gather(number)
            x = use(x, weights[number])
            x.register_hook(lambda grad, number=number: gather(number))
            release(range(number + 1 - lag))
            x = x.sin().tanh()
        release(range(LAYERS))
        alive = sum(reference() is not None for reference in gathered)
        x.sum().backward()
        release(range(LAYERS))
        left = sum(reference() is not None for reference in gathered)
    return {"forward": alive, "backward": left, "gradients": [t.grad for t in (first, *weights)]}


def pairs_of_steps(make_scheduler, device, use, **options):
    with contextlib.closing(make_scheduler()) as scheduler:
        for seed in range(6):
            yield [
                sharded_step(each, device, use, seed, **options)
                for each in (scheduler, contextlib.nullcontext())
            ]


@pytest.mark.parametrize("make_scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
def test_a_weight_that_is_released_after_its_layer_is_freed(device, make_scheduler, use, trainable):
    for actual, expected in pairs_of_steps(make_scheduler, device, use, trainable=trainable, lag=0):
        assert actual["forward"] == actual["backward"] == 0
        assert_identical(actual, expected)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_weight_that_is_released_late_stays_only_for_a_replay(device, name):
    for actual, expected in pairs_of_steps(SCHEDULERS[name], device, torch.mm, trainable=True, lag=2):
        assert actual["backward"] == 0
        assert actual["forward"] == 0 or name in ("recompute", "tight")
        assert_identical(actual["gradients"], expected["gradients"])


def test_backward_reads_the_new_data_of_a_weight_that_an_op_in_the_block_gathered(way):
    def layer(model, x):
        weight = nn.Parameter(x.new_empty(0))
        weight.data = model.batch.clone()
        x = x * weight
        weight.data = torch.full_like(weight, 2)
        return x

    way.check(layer)
