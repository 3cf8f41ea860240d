"""An op that adds up in a changing order is replayed only while torch insists on deterministic kernels."""

import contextlib

import pytest
import torch

from recomputed import CheckpointError, CheckpointPolicy
from tests.hazards.ways import Model, N
from tests.support import scheduler_with

MODES = {"off": (False, False), "warn only": (True, True), "strict": (True, False)}


@contextlib.contextmanager
def determinism(mode):
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(MODES[mode][0], warn_only=MODES[mode][1])
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def accumulates(model, x):
    rows = torch.arange(N, device=x.device) // 2
    return x.index_put((rows,), x, accumulate=True).sin()


def insists_on_accumulations(saved):
    return CheckpointPolicy.MUST_RECOMPUTE if saved.op is torch.ops.aten.index_put.default else None


def step(mode, scheduler, device):
    with determinism(mode), scheduler:
        Model(device, 0).loss(accumulates).backward()
    return scheduler.report()


@pytest.mark.parametrize("mode", ["off", "warn only"])
@pytest.mark.parametrize("strict_steps", [0, 5])
def test_an_accumulation_is_recomputed_only_if_it_has_to_repeat_its_bits(device, mode, strict_steps):
    with contextlib.closing(scheduler_with(policy=insists_on_accumulations)) as scheduler:
        reports = [step("strict", scheduler, device) for _ in range(strict_steps)]
        assert all(report.recomputed_bytes for report in reports)
        with pytest.raises(CheckpointError, match=r"index_put.*cannot be rebuilt exactly"):
            step(mode, scheduler, device)
