"""A large cross-entropy runs in chunks of rows when room is short, with the same bits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

from recomputed import checkpoint
from tests.support import assert_identical, outcome, scheduler_with

ROWS, CLASSES = 523, 2101
LOGITS = ROWS * CLASSES


def run(loss_of, scope, dtype=torch.float32, backward=lambda loss, model: loss.sum().backward()):
    """The loss and the gradients, and the most bytes for each logit that torch's allocator had handed out."""
    losses = []

    def step(model):
        device = model.weight.device
        target = torch.randint(CLASSES, (ROWS,), device=device)
        target[::7] = 3
        loss = loss_of(model(torch.randn(ROWS, 8, dtype=dtype, device=device)), target)
        losses.append(loss.detach())
        backward(loss * torch.rand_like(loss), model)

    torch.manual_seed(0)
    return outcome(nn.Linear(8, CLASSES, dtype=dtype, device=run.device), step, scope), losses


@pytest.fixture(autouse=True)
def _on_device(device):
    run.device = device


def bytes_a_logit(*args, **kwargs):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        run(*args, **kwargs)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak / LOGITS


def tight():
    return scheduler_with(9 * LOGITS)


def check(loss_of, steps=1, **options):
    scheduler = tight()
    for _ in range(steps):
        assert_identical(
            run(loss_of, scheduler, **options), run(loss_of, contextlib.nullcontext(), **options)
        )
    return scheduler.report()


def upcast(logits, target):
    logits = logits.float()
    return F.cross_entropy(logits, target)


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 4.5), (torch.bfloat16, 6.5)])
def test_bytes_for_each_logit(dtype, most):
    assert bytes_a_logit(upcast, contextlib.nullcontext(), dtype) > 12
    scheduler = tight()
    for _ in range(4):
        assert bytes_a_logit(upcast, scheduler, dtype) < most


def test_with_room_to_spare_the_loss_is_left_alone():
    assert bytes_a_logit(upcast, scheduler_with()) > 12


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_bits_are_torchs(dtype, reduction, weighted):
    def loss_of(logits, target):
        weight = torch.rand(CLASSES, dtype=dtype, device=logits.device) if weighted else None
        loss = F.cross_entropy(logits, target, weight, ignore_index=3, reduction=reduction)
        names.append(str(loss.grad_fn.next_functions[0][0]))
        return loss

    names, scheduler = [], scheduler_with(2 * dtype.itemsize * LOGITS)
    assert_identical(run(loss_of, scheduler, dtype), run(loss_of, contextlib.nullcontext(), dtype))
    assert ["LogSoftmax" in name for name in names] == [False, True]


CALLS = {
    "all ignored": lambda logits, target: F.cross_entropy(logits, target * 0 - 100),
    "label smoothing": lambda logits, target: F.cross_entropy(logits, target, label_smoothing=0.1),
    "probabilities": lambda logits, target: F.cross_entropy(
        logits, torch.full_like(logits, 0.1)[:1].expand_as(logits)
    ),
    "module": lambda logits, target: nn.CrossEntropyLoss()(logits, target),
    "saved by another op": lambda logits, target: (
        F.cross_entropy(logits, target) + logits.logsumexp(1).mean()
    ),
    "saved by its maker": lambda logits, target: F.cross_entropy(logits.tanh(), target),
    "twice": lambda logits, target: F.cross_entropy(logits, target) + F.cross_entropy(logits, target.flip(0)),
    "a slice": lambda logits, target: F.cross_entropy(logits[3:], target[3:]),
    "infinite": lambda logits, target: F.cross_entropy(
        logits.index_fill(1, target[:1] * 0, -torch.inf), target
    ),
    "in a region": lambda logits, target: checkpoint(
        F.cross_entropy, logits[: ROWS // 2], target[: ROWS // 2]
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls(name):
    check(CALLS[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast(dtype, device):
    check(torch.autocast(device.type, torch.bfloat16)(F.cross_entropy), dtype=dtype)


@pytest.mark.parametrize("hold", [lambda t: t, torch.Tensor.detach, torch.Tensor.untyped_storage])
def test_logits_that_the_program_holds_are_not_overwritten(hold):
    def loss_of(logits, target):
        held.append((hold(logits), logits.detach().clone()))
        return F.cross_entropy(logits, target)

    held = []
    check(loss_of, steps=3)
    for logits, copy in held:
        logits = logits if torch.is_tensor(logits) else copy.new_empty(0).set_(logits).view_as(copy)
        assert torch.equal(logits, copy)


def test_backward_twice():
    check(upcast, 3, backward=lambda loss, _: [loss.backward(retain_graph=keeps) for keeps in (True, False)])


@pytest.mark.parametrize("with_loss", [False, True])
def test_a_second_derivative(with_loss):
    def backward(loss, model):
        (gradient,) = torch.autograd.grad(loss, model.weight, create_graph=True)
        (gradient.square().sum() + (loss if with_loss else 0)).backward()

    scheduler = scheduler_with(11 * LOGITS, disk="64MiB")
    assert_identical(
        run(upcast, scheduler, backward=backward), run(upcast, contextlib.nullcontext(), backward=backward)
    )


def test_a_target_out_of_range_is_torchs_error(device):
    if device.type != "cpu":
        pytest.skip("a failed assertion on a GPU ends its context")
    with pytest.raises(IndexError, match="out of bounds"):
        run(lambda logits, target: F.cross_entropy(logits, target + CLASSES), tight())


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="this torch has no fused loss")
def test_torchs_fused_loss():
    def loss_of(logits, target):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=64)
        return F.linear_cross_entropy(
            logits[:, :8].tanh(), logits[:64, :8].sin(), target % 64, options=options
        )

    check(loss_of, 4)
