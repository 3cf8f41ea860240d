"""A replay that gives other bytes raises before anything uses a gradient that was made from them."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

from recomputed import CheckpointError, CheckpointPolicy, MemoryBudget, RecomputeScheduler
from tests.models import ConvNet, train
from tests.software_gpu import host_waits, lagging
from tests.support import always, assert_exact, assert_identical, first_drops_unchecked, recomputing

WIDTH, STEPS = 32, 6


class Scale:
    """Out of the scheduler's sight, as a flag inside a kernel is."""

    factor = 2.0


@torch.library.custom_op("recomputed_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * Scale.factor


scaled.register_autograd(lambda ctx, gradient: gradient * 2)


@pytest.fixture(autouse=True)
def _factor(monkeypatch):
    monkeypatch.setattr(Scale, "factor", 2.0)


def layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8))).cuda()


def loss_of(model, kernel=scaled):
    x = torch.randn(WIDTH, WIDTH, device="cuda")
    x = model[0](x).sin()
    for layer in model[1:]:
        x = kernel(layer(x)).sin()
    return x.sum()


def written_unseen(x):
    with torch._C._DisableTorchDispatch():
        x.data.mul_(0.5)
    return x


def test_one_of_torchs_ops_raises_with_the_default_kernels_too():
    def step(model):
        loss_of(model, written_unseen).backward()

    torch.use_deterministic_algorithms(False)
    model, scheduler = layers(), recomputing()
    # As if there were no room to compare a result before its first drop.
    with first_drops_unchecked():
        for expected in (pytest.raises(CheckpointError, match="gave other bytes"), contextlib.nullcontext()):
            with expected:
                assert_exact(model, step, scheduler, STEPS)


def settled(model, scheduler):
    for _ in range(STEPS):
        with scheduler:
            loss_of(model).backward()
    assert scheduler.report().recomputed_bytes


def update(weight):
    weight.detach().sub_(weight.grad, alpha=1e-3)


def after_accumulation(model):
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)


def on_the_gradient(model):
    for layer in model[:-1]:
        layer.bias.register_hook(lambda gradient, bias=layer.bias: [bias.data.sub_(gradient), None][1])


def on_the_node(model):
    with warnings.catch_warnings(action="ignore"):  # The package uses torch.jit, which is deprecated.
        from torch.distributed.optim import _apply_optimizer_in_backward

    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 1e-3})


@pytest.mark.parametrize("add_optimizer", [after_accumulation, on_the_gradient, on_the_node])
def test_an_optimizer_inside_backward_gets_no_wrong_gradient(add_optimizer):
    model, scheduler = layers(), recomputing()
    add_optimizer(model)
    settled(model, scheduler)
    before = [weight.detach().clone() for weight in model.parameters()]
    with pytest.raises(CheckpointError, match="gave other bytes"), scheduler:
        loss = loss_of(model)
        Scale.factor = 3.0
        loss.backward()
    assert_identical([weight.detach() for weight in model.parameters()], before)


def test_a_graph_that_holds_wrong_bytes_cannot_be_used_again():
    model, scheduler = layers(), recomputing()
    settled(model, scheduler)
    with scheduler:
        loss = loss_of(model)
    Scale.factor = 3.0
    for words in ("gave other bytes", "saved tensors are gone"):
        with pytest.raises(CheckpointError, match=words):
            loss.backward(retain_graph=True)
    Scale.factor = 2.0
    assert_exact(model, lambda model: loss_of(model).backward(), scheduler, STEPS)


def test_what_a_prefetch_has_replayed_is_still_checked_after_another_step_begins():
    model, scheduler = layers(), recomputing()
    with scheduler:
        loss = loss_of(model)
    Scale.factor = 3.0
    with pytest.raises(CheckpointError, match="gave other bytes"):
        scheduler.prefetch().wait()
        Scale.factor = 2.0
        with scheduler:
            loss_of(model)
        loss.backward()


@pytest.mark.software_gpu
@pytest.mark.parametrize("is_managed", [False, True])
def test_with_no_hook_of_the_programs_the_host_waits_once(is_managed):
    model, policy = layers(), always(CheckpointPolicy.PREFER_RECOMPUTE)
    with contextlib.closing(RecomputeScheduler(MemoryBudget(total="1GiB"), policy=policy)) as scheduler:
        if is_managed:
            scheduler.manage(model)
        settled(model, scheduler)
        before = host_waits()
        with lagging(), scheduler:
            loss_of(model).backward()
        assert host_waits() - before == 1


@pytest.mark.software_gpu
def test_convolutions_are_not_replayed_while_cudnn_tunes_them(monkeypatch):
    model, scheduler = ConvNet().cuda(), recomputing()
    untuned = assert_exact(model, train(16), scheduler, STEPS)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    tuned = assert_exact(model, train(16), scheduler, STEPS)
    assert 0 < tuned.recomputed_bytes < untuned.recomputed_bytes
