"""A write to a region's input gives plain autograd's result or an error, and never a wrong gradient."""

import dataclasses
import functools
import types

import pytest
import torch

from recomputed import CheckpointError, checkpoint
from tests.regions.programs import Block, OpaqueSine, assert_as_plain, batch
from tests.support import recomputing


@dataclasses.dataclass(slots=True)
class Record:
    x: torch.Tensor


class Table(dict):
    pass


PASSED = {
    "positional": lambda call, f, x: call(f, x),
    "keyword": lambda call, f, x: call(lambda *, x: f(x), x=x),
    "list": lambda call, f, x: call(lambda xs: f(xs[0]), [x]),
    "nested": lambda call, f, x: call(lambda *, table: f(table["k"][0]), table={"k": (x,)}),
}
IN_OBJECTS = {
    "dataclass": lambda call, f, x: call(lambda record: f(record.x), Record(x)),
    "namespace": lambda call, f, x: call(lambda space: f(space.xs[0]), types.SimpleNamespace(xs=[x])),
    "dict subclass": lambda call, f, x: call(lambda table: f(table["k"]), Table(k=x)),
}
CAPTURED = {
    "closure": lambda call, f, x: call(lambda: f(x)),
    "partial": lambda call, f, x: call(functools.partial(f, x=x)),
}
WAYS = PASSED | IN_OBJECTS | CAPTURED


@pytest.mark.parametrize("way", WAYS)
def test_a_write_after_the_forward_raises(device, way):
    x = batch(device)
    y = WAYS[way](checkpoint, lambda x: OpaqueSine.apply(x + 1), x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match=r"input of a checkpoint region.*modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("way", PASSED)
def test_under_a_scheduler_a_write_after_the_forward_is_harmless(device, way):
    def program(block, call):
        x = block(batch(device))
        y = PASSED[way](call, lambda x: block(x + 1), x)
        x.mul_(2)
        (y * x).sum().backward()

    assert assert_as_plain(Block().to(device), program, recomputing()).replays == 1


def test_a_write_to_an_input_that_other_hooks_hold(device):
    x = batch(device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        y = checkpoint(lambda x: (x + 1).sin(), x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("way", PASSED)
def test_a_region_may_write_its_own_input(device, context, way):
    def program(block, call):
        x = block(batch(device))
        loss = (PASSED[way](call, lambda x: block(x.mul_(2)), x) * x).sum()
        del x
        loss.backward(retain_graph=True)
        loss.backward()

    assert_as_plain(Block().to(device), program, context)


def test_a_write_that_changes_no_version(replaying):
    def program(block, call):
        def function(x):
            x.data.mul_(2)
            return block(x)

        call(function, block(batch("cpu"))).sum().backward()

    assert_as_plain(Block(), program, replaying)


def test_a_region_that_empties_its_input_through_data():
    def program(block, call):
        def function(x):
            y = block(x * 2)
            x.data = x.data[:0]
            return y

        call(function, batch("cpu").detach()).sum().backward()

    assert_as_plain(Block(), program)


def test_an_inner_region_may_write_the_outer_ones_input(device, context):
    def program(block, call):
        def outer(x):
            return block(call(lambda x: block(x.mul_(2)), x))

        call(outer, block(batch(device))).sum().backward()

    assert_as_plain(Block().to(device), program, context)


@pytest.mark.parametrize("way", IN_OBJECTS)
def test_a_region_that_writes_into_an_object_cannot_replay(device, way):
    x = batch(device)
    y = IN_OBJECTS[way](checkpoint, lambda x: (x.mul_(2) + 1).sin(), x)
    before = x.detach().clone()
    with pytest.raises(CheckpointError, match="inside an object"):
        y.sum().backward()
    assert torch.equal(x, before)


def test_a_write_to_one_of_two_inputs_that_overlap(device):
    x = batch(device)
    y = checkpoint(lambda a, b: (a.mul_(2) + b).sin(), x[:8], x[4:12])
    with pytest.raises(CheckpointError, match="shares memory"):
        y.sum().backward()


def test_a_list_that_the_function_empties(device, context):
    def program(block, call):
        call(lambda stack: block(stack.pop()), [batch(device)]).sum().backward()

    assert_as_plain(Block().to(device), program, context)


@pytest.mark.parametrize("passed", [False, True])
def test_a_weight_updated_before_the_replay(device, replaying, passed):
    block = Block().to(device)
    bias = block.layers[0].bias
    with replaying:
        if passed:
            y = checkpoint(lambda x, b: OpaqueSine.apply(x + b), batch(device), bias)
        else:
            y = checkpoint(block, batch(device))
    with torch.no_grad():
        bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_saved_tensor_written_inside_the_region(device, context):
    with pytest.raises(RuntimeError, match="modified by an inplace"), context:
        checkpoint(lambda x: x.exp().add_(1).sin(), batch(device)).sum().backward()


@pytest.mark.parametrize("nested", [False, True])
def test_a_kernel_that_overwrites_its_saved_tensor_in_backward(device, context, nested):
    class Destructive(OpaqueSine):
        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].data.cos_()

    def program(block, call):
        def inner(x):
            return Destructive.apply(block(x))

        call((lambda x: call(inner, block(x))) if nested else inner, batch(device)).sum().backward()

    assert_as_plain(Block().to(device), program, context)
