import pytest
import torch

from offload import OffloadError
from recomputed import BudgetError, CheckpointError, SavedActivation
from recomputed import CheckpointPolicy as Policy
from tests.models import Stack, train
from tests.support import KiB, always, assert_exact, scheduler_with

aten = torch.ops.aten
TENSOR = 128 * 64 * 4


@pytest.fixture
def model(device):
    return Stack(layers=8).to(device)


def test_it_sees_each_saved_activation_once_and_no_weight(model):
    seen = []
    assert_exact(model, train(128), scheduler_with(policy=seen.append))
    ops = [None] + [aten.addmm.default, aten.gelu.default] * 7 + [aten.addmm.default]
    assert seen == [SavedActivation(op, torch.Size((128, 64)), torch.float32, TENSOR) for op in ops]


@pytest.mark.parametrize("strength", ["MUST", "PREFER"])
def test_each_choice_is_followed(model, strength):
    choices = {None: "SAVE", aten.gelu.default: "RECOMPUTE", aten.addmm.default: "CPU_OFFLOAD"}
    scheduler = scheduler_with(disk="1GiB", policy=lambda saved: Policy[f"{strength}_{choices[saved.op]}"])
    report = assert_exact(model, train(128), scheduler, steps=3)
    assert report.kept_bytes == TENSOR
    assert report.recomputed_bytes == 7 * TENSOR
    assert report.offloaded_bytes == 8 * TENSOR


def test_a_preference_gives_way_to_the_budget(model):
    scheduler = scheduler_with(6 * TENSOR, policy=always(Policy.PREFER_SAVE))
    report = assert_exact(model, train(128), scheduler, steps=2, within=6 * TENSOR)
    assert report.recomputed_bytes


def test_what_is_preferred_saved_goes_last(model):
    def policy(saved):
        return Policy.PREFER_SAVE if saved.op is aten.gelu.default else None

    scheduler = scheduler_with(12 * TENSOR, policy=policy)
    report = assert_exact(model, train(128), scheduler, steps=3, within=12 * TENSOR)
    # A GELU's result is saved by the linear layer after it.
    dropped_by = {module.name[-1] for module in report.modules if module.recomputed_bytes}
    assert dropped_by == {"1"}


def test_must_save_raises_rather_than_give_way(model):
    with pytest.raises(BudgetError, match="relax MUST_SAVE"):
        assert_exact(model, train(128), scheduler_with(6 * TENSOR, policy=always(Policy.MUST_SAVE)))


def test_must_recompute_raises_for_an_input(model):
    with pytest.raises(CheckpointError, match=r"MUST_RECOMPUTE.*cannot be rebuilt"):
        assert_exact(model, train(128), scheduler_with(policy=always(Policy.MUST_RECOMPUTE)))


@pytest.mark.filterwarnings("ignore:Offloading has stopped short")
def test_must_offload_raises_when_the_tiers_are_full(model):
    scheduler = scheduler_with(host=0, disk=64 * KiB, policy=always(Policy.MUST_CPU_OFFLOAD))
    with pytest.raises(OffloadError, match=r"MUST_CPU_OFFLOAD.*Raise host or disk"):
        assert_exact(model.cpu(), train(128), scheduler)


def test_with_no_tier_an_offloaded_tensor_stays(model):
    report = assert_exact(model, train(128), scheduler_with(policy=always(Policy.MUST_CPU_OFFLOAD)))
    assert (report.kept_bytes, report.offloaded_bytes) == (16 * TENSOR, 0)


def test_an_answer_that_is_no_policy(model):
    with pytest.raises(TypeError, match="policy returned 'keep'"):
        assert_exact(model, train(128), scheduler_with(policy=always("keep")))
