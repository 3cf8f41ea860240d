"""Whole loops under `manage`, whose state moves between the card and pinned memory."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from recomputed import BudgetError, MemoryBudget, RecomputeScheduler
from tests import software_gpu
from tests.cuda.card import move_to, registered_bytes, start_afresh
from tests.managed import test_tensors
from tests.managed.loops import Net, adamw, offloaded_bytes, start
from tests.support import MiB, assert_identical

pytestmark = pytest.mark.usefixtures("late", "timeless")

#: Weights of a MiB each, and four times as much with their gradients and AdamW's state.
LAYERS, WIDTH = 15, 512
#: Before a step's first op and after its block nothing caps the allocator, which may then take a new segment.
MAY_PASS_TOTAL = pytest.mark.filterwarnings("ignore:The process reached")


def loop_with(room_mib=None, host="128MiB", **options):
    """`room_mib` is the part of `total` that cuBLAS's workspaces leave. With none, the loop is plain."""
    start_afresh()
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    (x @ x).sum().backward()
    del x
    torch.cuda.empty_cache()
    budget = room_mib and MemoryBudget(total=torch.cuda.memory_reserved() + room_mib * MiB, host=host)
    return start(budget, functools.partial(adamw, **options), lambda: Net(LAYERS, WIDTH).cuda(), rows=8)


def on_host(tensors):
    return [tensor.detach().cpu() for tensor in tensors]


def state_of(loop):
    states = loop.optimizer.state.values()
    return on_host([*loop.model.parameters(), *(tensor for state in states for tensor in state.values())])


@functools.cache
def plain(program, **options):
    """What the program returns, and the state that it leaves."""
    loop = loop_with(**options)
    return on_host(program(loop) or ()), state_of(loop)


def four_steps(loop):
    loop.step(4)


@pytest.mark.parametrize(
    ("room_mib", "moved", "fused"),
    [
        (160, [False] * 3, True),
        (56, [True, False, False], False),
        (32, [True, True, mock.ANY], True),
        (18, [True] * 3, False),
        (18, [True] * 3, True),
    ],
)
def test_the_loop_is_exact_and_stays_under_total(room_mib, moved, fused):
    _, expected = plain(four_steps, fused=fused)
    loop = loop_with(room_mib, fused=fused)
    with contextlib.closing(loop.block):
        torch.cuda.reset_peak_memory_stats()
        four_steps(loop)
        assert torch.cuda.max_memory_reserved() <= loop.block.budget.total
        assert [nbytes > 0 for nbytes in offloaded_bytes(loop.block.report())] == moved
        assert_identical(state_of(loop), expected)
    assert_identical(state_of(loop), expected)


@pytest.mark.software_gpu
def test_the_report_has_what_is_pinned_and_closing_unpins_it():
    loop = loop_with(24)
    with contextlib.closing(loop.block):
        loop.step(2)
        assert loop.block.report().pinned_bytes == registered_bytes() > 0
    assert registered_bytes() == 0


def on_a_stream_of_its_own(loop):
    loop.step()
    move_to(torch.cuda.Stream())
    loop.step(2)
    move_to(torch.cuda.default_stream())
    loop.step()


@pytest.mark.parametrize(
    "program",
    [
        *(test_tensors.evaluating, test_tensors.with_no_block),
        pytest.param(test_tensors.accumulating, marks=MAY_PASS_TOTAL),
        pytest.param(test_tensors.with_backward_after_the_block, marks=MAY_PASS_TOTAL),
        pytest.param(on_a_stream_of_its_own, marks=MAY_PASS_TOTAL),
    ],
)
def test_an_unedited_program_gets_the_plain_results(program):
    expected = plain(program)
    # A second stream has cuBLAS workspaces of its own.
    loop = loop_with(64 if program is on_a_stream_of_its_own else 24)
    with software_gpu.lagging(100), contextlib.closing(loop.block):
        assert_identical((on_host(program(loop) or ()), state_of(loop)), expected)
        assert torch.cuda.memory_allocated() <= loop.block.budget.total


class Accumulating(torch.autograd.Function):
    """Its backward adds to the weights' gradients as a fused kernel does: no op announces that."""

    @staticmethod
    def forward(ctx, x, *weights):
        ctx.weights = weights
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.sum()
        torch.autograd._enable_record_function(False)
        for weight in ctx.weights:
            weight.grad.add_(total)
        torch.autograd._enable_record_function(True)
        return gradient, *[None] * len(ctx.weights)


def adding_to_gradients_unheard(loop):
    loop.backward()
    layers = loop.model.layers[2:]
    for layer in layers:
        layer.register_forward_hook(lambda _, __, x: Accumulating.apply(x, *layers.parameters()))
    for _ in range(3):
        loop.backward()
    return [weight.grad for weight in layers.parameters()]


def test_a_function_that_adds_to_a_gradient_unheard_loses_nothing():
    expected, _ = plain(adding_to_gradients_unheard)
    loop = loop_with(32)
    with contextlib.closing(loop.block):
        assert_identical(on_host(adding_to_gradients_unheard(loop)), expected)
        assert offloaded_bytes(loop.block.report())[1]


@pytest.mark.parametrize("disk", [0, "1GiB"])
def test_with_no_pinned_tier_the_error_names_host(disk):
    with pytest.raises(BudgetError, match='add host="'):
        start(MemoryBudget(total=40 * MiB, host=0, disk=disk), make_model=lambda: Net(LAYERS, WIDTH).cuda())


def one_step(loop):
    loop.step()


@pytest.mark.software_gpu
@pytest.mark.filterwarnings("ignore:Offloading has stopped short")
def test_when_pinning_is_refused_the_update_is_whole():
    _, expected = plain(one_step)
    loop = loop_with(56)
    with software_gpu.pinning_at_most(4096), contextlib.closing(loop.block):
        with pytest.warns(RuntimeWarning) as caught:
            loop.step()
        assert "could not pin" in str(caught[0].message)
        assert_identical(state_of(loop), expected)
        with pytest.raises(BudgetError, match="could not pin"):
            loop.step()


def exporting(weight):
    return torch.from_dlpack(weight.detach())


def importing(weight):
    theirs = weight.detach().clone()
    weight.data = torch.from_dlpack(theirs)
    return theirs


def managing_late(before_manage):
    """A loop that has to move weights, and what `before_manage` returns for its model."""
    loop = loop_with(None)
    before = before_manage(loop.model)
    total = torch.cuda.memory_reserved() + 6 * MiB
    loop.block = RecomputeScheduler(MemoryBudget(total=total, host="128MiB"))
    loop.block.manage(loop.model, loop.optimizer)
    return loop, before


@pytest.mark.filterwarnings("ignore:The process reached")
@pytest.mark.parametrize(("share", "is_late"), [(exporting, False), (importing, False), (exporting, True)])
def test_a_weight_that_is_shared_through_dlpack_stays_shared(share, is_late):
    def share_some(model):
        return [share(layer.weight) for layer in model.layers[1:13:4]]

    _, expected = plain(four_steps)
    loop, theirs = managing_late(lambda model: is_late or share_some(model))
    with contextlib.closing(loop.block):
        loop.step(2)
        theirs = share_some(loop.model) if is_late else theirs
        loop.step(2)
        assert offloaded_bytes(loop.block.report())[2]
        for tensor, layer in zip(theirs, loop.model.layers[1:13:4], strict=True):
            assert tensor.data_ptr() == layer.weight.data_ptr()
        assert_identical(state_of(loop), expected)


@pytest.mark.filterwarnings("ignore:The process reached")
def test_a_state_dict_does_not_keep_weights_in_place():
    loop, state = managing_late(lambda model: model.state_dict())
    with contextlib.closing(loop.block):
        loop.step(2)
        assert offloaded_bytes(loop.block.report())[2]
        assert_identical(on_host(state.values()), on_host(loop.model.state_dict().values()))
