"""Where plain autograd gives back the program's own object, so does the scheduler, with its attributes."""

import contextlib
import weakref

import pytest
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tests.hazards.test_layout import Saves
from tests.hazards.ways import DEPTH, Model
from tests.support import offloading, recomputing, scheduler_with


class Scaled(torch.Tensor):
    scale = 0.5


class Slotted(torch.Tensor):
    __slots__ = ("scale",)


class Unobtrusive(torch.Tensor):
    """Like `Parameter`, its ops give plain tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl


KINDS = {
    "batch": lambda model, x: model.batch,
    "recorded result": lambda model, x: x.detach().cos(),
    "made without grad": torch.no_grad()(lambda model, x: x.cos()),
    "alias of an activation": lambda model, x: x.detach(),
    "alias of a weight": lambda model, x: model.weight.detach(),
    "view": lambda model, x: x.detach().cos()[3:, ::2],
    "mask": lambda model, x: x > 0,
    "scalar": lambda model, x: torch.tensor(2.0),
    "empty": lambda model, x: x.new_empty(0),
    "conjugate": lambda model, x: torch.complex(x, x).detach().conj(),
    "sparse": lambda model, x: x.detach().to_sparse(),
    "from numpy": lambda model, x: torch.from_numpy(x.detach().cpu().numpy().copy()),
    "subclass": lambda model, x: x.detach().cos().as_subclass(Scaled),
    "subclass whose ops give plain tensors": lambda model, x: x.detach().cos().as_subclass(Unobtrusive),
    "trainable parameter": lambda model, x: torch.nn.Parameter(x.detach().cos()),
    "activation": lambda model, x: x.cos(),
    "view of an activation": lambda model, x: x.cos()[3:, ::2],
    "frozen parameter": lambda model, x: torch.nn.Parameter(x.detach().cos(), requires_grad=False),
}
kinds = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def save(x, tensor, inspect):
    with torch._C.DisableTorchFunctionSubclass():
        return Saves.apply(x, tensor, inspect)


@kinds
def test_what_the_program_holds_comes_back_as_the_same_object(way, make):
    def layer(model, x):
        held = make(model, x)
        by_object, by_weak_key, reference = {held: 1}, WeakIdKeyDictionary({held: 1}), weakref.ref(held)

        def inspect(back):
            model.seen.append([back is held, back is reference(), back in by_object, back in by_weak_key])
            assert all(model.seen[-1])

        return save(x, held, inspect)

    way.check(layer)


@kinds
def test_type_and_attributes_outlive_the_programs_reference(way, make):
    def layer(model, x):
        tensor = make(model, x)
        kind = type(tensor)

        def inspect(back):
            assert type(back) is kind and vars(back) == {"scale": 2}

        x = save(x, tensor, inspect)
        tensor.scale = 2
        return x

    way.check(layer)


def test_an_attribute_from_before_the_save_can_be_changed_after_it(way):
    def layer(model, x):
        tensor = x.detach().cos()
        tensor.scale, tensor.shift = 1, 3
        x = save(x, tensor, lambda back: model.seen.append([back.scale, back.shift]))
        tensor.scale = 2
        return x

    way.check(layer)


def test_the_slots_of_a_subclass_outlive_the_programs_reference(way):
    def layer(model, x):
        tensor = x.detach().cos().as_subclass(Slotted)
        tensor.scale = 2
        return save(x, tensor, lambda back: model.seen.append(getattr(back, "scale", 1)))

    way.check(layer)


def test_an_attribute_that_is_deleted_after_the_save_is_gone(way):
    def layer(model, x):
        tensor = x.detach().cos()
        x = save(x, tensor, lambda back: model.seen.append(len(vars(back))))
        tensor.scale = 2
        del tensor.scale
        return x

    way.check(layer)


class SavesItsMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, inspect):
        mask = x > 0
        ctx.inspect = inspect
        ctx.mark_non_differentiable(mask)
        ctx.save_for_backward(mask)
        return x * mask, mask

    @staticmethod
    def backward(ctx, grad, _):
        (mask,) = ctx.saved_tensors
        ctx.inspect(mask)
        return grad * mask, None


@pytest.mark.parametrize("is_held", [True, False])
def test_a_saved_output_that_needs_no_gradient(way, is_held):
    def layer(model, x):
        x, mask = SavesItsMask.apply(x, lambda back: model.seen.append([back is held, back.scale]))
        mask.scale, held = 2, mask if is_held else None
        return x

    way.check(layer)


class SavesItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place, inspect):
        ctx.inspect = inspect
        result = x.exp_() if in_place else x.exp()
        ctx.mark_dirty(*[x] * in_place)
        ctx.save_for_backward(None, result)
        return result

    @staticmethod
    def backward(ctx, grad):
        _, result = ctx.saved_tensors
        ctx.inspect(result)
        return grad * result, None, None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_saved_output_that_needs_a_gradient_is_a_new_object(way, in_place):
    def layer(model, x):
        x = SavesItsResult.apply(x.cos(), in_place, lambda back: model.seen.append(len(vars(back))))
        x.scale = 2
        return x

    way.check(layer)


def test_a_second_derivative_goes_through_a_saved_input(way):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return x.factor * x * grad

    def layer(model, x):
        x = x.cos()
        x.factor = 2
        return Square.apply(x)

    def twice(model, loss):
        (gradient,) = torch.autograd.grad(loss, model.weight, create_graph=True)
        gradient.square().sum().backward()

    way.name = way.name.replace("planner", "offload")  # What a backward saves cannot be halved by dropping.
    way.check(layer, twice)


def test_a_function_whose_saved_tensors_are_cleared_when_read(way):
    class Once(Saves):
        clear_saved_tensors_on_access = True

    def layer(model, x):
        held = x.cos()
        return Once.apply(x, held, lambda back: model.seen.append(back is held))

    way.check(layer)


def test_torch_is_left_as_it_was_once_the_graph_has_gone(device):
    model, context = Model(device, 0), torch.autograd.function.BackwardCFunction
    with recomputing():
        loss = save(model.bias, model.weight, model.seen.append).sum()
    loss.backward()
    assert model.seen[0] is model.weight and "saved_tensors" not in vars(context)


def test_a_builtin_node_gives_back_the_same_object(way):
    def layer(model, x):
        x = x * model.batch
        assert x.grad_fn._saved_other is model.batch
        return x

    way.check(layer)


class SavesTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, first, second, inspect):
        ctx.inspect = inspect
        ctx.save_for_backward(first, second)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.inspect(*ctx.saved_tensors)
        return grad, None, None, None


@pytest.mark.parametrize("alias", [lambda t: t, torch.Tensor.detach], ids=["one object", "two objects"])
def test_objects_on_one_storage_stay_the_same_or_apart(way, alias):
    def layer(model, x):
        first = x.detach().cos()
        return SavesTwice.apply(x, first, alias(first), lambda a, b: model.seen.append(a is b))

    way.check(layer)


def test_an_attribute_set_in_one_backward_is_there_in_the_next(way):
    def layer(model, x):
        def count(back):
            back.reads = getattr(back, "reads", 0) + 1
            model.seen.append(back.reads)

        return save(x, x.detach().cos(), count)

    def twice(model, loss):
        loss.backward(retain_graph=True)
        loss.backward()

    way.check(layer, twice)


def test_new_data_in_a_held_tensor_reaches_backward(way):
    def layer(model, x):
        mask = x.detach().cos()
        model.seen.append(mask)
        x = x * mask
        mask.data = torch.full_like(mask, 2)
        return x

    way.check(layer)


def test_with_room_to_spare(device):
    scheduler = scheduler_with()
    for seed in range(4):
        model = Model(device, seed)
        with scheduler:
            model.loss(lambda model, x: save(x, model.batch, model.seen.append)).backward()
        assert [back is model.batch for back in model.seen] == [True] * DEPTH


@pytest.mark.parametrize("make_scheduler", [recomputing, offloading])
def test_an_attribute_set_after_the_save_does_not_keep_a_tensor_out_of_the_budget(device, make_scheduler):
    def evicted_bytes(**attributes):
        def layer(model, x):
            tensor = x.detach().cos()
            x = x * tensor
            vars(tensor).update(attributes)
            return x

        with contextlib.closing(make_scheduler()) as scheduler:
            for seed in range(5):
                with scheduler:
                    Model(device, seed).loss(layer).backward()
            report = scheduler.report()
        return report.recomputed_bytes + report.offloaded_bytes

    assert evicted_bytes(scale=2) == evicted_bytes() > 0
