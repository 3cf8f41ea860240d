"""However a graph ends, all that its regions held is freed at once, without the cycle collector."""

import contextlib
import gc
import weakref

import pytest
import torch

from recomputed import checkpoint, create_selective_checkpoint_contexts, is_recomputing
from tests.regions.programs import Block, batch

pytestmark = pytest.mark.usefixtures("no_collector")


class Token:
    pass


@pytest.mark.parametrize("ending", ["backward", "dropped", "retained", "forward raises", "replay raises"])
@pytest.mark.parametrize("nested", [False, True])
def test_everything_is_freed(device, context, ending, nested):
    block, held = Block().to(device), []

    def function(x, token):
        held.extend([weakref.ref(x.untyped_storage()), weakref.ref(token)])
        y = checkpoint(block, block(x)) if nested else block(x)
        if ending == ("replay raises" if is_recomputing() else "forward raises"):
            raise ZeroDivisionError
        return block(y)

    def step():
        loss = checkpoint(function, block(batch(device)), Token()).sum()
        if ending != "dropped":
            loss.backward(retain_graph=ending == "retained")
        return loss if ending == "backward" else None

    with contextlib.suppress(ZeroDivisionError), context:
        spent = step()
    assert block.alive() == 0
    assert held and [reference() for reference in held] == [None] * len(held)
    spent = None  # noqa: F841


def test_a_region_keeps_its_input_and_none_of_what_it_saves(device):
    block, x = Block().to(device), batch(device)
    storage = weakref.ref(x.untyped_storage())
    loss = checkpoint(block, x).sum()
    del x
    assert block.alive() == 0 and storage() is not None
    loss.backward(retain_graph=True)
    assert block.alive() == 0


def test_backward_frees_each_region_before_it_replays_the_next(device, replaying):
    first, second, alive = Block().to(device), Block().to(device), []
    first.register_forward_pre_hook(lambda *_: alive.append(second.alive()))
    with replaying:
        checkpoint(second, checkpoint(first, batch(device))).sum().backward()
    assert alive == [0, 0] and second.replays == 1


def test_a_partial_backward_leaves_no_result_behind(device):
    block = Block().to(device)
    loss = checkpoint(block, batch(device)).sum()
    torch.autograd.grad(loss, block.layers[1].weight, retain_graph=True)
    assert (block.replays, block.alive()) == (1, 0)


class Meter:
    """Owns hooks and a policy, and holds the last result."""

    def pack(self, tensor):
        return tensor.detach()

    def unpack(self, tensor):
        return tensor

    def contexts(self):
        return create_selective_checkpoint_contexts(lambda *_, **__: self is None)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("owns", ["hooks", "policy"])
def test_an_owner_that_holds_the_result_can_be_collected(device, owns, nested):
    if owns == "policy" and torch.__version__ < "2.13":
        pytest.skip("its replays ask the policy")
    block, x = Block().to(device), batch(device)

    def function():
        return checkpoint(lambda: block(x)) if nested else block(x)

    def run(meter):
        if owns == "policy":
            meter.last = checkpoint(function, context_fn=meter.contexts)
        else:
            with torch.autograd.graph.saved_tensors_hooks(meter.pack, meter.unpack):
                meter.last = checkpoint(function, respect_saved_tensors_hooks=True)
        return weakref.ref(meter), weakref.ref(meter.last)

    references = run(Meter())
    gc.collect()
    assert [reference() for reference in references] == [None, None]
