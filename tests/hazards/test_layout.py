"""Backward gets each saved tensor as it was: its geometry, its bits, its type and its identity."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from tests.hazards.ways import DEPTH, TENSOR_BYTES, Model, N
from tests.support import offloading, recomputing


def describe(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        tensor.is_conj(),
        tensor.is_neg(),
    )


class Saves(torch.autograd.Function):
    """Shows `inspect` what backward gets for `saved`."""

    @staticmethod
    def forward(ctx, x, saved, inspect):
        ctx.inspect = inspect
        ctx.save_for_backward(saved)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.inspect(ctx.saved_tensors[0])
        return grad, None, None


VIEWS = {
    "transposed": lambda x: x.t(),
    "offset": lambda x: x[3:, 5::2],
    "one row": lambda x: x[7],
    "broadcast": lambda x: x[2].expand(3, N, N),
    "overlapping": lambda x: x.view(-1)[3:].unfold(0, 8, 3),
    "small and overlapping": lambda x: x.view(-1)[3:40].unfold(0, 8, 3),
    "diagonal": lambda x: x.diagonal(1),
    "channels last": lambda x: x.view(2, 8, 8, 8).contiguous(memory_format=torch.channels_last),
    "scalar": lambda x: x[4, 5],
    "empty": lambda x: x[4:4],
    "as complex": lambda x: torch.view_as_complex(x.view(N, -1, 2)),
    "conjugate": lambda x: torch.complex(x, x.cos()).conj(),
    "negative": lambda x: torch.complex(x, x.cos()).conj().imag,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_comes_back_as_it_was(way, view):
    def layer(model, x):
        saved = view(x)
        y = saved.sin()
        node, before, content = y.grad_fn, describe(saved), saved.detach().clone()

        def inspect(grads):
            assert describe(node._saved_self) == before
            model.seen.append(node._saved_self.detach().clone() - content)
            hook.remove()

        hook = node.register_prehook(inspect)
        return x + y.abs().sum()

    way.check(layer)


def test_a_view_of_another_dtype(way):
    way.check(
        lambda model, x: x.sin() * (x.detach().view(torch.int32) % 3) * x.detach().view(torch.uint8)[:, :N]
    )


def test_views_of_one_storage_share_it_again(way):
    def layer(model, x):
        a, b = x.chunk(2)
        y = a * b
        node = y.grad_fn

        def inspect(grads):
            first, second = node._saved_self, node._saved_other
            assert second.data_ptr() - first.data_ptr() == first.nbytes
            hook.remove()

        hook = node.register_prehook(inspect)
        return y.repeat(2, 1)

    way.check(layer)


def evicted_bytes(scheduler, device, view):
    """What becomes of one saved view of a storage of `TENSOR_BYTES`."""
    model = Model(device, 0)
    with contextlib.closing(scheduler), scheduler:
        view(model.weight * 2).sin().sum().backward()
    return scheduler.report().offloaded_bytes + scheduler.report().recomputed_bytes


@pytest.mark.parametrize(
    ("view", "nbytes"),
    [
        (lambda x: x.expand(16, N, N), TENSOR_BYTES),
        (lambda x: x[:, 3], 4 * N),
        (lambda x: x[3].expand(N, N), 4 * N),
    ],
    ids=["broadcast", "slice", "broadcast slice"],
)
def test_only_what_is_read_goes_through_the_link(device, view, nbytes):
    assert evicted_bytes(offloading(), device, view) == nbytes


@pytest.mark.parametrize("scheduler", [recomputing, offloading])
@pytest.mark.parametrize("bit", [torch.conj, lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_a_lazy_bit_does_not_keep_a_tensor_out_of_the_budget(device, scheduler, bit):
    nbytes = evicted_bytes(scheduler(), device, lambda x: Real(bit(torch.view_as_complex(x.view(N, -1, 2)))))
    assert nbytes == TENSOR_BYTES


class Real:
    """Makes the sine of a complex tensor a loss."""

    def __init__(self, tensor):
        self.tensor = tensor

    def sin(self):
        return self.tensor.sin().real


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner_args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*inner_args, **kwargs))


class Unwraps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, wrap):
        ctx.wrap = wrap
        return Wrapper(x.clone()) if wrap else x.inner.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad.inner if ctx.wrap else Wrapper(grad)), None


def nested(x, layout):
    rows = torch.nested.as_nested_tensor([x[:5], x[5:]], layout=layout)
    return torch.cat(F.gelu(rows).unbind())


def mkldnn(x):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs mkldnn")
    return x.cpu().to_mkldnn().relu().to_dense().to(x.device)


ODD_TENSORS = {
    "sparse": lambda x: torch.sparse.mm(x.relu().to_sparse(), x),
    "compressed sparse": lambda x: x.detach().relu().to_sparse_csr() @ x,
    "nested": lambda x: nested(x, torch.strided),
    "jagged": lambda x: nested(x, torch.jagged),
    "mkldnn": mkldnn,
    "subclass": lambda x: x.as_subclass(Tagged).sin().exp().as_subclass(torch.Tensor),
    "wrapper subclass": lambda x: Unwraps.apply(Unwraps.apply(x, True).sin().exp(), False),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant checks):UserWarning")
@pytest.mark.parametrize("function", ODD_TENSORS.values(), ids=ODD_TENSORS)
def test_other_kinds_of_tensor(way, function, request):
    way.check(lambda model, x: function(x))


@pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
def test_a_quantized_tensor(way):
    def layer(model, x):
        quantized = torch.quantize_per_tensor(x.detach(), 0.1, 3, torch.qint8)
        y = x * quantized.dequantize()
        return Saves.apply(y, quantized, lambda saved: model.seen.append(saved.dequantize()))

    way.check(layer)


def test_addresses_and_ids_are_reused(way):
    def layer(model, x):
        for i in range(12):
            with torch.set_grad_enabled(i % 3 == 0):
                shift = torch.full_like(x, i)
            x = (x + shift).sin()
            del shift
        return x

    way.check(layer)


@pytest.mark.parametrize(
    "first_read", [lambda w: w, torch.detach, lambda w: w.data], ids=["itself", "alias", "data"]
)
def test_a_saved_view_of_a_weight_is_not_an_activation(way, first_read):
    def setup(model):
        model.large = torch.nn.Linear(N, 32 * N, device=model.device)

    def layer(model, x):
        return (x * first_read(model.large.weight).mean() + model.large(x)[:, :N]).sin()

    assert way.check(layer, setup=setup).shared_bytes == TENSOR_BYTES


def test_the_cast_copy_of_a_weight_is_an_activation(device):
    model, scheduler = Model(device, 0), recomputing()
    with scheduler:
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.linear(model.bias[None], model.weight).float().sum()
        loss.backward()
    assert scheduler.report().recomputed_bytes == (N * N + N) * 2


@pytest.mark.parametrize(
    "kind", [torch.nn.Parameter, lambda t, requires_grad: t], ids=["parameter", "tensor"]
)
def test_a_frozen_weight_comes_back_as_the_same_object(way, kind):
    def setup(model):
        model.frozen = kind(model.batch * 2, requires_grad=False)
        model.frozen.quantization_state = "blocks of 64"

    def layer(model, x):
        return Saves.apply(x, model.frozen, lambda saved: model.seen.append(saved is model.frozen))

    def backward(model, loss):
        loss.backward()
        assert model.seen == [True] * DEPTH

    way.check(layer, backward, setup=setup)
