"""Unpacking comes in any order, more than once, or never, and a graph that is gone leaves nothing."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.hazards.ways import Model, flush_autograd_queue, no_cycle_collector
from tests.scheduler.leftovers import assert_nothing_held
from tests.support import assert_identical, recomputing


def noisy(model, x):
    return F.dropout(model.linear(x).sigmoid(), 0.2) * x


def test_backward_three_times(way):
    def backward(model, loss):
        for retain in (True, True, False):
            loss.backward(retain_graph=retain)

    way.check(noisy, backward)


def test_a_second_backward_without_retain_graph_is_refused(way):
    def backward(model, loss):
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()

    way.check(noisy, backward)


def derivative(order):
    def backward(model, loss):
        for _ in range(order - 1):
            (gradient,) = torch.autograd.grad(loss, model.weight, create_graph=True)
            loss = gradient.sin().sum()
        loss.backward()

    return backward


@pytest.mark.parametrize("order", [2, 3])
def test_higher_derivatives(way, order):
    way.check(noisy, derivative(order))


# With no hooks there, the new graph holds all that it is given, so half of the memory may not do.
@pytest.mark.parametrize("way", ["recompute", "offload"], indirect=True)
def test_a_second_derivative_after_the_block(way):
    way.check(noisy, after=derivative(2))


class ReadsTwice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.exp(), None, x)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[1] + ctx.saved_tensors[0] - ctx.saved_tensors[3] / 2


def test_saved_tensors_are_read_twice(way):
    way.check(lambda model, x: ReadsTwice.apply(x))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)])
def test_side_losses_go_backward_in_any_order(way, order):
    def layer(model, x):
        model.losses.append(noisy(model, x).sum())
        return x

    def backward(model, loss):
        for i in order:
            model.losses[i].backward(retain_graph=True)
        model.losses.clear()
        loss.backward()

    way.check(layer, backward, setup=lambda model: setattr(model, "losses", []))


def test_a_branch_is_never_unpacked(way):
    def layer(model, x):
        model.unused.append(noisy(model, x).sum())
        return x

    def backward(model, loss):
        loss.backward()
        model.unused.clear()

    way.check(layer, backward, setup=lambda model: setattr(model, "unused", []))


def test_backward_runs_in_the_middle_of_the_forward(way):
    def layer(model, x):
        (force,) = torch.autograd.grad(noisy(model, x).sum(), x, create_graph=True)
        return x - force

    way.check(layer)


def test_saved_tensors_are_read_during_the_forward(way):
    def layer(model, x):
        y = (x * 2).sin()
        z = y.cos().cos()
        return z * y.grad_fn._saved_self

    way.check(layer)


def test_gradients_keep_the_bits_that_any_dispatch_mode_would_change(way):
    way.check(lambda model, x: x * (1 + x / 9).prod(0))


def test_batched_gradients(way):
    def backward(model, loss):
        seeds = torch.arange(3.0, device=model.device)
        model.seen += torch.autograd.grad(loss, model.weight, seeds, is_grads_batched=True)

    way.check(noisy, backward)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_forward_mode_inside_the_step(way):
    def layer(model, x):
        with forward_ad.dual_level():
            y = model.linear(forward_ad.make_dual(x, x.cos())).tanh()
            return torch.mul(*forward_ad.unpack_dual(y))

    way.check(layer)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_vmap_and_jvp_inside_the_step(way):
    def layer(model, x):
        x = torch.vmap(lambda row: model.linear(row).sin())(x)
        return torch.func.jvp(torch.tanh, (x,), (x.cos(),))[1]

    way.check(layer)


@pytest.mark.parametrize("scope", [torch.autograd.graph.save_on_cpu, torch.autograd.set_detect_anomaly])
def test_torchs_own_scopes_inside_the_step(way, scope):
    def layer(model, x):
        with scope(way.device.type == "cpu"):
            return noisy(model, x)

    way.check(layer)


@pytest.mark.parametrize("reentrant", [True, False])
def test_torchs_own_checkpoint_inside_the_step(way, reentrant):
    way.check(lambda model, x: checkpoint(noisy, model, x, use_reentrant=reentrant))


class Boom(Exception):
    pass


def explode(*args):
    raise Boom


@pytest.mark.parametrize("end", ["dropped", "dropped after the block", "forward raises", "backward raises"])
def test_a_graph_that_is_gone_frees_everything_without_the_cycle_collector(way, end):
    storages = []

    def layer(model, x):
        y = noisy(model, x).relu_().exp()
        storages.extend(weakref.ref(t.untyped_storage()) for t in (x, y))
        if end == "backward raises" and len(storages) == 4:
            y.register_hook(explode)
        return y

    def step(scheduler):
        with contextlib.suppress(Boom), scheduler:
            loss = Model(way.device, 0).loss(layer)
            if end == "forward raises":
                explode()
            elif end == "backward raises":
                loss.backward()
            elif end == "dropped":
                del loss
        flush_autograd_queue(way.device)

    scheduler = way.start(step)
    with no_cycle_collector():
        for _ in range(3):
            storages.clear()
            step(scheduler)
            way.assert_evicted()
            assert_nothing_held(scheduler)
            assert not any(reference() is not None for reference in storages)


def test_a_kept_result_does_not_hold_its_own_node(way):
    """A sparse result is kept as it is. With its `grad_fn` it would close a cycle that nothing frees."""

    class Witness:
        pass

    def layer(model, x):
        y = torch.sparse.softmax(x.to_sparse(), 1)
        y.grad_fn.metadata["witness"] = witness = Witness()
        witnesses.append(weakref.ref(witness))
        return y.to_dense()

    witnesses = []
    scheduler = way.start(lambda scheduler: forward(scheduler, way.device, layer))
    with no_cycle_collector():
        forward(scheduler, way.device, layer)
        assert witnesses and not any(reference() for reference in witnesses)


def forward(scheduler, device, layer):
    with scheduler:
        Model(device, 0).loss(layer)


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](x.new_ones(()))[0],
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func_is_refused_with_a_way_round(way, transform):
    def energy(x):
        return x.sin().sum()

    def by_autograd(model, x):
        return torch.autograd.grad(energy(x), x, create_graph=True)[0]

    way.check(by_autograd)
    model = Model(way.device, 0)
    with (
        pytest.raises(RuntimeError, match=r"outside the `with` block, or use torch\.autograd\.grad"),
        way.scheduler,
    ):
        model.loss(lambda model, x: transform(energy, x))
    assert_nothing_held(way.scheduler)
    assert_identical(transform(energy, model.weight), by_autograd(model, model.weight))


def test_a_graph_is_dropped_after_the_block_where_earlier_ones_ran_backward(device):
    def loss_of(model):
        with scheduler:
            return model.linear(model.batch).sin().sum()

    with contextlib.closing(recomputing()) as scheduler:
        for seed in range(4):
            loss_of(Model(device, seed)).backward()
        loss_of(Model(device, 0))
        assert_nothing_held(scheduler)
