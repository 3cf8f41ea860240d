"""Steps on a card that runs out of memory, and on a host that refuses to pin."""

import contextlib
import logging

import pytest
import torch
from torch import nn

from offload.cuda import CudaDevice, device_for
from recomputed import BudgetError, CheckpointPolicy, MemoryBudget, RecomputeScheduler
from recomputed._budget.packing import pack
from recomputed._budget.workspaces import place_workspaces
from tests.cuda.card import room_for, start_afresh
from tests.models import Blocks, Stack, train
from tests.software_gpu import pinning_at_most
from tests.support import MiB, always, assert_exact, assert_identical, outcome, saved_bytes, scheduler_with

pytestmark = pytest.mark.usefixtures("late")

ROWS = 2048  # A stack's tensors take half a MiB each.


def plain_outcome(model, step):
    """And how much the allocator had to reserve for it, its lasting workspaces aside."""
    expected = outcome(model, step, contextlib.nullcontext())
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    outcome(model, step, contextlib.nullcontext())
    return expected, torch.cuda.max_memory_reserved() - before


@pytest.mark.software_gpu
def test_when_pinning_fails_the_step_recomputes_and_warns_once():
    model = Stack().cuda()
    budget = saved_bytes(model, train(256)) // 2
    scheduler = scheduler_with(budget, host=4 * MiB, policy=always(CheckpointPolicy.PREFER_CPU_OFFLOAD))
    with pinning_at_most(4096), pytest.warns(RuntimeWarning, match="could not pin") as caught:
        report = assert_exact(model, train(256), scheduler, steps=3)
    assert len(caught) == 1
    assert report.offloaded_bytes == report.pinned_bytes == 0
    assert report.recomputed_bytes >= budget


@pytest.mark.parametrize("host", [0, 64 * MiB])
@pytest.mark.parametrize(("kind", "length"), [(Stack, ROWS), (Blocks, ROWS // 4)])
def test_an_op_that_runs_out_of_memory_is_tried_again_after_evicting(kind, length, host):
    model, step = kind(24 if kind is Stack else 12).cuda(), train(length)
    expected, needed_bytes = plain_outcome(model, step)
    with room_for(needed_bytes * 3 // 4), contextlib.closing(scheduler_with(host=host)) as scheduler:
        with pytest.raises(torch.OutOfMemoryError):
            outcome(model, step, contextlib.nullcontext())
        for _ in range(2):
            assert_identical(outcome(model, step, scheduler), expected)
            report = scheduler.report()
            assert report.recomputed_bytes + report.offloaded_bytes > 0


def test_a_native_step_that_runs_out_of_memory_evicts():
    model, scheduler = Stack(24).cuda(), scheduler_with()
    expected, needed_bytes = plain_outcome(model, train(ROWS))
    assert_exact(model, train(ROWS), scheduler, steps=3)
    with room_for(needed_bytes // 2):
        assert_identical(outcome(model, train(ROWS), scheduler), expected)
    assert scheduler.report().recomputed_bytes > 0


def test_an_op_that_can_never_fit_raises_torchs_own_error():
    model = Stack().cuda()
    with room_for(128 * MiB), pytest.raises(torch.OutOfMemoryError), scheduler_with():
        model(256).expand(64 * MiB).sin()


def test_after_backward_runs_out_of_memory_a_replay_leaves_nothing_beside_its_result():
    weight = nn.Parameter(torch.ones(256, 256, device="cuda"))
    place_workspaces()
    most_bytes = torch.cuda.memory_allocated() + 1.5 * weight.nbytes

    class Hungry(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            if torch.cuda.memory_allocated() > most_bytes:
                raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")
            return gradient.expand_as(x)

    def step():
        with scheduler:
            Hungry.apply((2 * weight).sin()).backward()

    scheduler = RecomputeScheduler(
        MemoryBudget(total="1GiB", host=0), policy=always(CheckpointPolicy.PREFER_RECOMPUTE)
    )
    with pytest.raises(BudgetError, match="The next step keeps fewer"):
        step()
    step()
    assert torch.equal(weight.grad, 2 * (2 * weight).cos())


@pytest.mark.parametrize(
    ("host", "policy"), [(0, None), (64 * MiB, None), (64 * MiB, CheckpointPolicy.PREFER_CPU_OFFLOAD)]
)
def test_total_covers_the_pools_of_all_streams(host, policy):
    model = Stack(32).cuda()
    expected, needed_bytes = plain_outcome(model, train(ROWS))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    total = torch.cuda.memory_reserved() + needed_bytes * 2 // 3
    scheduler = RecomputeScheduler(MemoryBudget(total=total, host=host), policy=always(policy))
    with contextlib.closing(scheduler):
        for _ in range(4):
            assert_identical(outcome(model, train(ROWS), scheduler), expected)
    assert torch.cuda.max_memory_reserved() <= total
    assert torch.cuda.get_per_process_memory_fraction() == 1


def test_a_total_that_the_weights_fill_is_a_budget_error():
    model = Stack().cuda()
    with pytest.raises(BudgetError, match="total="), RecomputeScheduler(torch.cuda.memory_reserved()):
        model(ROWS).backward()


@pytest.mark.parametrize("gap_share", [0, 0.1])
def test_gaps_that_cost_room_are_named_once(gap_share, caplog, monkeypatch):
    model = Stack(32).cuda()
    _, needed_bytes = plain_outcome(model, train(ROWS))
    torch.cuda.empty_cache()
    total = torch.cuda.memory_reserved() + needed_bytes * 2 // 3
    monkeypatch.setattr(CudaDevice, "stranded_bytes", lambda _: int(total * gap_share))
    with (
        contextlib.closing(RecomputeScheduler(total)) as scheduler,
        caplog.at_level(logging.WARNING, "recomputed"),
    ):
        for _ in range(3):
            outcome(model, train(ROWS), scheduler)
    assert caplog.text.count("expandable_segments") == bool(gap_share)


@pytest.mark.parametrize("has_graph", [False, True])
def test_gradients_that_are_used_again_move_together_unless_a_cuda_graph_may_know_them(has_graph):
    start_afresh()
    weights, activations = [nn.Parameter(torch.randn(MiB // 2, device="cuda")) for _ in range(8)], []
    for weight in weights:
        activations.append(torch.empty(18 * MiB, dtype=torch.uint8, device="cuda"))
        weight.grad = weight.detach().clone().mul_(2)
    del activations
    graphs = [torch.cuda.CUDAGraph()] if has_graph else []
    addresses = [weight.grad.data_ptr() for weight in weights]
    pack(device_for(weights[0].device), weights)
    assert ([weight.grad.data_ptr() for weight in weights] == addresses) == bool(graphs)
    assert all(torch.equal(weight.grad, 2 * weight) for weight in weights)
