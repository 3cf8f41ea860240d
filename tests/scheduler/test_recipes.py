"""Models whose layers make tensors much larger than their inputs, or swap their own weights."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_identical, scheduler_with

KiB = 1024


def gradients(scope, program):
    torch.manual_seed(0)
    with scope:
        return program()


def test_what_is_made_from_the_inputs_alone_can_be_dropped(device):
    nodes, edges = torch.randn(512, 64, device=device), torch.randint(512, (4096,), device=device)
    weight = nn.Parameter(torch.randn(64, 1, device=device))

    def program():
        gathered = [nodes[edges.roll(shift)] for shift in range(8)]  # 1 MiB each.
        loss = sum((gathered.pop() @ weight).sum() for _ in range(8))
        return torch.autograd.grad(loss, weight)

    expected = gradients(contextlib.nullcontext(), program)
    assert_identical(gradients(scheduler_with(2048 * KiB, host=0), program), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
@pytest.mark.parametrize("is_source_reused", [False, True])
def test_weights_that_are_swapped_through_a_buffer_are_replayed_from_their_sources(
    device, mode, is_source_reused
):
    stored = [torch.randn(256, 256, device=device) / 16 for _ in range(8)]  # 256 KiB each.
    weight, staging = nn.Parameter(stored[0].clone(), requires_grad=False), torch.empty_like(stored[0])
    x = torch.randn(64, 256, device=device, requires_grad=True)

    def swap_in(source):
        with mode():
            weight.data.copy_(staging.copy_(source) if is_source_reused else source)

    def program():
        h = x
        for source in stored:
            swap_in(source)
            h = F.linear(h, weight).sin()
            h.register_hook(lambda _, source=source: swap_in(source))
        return torch.autograd.grad(h.sum(), x)

    expected = gradients(contextlib.nullcontext(), program)
    # From a staging buffer, each weight has to be copied.
    scheduler = scheduler_with((4096 if is_source_reused else 256) * KiB, host=0)
    for _ in range(2):
        assert_identical(gradients(scheduler, program), expected)
    assert is_source_reused or scheduler.report().recomputed_bytes


def test_short_and_long_batches_in_turn_fit_where_each_does():
    model = nn.Sequential(
        *(each for _ in range(6) for each in (nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32), nn.Tanh()))
    )

    def program(rows):
        return lambda: torch.autograd.grad(model(torch.randn(rows, 32)).square().mean(), model.parameters())

    scheduler = scheduler_with(304 * KiB)
    for rows in (16, 256, 100, 256, 16, 256):
        assert_identical(
            gradients(scheduler, program(rows)), gradients(contextlib.nullcontext(), program(rows))
        )
