"""A replay, and what it saves, has the program's own tensor objects and all that hangs on them."""

import contextlib
import functools
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from recomputed import GraphExecGroup, checkpoint, is_recomputing
from tests.regions.programs import WIDTH, Block, OpaqueSine, assert_as_plain, batch, directly
from tests.regions.test_mutation import PASSED
from tests.support import assert_identical, recomputing


class Tagged(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("scale", "unset")


KINDS = {
    "constant": lambda device: batch(device, requires_grad=False),
    "leaf": lambda device: batch(device).detach().requires_grad_(),
    "activation": batch,
    "view": lambda device: batch(device)[8:24],
    "subclass": lambda device: batch(device).as_subclass(Tagged),
    "constant subclass": lambda device: batch(device, requires_grad=False).as_subclass(Tagged),
    "slots": lambda device: batch(device).as_subclass(Slotted),
}


def plain(tensor):
    return tensor.as_subclass(torch.Tensor)


def copying_hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda t: plain(t).detach().clone(), lambda t: t)


def nested(function, *args, **kwargs):
    return checkpoint(lambda *a, **k: checkpoint(function, *a, **k), *args, **kwargs)


def under_hooks(function, *args, **kwargs):
    with copying_hooks():
        return checkpoint(function, *args, **kwargs)


CALLS = pytest.mark.parametrize("call", [checkpoint, nested, under_hooks])


@CALLS
@pytest.mark.parametrize("way", PASSED)
@pytest.mark.parametrize("kind", KINDS)
def test_an_argument_is_the_same_object(device, replaying, kind, way, call):
    block, x, runs = Block().to(device), KINDS[kind](device), []
    before = x.data_ptr(), x._version, x.grad_fn

    def function(given):
        runs.append((is_recomputing(), given is x))
        return block(plain(given))

    with replaying:
        PASSED[way](call, function, x).sum().backward()
    assert set(runs) == {(False, True), (True, True)}
    assert (x.data_ptr(), x._version, x.grad_fn) == before


@CALLS
@pytest.mark.parametrize("kind", KINDS)
def test_an_argument_that_the_program_has_let_go_keeps_its_class_and_attributes(
    device, replaying, kind, call
):
    def program(block, call):
        def tagged():
            x = KINDS[kind](device)
            x.scale, x.kind = 0.5, type(x)
            return x

        def function(x):
            assert type(x) is x.kind and not hasattr(x, "unset")
            return block(plain(x) * x.scale)

        call(function, tagged()).sum().backward()

    assert_as_plain(Block().to(device), program, replaying, call)


@CALLS
@pytest.mark.parametrize("table", [dict, WeakIdKeyDictionary])
def test_a_dict_keyed_by_an_activation(device, replaying, table, call):
    def program(block, call):
        scales, x = table(), block(batch(device))
        scales[x] = 0.5
        loss = call(lambda x: block(x * scales.get(x, 1.0)), x).sum()
        del x
        loss.backward()

    assert_as_plain(Block().to(device), program, replaying, call)


def test_alone_an_activation_keeps_its_id(device):
    ids = []
    checkpoint(lambda x: ids.append(id(x)) or x.sin(), batch(device)).sum().backward()
    assert len(ids) == 2 and ids[0] == ids[1]


@pytest.mark.parametrize("around", [recomputing, copying_hooks])
def test_identity_keeps_no_activation_alive(device, no_collector, around):
    block = Block().to(device)
    with around():
        x = batch(device)
        references = weakref.ref(x), weakref.ref(x.untyped_storage())
        loss = checkpoint(lambda x: block(x + 1), x).sum()
        del x
        assert [reference() for reference in references] == [None, None]
        loss.backward()
    assert block.replays == 1


@pytest.mark.parametrize("ending", ["written inside", "forward raises", "backward raises"])
def test_an_argument_that_refers_to_its_region_is_freed(device, no_collector, ending):
    def function(x):
        y = (x * 2).sin()
        if ending != "backward raises":
            x.add_(y)
        return 1 / 0 if ending == "forward raises" else y

    x, table = batch(device), WeakIdKeyDictionary()
    storage = weakref.ref(x.untyped_storage())
    if ending != "backward raises":
        table[x] = None
    with contextlib.suppress(ZeroDivisionError):
        x += checkpoint(function, x)
    if ending == "backward raises":
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            x.sum().backward()
    del x
    assert storage() is None


def test_attributes_that_change_around_the_forward(device, replaying):
    block, x, seen = Block().to(device), batch(device), []
    x.scale, x.calls = 0.5, 0

    def function(x):
        seen.append(dict(vars(x)))
        x.calls += 1
        x.visited = True
        return block(x)

    with replaying:
        loss = checkpoint(function, x).sum()
        x.scale, x.late = 2.0, "late"
        loss.backward()
    assert seen == [{"scale": 0.5, "calls": 0}, {"scale": 0.5, "calls": 0, "late": "late"}]
    assert vars(x) == {"scale": 2.0, "calls": 1, "visited": True, "late": "late"}


@pytest.mark.parametrize("write", [lambda t: t.mul_(2), lambda t: t.data.mul_(2)], ids=["op", "data"])
def test_a_constant_that_the_region_writes_is_the_same_object_and_written_once(replaying, write):
    def program(block, call):
        factor = torch.ones(WIDTH)

        def function(x, given):
            assert given is factor
            write(given)
            return block(x * given)

        loss = call(function, batch("cpu"), factor).sum()
        version = factor._version
        loss.backward()
        assert factor._version == version
        assert_identical(factor, torch.full([WIDTH], 2.0))

    assert_as_plain(Block(), program, replaying)


def test_an_activation_that_the_region_writes_keeps_its_class_and_attributes(device):
    def program(block, call):
        def function(x):
            assert type(x) is Slotted
            return block(plain(x.mul_(x.scale)))

        x = block(batch(device)).as_subclass(Slotted)
        x.scale = 0.5
        (call(function, x) * plain(x)).sum().backward()

    assert_as_plain(Block().to(device), program)


@pytest.mark.parametrize("around", [recomputing, copying_hooks])
def test_a_copy_is_still_what_the_replay_reads(around):
    def gradient(call, scope):
        torch.manual_seed(0)
        x, shift = batch("cpu"), torch.ones(WIDTH)
        with scope:
            loss = call(lambda x, shift: OpaqueSine.apply(x + shift), x, shift).sum()
            shift.data.zero_()
            return torch.autograd.grad(loss, x), shift

    assert_identical(gradient(checkpoint, around()), gradient(directly, contextlib.nullcontext()))


def test_a_function_that_asks_for_its_arguments_gradient(device, replaying):
    def program(block, call):
        x = batch(device, requires_grad=False)

        def function(given):
            assert given is x
            y = block(given) + block(given.requires_grad_())
            return y * torch.autograd.grad(y.sum(), given, create_graph=True)[0]

        call(function, x).sum().backward()
        block.layers[0].bias.grad += x.grad.sum(0)

    assert_as_plain(Block().to(device), program, replaying)


@pytest.mark.parametrize("names_inputs", [False, True])
def test_a_backward_inside_the_region_accumulates_once(device, names_inputs):
    def gradient(call):
        leaf = torch.ones(4, device=device, requires_grad=True)

        def function(x):
            (x * 2).sin().sum().backward(inputs=[x] if names_inputs else None)
            return (x * 3).sin()

        call(function, leaf if names_inputs else leaf + 1).sum().backward()
        return leaf.grad

    assert_identical(gradient(checkpoint), gradient(directly))


class Observer(nn.Module):
    """Finds its scale through the identity of a buffer, which it may also update."""

    def __init__(self, rows=1, updates=False):
        super().__init__()
        self.register_buffer("level", torch.ones(rows, WIDTH))
        self.updates = updates
        self.scales = {self.level: 0.5}
        self.level.shift = 3.0

    def forward(self, x):
        if self.updates:
            self.level.add_(1)
        return x * (self.level[0] * self.scales.get(self.level, 1.0)) + getattr(self.level, "shift", 0.0)


@CALLS
@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("updates", [False, True])
def test_a_buffer_is_the_same_object(replaying, rows, updates, call):
    def program(model, call):
        address = model[0].level.data_ptr()
        call(model, call(model, batch("cpu"))).sum().backward()
        assert model[0].level.data_ptr() == address and model[0].level in model[0].scales

    assert_as_plain(nn.Sequential(Observer(rows, updates), Block()), program, replaying, call)


def test_a_buffer_that_two_modules_share_and_update(replaying):
    model = nn.Sequential(Observer(updates=True), Observer(updates=True), Block())
    model[1].level = model[0].level
    assert_as_plain(model, lambda model, call: call(model, batch("cpu")).sum().backward(), replaying)


def test_a_buffer_that_is_written_after_the_region_saved_it():
    module = Observer()

    def function(x):
        y = x * module.level
        module.level.add_(1)
        return y.sin()

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        checkpoint(function, batch("cpu")).sum().backward()


def test_a_replay_that_raises_gives_the_buffers_back():
    module = Observer(updates=True)

    def function(x):
        y = module(x)
        return 1 / 0 if is_recomputing() else y.sin()

    with pytest.raises(ZeroDivisionError):
        checkpoint(function, batch("cpu")).sum().backward()
    assert_identical(module.level, torch.full([1, WIDTH], 2.0))
    assert module.level._version == 1


def test_two_threads_that_finish_their_replays_in_the_order_of_starting():
    first, second = Observer(updates=True), Observer(updates=True)
    level = second.level = first.level
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def function(module, entered, may_leave, x):
        if is_recomputing():
            entered.set()
            assert may_leave.wait(60)
        return module(x).sin()

    def finish_first(loss):
        loss.backward()
        first_out.set()

    loss = checkpoint(functools.partial(function, first, first_in, second_in), batch("cpu")).sum()
    thread = threading.Thread(target=finish_first, args=(loss,))
    loss = checkpoint(functools.partial(function, second, second_in, first_out), batch("cpu")).sum()
    address = level.data_ptr()
    thread.start()
    assert first_in.wait(60)
    loss.backward()
    thread.join()
    assert first.level is second.level is level and level.data_ptr() == address
    assert_identical(level, torch.full([1, WIDTH], 3.0))


class Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mask, unpacked):
        ctx.save_for_backward(mask)
        ctx.unpacked = unpacked
        return x * plain(mask)

    @staticmethod
    def backward(ctx, grad):
        (mask,) = ctx.saved_tensors
        ctx.unpacked.append(mask)
        return grad * plain(mask), None, None


@CALLS
@pytest.mark.parametrize("scope", [contextlib.nullcontext, GraphExecGroup])
@pytest.mark.parametrize("source", ["argument", "subclass", "closure", "buffer", "updated buffer"])
def test_a_saved_constant_unpacks_as_the_same_object(source, scope, call):
    module, unpacked = Observer(updates=source == "updated buffer"), []
    mask = module.level if "buffer" in source else torch.ones(WIDTH)
    mask = mask.as_subclass(Tagged) if source == "subclass" else mask

    def function(x, given=None):
        return Masked.apply(module(x), mask if given is None else given, unpacked)

    loss = call(function, batch("cpu"), *([mask] if source in ("argument", "subclass") else [])).sum()
    with scope():
        loss.backward()
    assert len(unpacked) == 1 and unpacked[0] is mask


@pytest.mark.parametrize("scope", [contextlib.nullcontext, GraphExecGroup])
def test_a_saved_constant_that_the_region_made_keeps_its_attributes(device, scope):
    unpacked = []

    def function(x):
        mask = torch.ones(WIDTH, device=device)
        mask.scale = 0.5
        return Masked.apply(x, mask, unpacked)

    loss = checkpoint(function, batch(device)).sum()
    with scope():
        loss.backward()
    assert [mask.scale for mask in unpacked] == [0.5]
