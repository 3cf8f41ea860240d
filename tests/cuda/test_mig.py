"""On a MIG slice, running out of memory can arrive as an assertion about NVML."""

import contextlib

import pytest
import torch

from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from tests.cuda.card import room_for
from tests.models import Stack, train
from tests.software_gpu import mig_slice
from tests.support import MiB, assert_exact, assert_identical, outcome, scheduler_with

pytestmark = pytest.mark.software_gpu

STEP = train(2048)


@pytest.fixture(autouse=True)
def _on_a_slice():
    with mig_slice():
        yield


@pytest.mark.parametrize("host", [0, 64 * MiB])
@pytest.mark.parametrize("roomy_steps", [0, 3])
def test_the_scheduler_evicts_and_tries_again(roomy_steps, host):
    model, plain = Stack(48).cuda(), contextlib.nullcontext()
    expected = outcome(model, STEP, plain)
    needed_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    with contextlib.closing(scheduler_with(host=host)) as scheduler:
        if roomy_steps:
            assert_exact(model, STEP, scheduler, roomy_steps)
        with room_for(needed_bytes * 2 // 3):
            with pytest.raises(RuntimeError, match="NVML_SUCCESS") as caught:
                outcome(model, STEP, plain)
            assert caught.type is RuntimeError
            del caught
            for _ in range(2):
                assert_identical(outcome(model, STEP, scheduler), expected)
        assert scheduler.report().recomputed_bytes + scheduler.report().offloaded_bytes > 0


def test_what_can_never_fit_in_total_is_a_budget_error():
    model = Stack().cuda()
    with pytest.raises(BudgetError) as caught, RecomputeScheduler(MemoryBudget(total="200MiB", host=0)):
        model(256).expand(64 * MiB).sin()
    assert "NVML_SUCCESS" in str(caught.value.__cause__)
