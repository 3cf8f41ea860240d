"""A program that takes its imports from here instead of `torch.utils.checkpoint` keeps working."""

import functools
import inspect

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.utils.checkpoint
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import recomputed
from recomputed import checkpoint
from tests.regions.programs import Block, Tower, batch, directly
from tests.support import assert_identical

torchs = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def test_every_public_name_is_exported():
    assert set(torch.utils.checkpoint.__all__) <= set(recomputed.__all__)


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint",
        "checkpoint_sequential",
        "create_selective_checkpoint_contexts",
        "SelectiveCheckpointContext",
    ],
)
def test_signatures_cover_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(m, name)).parameters for m in (recomputed, torch.utils.checkpoint)
    )
    for parameter in theirs.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            assert list(ours.values())[-1].kind is parameter.VAR_KEYWORD
            continue
        assert ours[parameter.name].kind is parameter.kind
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            assert list(ours).index(parameter.name) == list(theirs).index(parameter.name)
        if parameter.default is not parameter.empty and parameter.name != "use_reentrant":
            assert ours[parameter.name].default == parameter.default


def _smooth(x):
    return (x.sin() * x).exp()


def _batched_gradients(call, x):
    return torch.autograd.grad(call(_smooth, x), x, torch.stack([x, -x]), is_grads_batched=True)


def _forward_mode(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(_smooth, forward_ad.make_dual(x, x * 2))).tangent


def _forward_over_reverse(call, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.detach() * 2)
        return forward_ad.unpack_dual(torch.autograd.grad(call(_smooth, dual).sum(), dual)[0]).tangent


def _traced(call, x):
    return make_fx(lambda x: torch.autograd.grad(call(_smooth, x).sum(), x))(x)(x * 2)


def _fake(call, x):
    with FakeTensorMode():
        x = torch.ones(x.shape, device=x.device, requires_grad=True)
        return torch.autograd.grad(call(_smooth, x).sum(), x)[0].shape


def _meta(call, x):
    x = x.to("meta")
    return torch.autograd.grad(call(_smooth, x).sum(), x)[0].shape


def _jagged(call, x):
    nested = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 5, 64], device=x.device))
    return torch.autograd.grad(call(_smooth, nested).values().sum(), x)


def _subclass(call, x):
    class Tagged(torch.Tensor):
        pass

    def function(x):
        assert type(x) is Tagged
        return _smooth(x)

    return torch.autograd.grad(call(function, x.as_subclass(Tagged)).sum(), x)[0].as_subclass(torch.Tensor)


def _module_hooks(call, x):
    torch.manual_seed(0)
    block, seen = Block().to(x.device), []
    block.register_full_backward_hook(lambda module, grads, _: seen.append(grads))
    torch.autograd.grad(call(block, x).sum(), x)
    return seen


def _result_written_later(call, x):
    return torch.autograd.grad(call(torch.exp, x).add_(1).sum(), x)


def _renormalized_embedding(call, x):
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(4, 32, max_norm=100.0, device=x.device)
    tokens = torch.arange(4, device=x.device)
    loss = sum(call(lambda t: embedding(t).sin(), tokens).sum() for _ in range(2))
    return torch.autograd.grad(loss, embedding.weight)


def _lazy_module(call, x):
    torch.manual_seed(0)
    layer = torch.nn.LazyLinear(4, device=x.device)
    return torch.autograd.grad(call(layer, x).sum(), x)


def _flops(call, x):
    with FlopCounterMode(display=False) as counter:
        Tower().to(x.device)(call).backward()
    return counter.get_total_flops()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize(
    "program",
    [
        _batched_gradients,
        _forward_mode,
        _forward_over_reverse,
        _traced,
        _fake,
        _meta,
        _jagged,
        _subclass,
        _module_hooks,
        _result_written_later,
        _renormalized_embedding,
        _lazy_module,
        _flops,
    ],
)
def test_a_program_gives_what_it_gives_with_torchs(device, program):
    x = batch(device)
    # The checkpoint of torch 2.11 has no forward mode.
    expected = program(directly if program in (_forward_mode, _forward_over_reverse) else torchs, x)
    assert_identical(program(checkpoint, x), expected)


def _replayed_as(api, other, **options):
    functions = iter([lambda x: x.sin().cos(), other])
    api.checkpoint(
        lambda x: next(functions)(x), batch("cpu"), use_reentrant=False, **options
    ).sum().backward()


def _cached_then_written(api):
    contexts = functools.partial(api.create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])
    y = api.checkpoint(
        lambda x: x.sin().add_(1).cos(), batch("cpu"), use_reentrant=False, context_fn=contexts
    )
    y.sum().backward()


def _input_written(api):
    x = batch("cpu")
    y = api.checkpoint(torch.exp, x, use_reentrant=False)
    x.add_(1)
    y.sum().backward()


def _narrower(x):
    return x[:1].sin().cos()


ERRORS = {
    "A different number of tensors was saved": lambda api: _replayed_as(api, torch.sin),
    "trying to save more tensors during recomputation": lambda api: _replayed_as(
        api, lambda x: x.sin().cos().sin(), early_stop=False
    ),
    "Recomputed values for the following tensors have different metadata": lambda api: _replayed_as(
        api, _narrower
    ),
    "You are seeing this error because you passed `debug=True` to checkpoint": lambda api: _replayed_as(
        api, _narrower, debug=True
    ),
    "determinism_check should be one of": lambda api: _replayed_as(api, None, determinism_check="all"),
    "only supported when use_reentrant=False": lambda api: api.checkpoint(
        torch.sin, batch("cpu"), use_reentrant=True, debug=True
    ),
    "Unexpected keyword arguments: mask": lambda api: api.checkpoint_sequential(
        [torch.sin], 1, batch("cpu"), use_reentrant=False, mask=None
    ),
    "modified by an inplace operation": _input_written,
    "Tensor cached during selective activation checkpoint has been mutated": _cached_then_written,
    "Expected op in `op_list` to be an OpOverload": lambda api: api.create_selective_checkpoint_contexts([3]),
    "update the OpOverloadPacket to a specific OpOverload": lambda api: (
        api.create_selective_checkpoint_contexts([torch.ops.aten.mm])
    ),
    "either a function or a list of ops.": lambda api: api.create_selective_checkpoint_contexts(3),
}


@pytest.mark.parametrize("phrase", ERRORS)
def test_an_error_has_the_class_and_the_phrase_of_torchs(phrase):
    with pytest.raises(Exception, match=phrase) as theirs:
        ERRORS[phrase](torch.utils.checkpoint)
    with pytest.raises(theirs.type, match=phrase):
        ERRORS[phrase](recomputed)
