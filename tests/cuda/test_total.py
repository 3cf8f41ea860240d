"""Whole loops in the memory that checkpointing reserves, as the allocator sees them."""

import contextlib
import functools
import random

import pytest
import torch
from torch import nn

from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from tests.cuda.card import start_afresh
from tests.cuda.training import Qwen, Residual, Vit, run_loop
from tests.support import MiB

# On a real GPU, kernels have workspaces of their own, and the default ones do not repeat their bits.
pytestmark = [pytest.mark.software_gpu, pytest.mark.usefixtures("timeless")]

STEPS, STEADY_STEPS = 10, 3
LOOPS = {
    "residual": (lambda: Residual(256, 8), [1024] * STEPS),
    "vit": (Vit, [32] * STEPS),
    "qwen": (Qwen, [256] * STEPS),
}


@functools.cache
def checkpointed(name, fused=True):
    return run_loop(*LOOPS[name], is_checkpointed=True, fused=fused)


def under(total_bytes, host="1GiB"):
    return RecomputeScheduler(MemoryBudget(total=total_bytes, host=host))


@pytest.mark.parametrize(("name", "host"), [("residual", 0), *((name, "1GiB") for name in LOOPS)])
def test_what_checkpointing_fits_settles_in_the_same_memory(name, host):
    peer = checkpointed(name)
    run = run_loop(*LOOPS[name], under(peer.reserved_bytes, host))
    assert run.digest == peer.digest and run.reserved_bytes <= peer.reserved_bytes
    assert run.shortages[-STEADY_STEPS:] == run.frees[-STEADY_STEPS:] == [0] * STEADY_STEPS


def test_an_optimizer_with_temporaries_stays_under_it_too():
    peer = checkpointed("residual", fused=False)
    run = run_loop(*LOOPS["residual"], under(peer.reserved_bytes), fused=False)
    assert run.digest == peer.digest and run.reserved_bytes <= peer.reserved_bytes


def test_no_total_fails_above_one_that_fits():
    def fits(total_mib):
        try:
            run_loop(lambda: Residual(256, 8), [1024] * 3, under(total_mib * MiB, host=0))
        except BudgetError:
            return False
        return True

    least_mib = checkpointed("residual").reserved_bytes // MiB
    outcomes = [fits(total_mib) for total_mib in (30, *range(least_mib, least_mib + 30, 10))]
    assert outcomes == [False] + [True] * (len(outcomes) - 1)


def test_a_budget_goes_on_fitting_as_lengths_change():
    def make():
        return Residual(128, 6)

    choices = random.Random(0)
    rows = [2048, 2048, *(choices.randint(512, 2048) for _ in range(40))]
    peer = run_loop(make, rows, is_checkpointed=True)
    run = run_loop(make, rows, under(peer.reserved_bytes))
    assert run.digest == peer.digest and run.reserved_bytes <= peer.reserved_bytes
    assert any(report.recomputed_bytes + report.offloaded_bytes for report in run.reports)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(24_576, 256)  # 24 MiB

    def forward(self, rows):
        features = self.embedding(torch.randint(24_576, (rows,), device="cuda")).sin()
        return nn.functional.linear(features, self.embedding.weight).square().mean()


def test_once_gaps_had_to_be_closed_a_tied_weights_gradients_are_added_in_place():
    def backward_bytes(has_compacted):
        start_afresh()
        torch.manual_seed(0)
        model = Tied().cuda()
        with contextlib.closing(under(1024 * MiB)) as scheduler, scheduler:
            loss = model(8)
            scheduler._steps.last.runtime.has_compacted = has_compacted
            loss.backward()
        return torch.cuda.max_memory_allocated(), model.embedding.weight.grad.cpu()

    (usual_bytes, expected), (nbytes, gradient) = backward_bytes(False), backward_bytes(True)
    assert torch.equal(gradient, expected) and nbytes <= usual_bytes - 20 * MiB
