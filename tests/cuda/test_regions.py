"""Regions and custom Functions, where CUDA makes a difference."""

import contextlib

import pytest
import torch

from recomputed import CheckpointError
from recomputed._checkpoint.offloaded import _mover_for
from tests.cuda.card import has_side_stream
from tests.cuda.policies import in_turn
from tests.hazards.test_functions import Layers, drifting_function
from tests.regions.programs import TENSOR_BYTES, Tower, assert_as_plain, train
from tests.regions.test_selective import OFFLOADS, for_matmuls, selective
from tests.software_gpu import lagging
from tests.support import assert_exact, outcome, recomputing, scheduler_with


@pytest.mark.parametrize("lag_percent", [100, 50])
@pytest.mark.parametrize("host", [0, "16MiB"])
def test_regions_beside_the_other_streams(lag_percent, host):
    scheduler = scheduler_with(20 * TENSOR_BYTES, host=host, policy=in_turn() if host else None)
    with lagging(lag_percent), contextlib.closing(scheduler):
        assert_as_plain(Tower(6, depth=4).cuda(), train, scheduler, steps=3)
        report = scheduler.report()
    assert report.recomputed_bytes > 0
    assert report.reloads_ahead if host else bool(report.replays_ahead) == has_side_stream()


@pytest.fixture
def _no_pool_left():
    """Regions without a scheduler share one pinned pool, which later tests would draw on."""
    yield
    _mover_for.cache_clear()


@pytest.mark.usefixtures("_no_pool_left")
@pytest.mark.parametrize("answer", OFFLOADS, ids=str)
def test_a_selective_region_offloads_without_a_scheduler(answer):
    call, model = selective(for_matmuls(answer)), Tower(8).cuda()
    for block in model.blocks:
        block.register_forward_pre_hook(lambda *_: torch.cuda.synchronize())
    loss = model(call)
    assert sum(block.alive() for block in model.blocks) <= 3
    loss.backward()
    with lagging():
        assert_as_plain(Tower(dropout=0.2).cuda(), train, call=call, steps=2)


@pytest.mark.software_gpu  # The kernel is the host's, and only this card's memory is within its reach.
@pytest.mark.usefixtures("late")
def test_a_kernel_that_behaves_differently_later_raises_once():
    function, shift = drifting_function()
    model = Layers(lambda model, x: function.apply(x)).cuda()

    def drifting_by(amount):
        def step(model):
            shift[0] = 0
            loss = model()
            shift[0] = amount
            loss.backward()

        return step

    with contextlib.closing(recomputing()) as scheduler:
        assert_exact(model, drifting_by(0), scheduler, steps=5)
        with pytest.raises(CheckpointError, match=r"Tanh does not repeat itself.*never_recompute"):
            outcome(model, drifting_by(1e-3), scheduler)
        assert assert_exact(model, drifting_by(1e-3), scheduler, steps=5).kept_bytes
