"""What an op returns and how long it takes, worked out from shapes alone."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only
from torch.utils.flop_counter import flop_registry

from recomputed._modelled.traits import traits_of

# What large kernels reach on an H100 SXM: about two thirds of its bf16 peak, and four fifths of its memory's.
FLOPS_PER_SECOND, BYTES_PER_SECOND = 650e12, 2.7e12
ATTENTION_FLOPS_PER_SECOND = 330e12
LEAST_SECONDS = 2e-6

_aten = torch.ops.aten
# How many products of queries and keys each does, and where it has the query and `is_causal`.
_ATTENTION = {
    _aten._scaled_dot_product_flash_attention.default: (2, 0, 4),
    _aten._scaled_dot_product_flash_attention_backward.default: (5, 1, 11),
    _aten._scaled_dot_product_efficient_attention.default: (2, 0, 6),
    _aten._scaled_dot_product_efficient_attention_backward.default: (5, 1, 11),
}
# Up to this size, integers are really computed. That is enough for a batch's tokens.
_COMPUTED_BYTES = 2 << 20
# Of their first argument these read only a little.
_GATHERS = {"embedding", "nll_loss_forward", "index", "gather", "index_select"}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class Kernel(NamedTuple):
    #: Each leaf of the result is a `Layout`, the position of a tensor argument, or a constant in a list.
    leaves: list[Any]
    structure: Any
    seconds: float
    #: Tokens, positions and masks steer the model's Python, so they are really computed.
    is_computed: bool


def tensors_in(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), value)


_known: dict[object, Kernel] = {}


def kernel_for(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kernel:
    given = {name: value for name, value in kwargs.items() if name != "generator"}
    key = op, _key(args), tuple(given), _key(list(given.values()))
    if key not in _known:
        try:
            _known[key] = _describe(op, args, given)
        except NotImplementedError:  # The shape of its result depends on its data.
            _known[key] = Kernel([], None, LEAST_SECONDS, is_computed=True)
    return _known[key]


def _describe(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Kernel:
    def shape_only(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, shape_only, (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    inputs = tensors_in((*args, *kwargs.values()))
    leaves, structure = tree_flatten(
        (_grouped_mm if traits_of(op).name == "_grouped_mm" else op)(*args, **kwargs)
    )
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return [leaf]
        position = next((i for i, tensor in enumerate(inputs) if tensor is leaf), None)
        if position is not None:
            return position
        return Layout(tuple(leaf.shape), leaf.stride(), leaf.dtype, leaf.untyped_storage().nbytes())

    is_computed = all(map(is_computable, (*inputs, *outputs)))
    return Kernel(
        list(map(describe, leaves)), structure, _seconds(op, args, kwargs, inputs, outputs), is_computed
    )


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor, *_: object) -> Tensor:
    """torch's own rule for its shape takes only bf16."""
    return left.new_empty(*ends.shape * (right.dim() == 2), left.shape[0], right.shape[-1])


def _seconds(op: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]) -> float:
    traits = traits_of(op)
    if "empty" in traits.name:
        return 0.0
    read = inputs[traits.name in _GATHERS :] if traits.touches_arguments else []
    read = [tensor for tensor in read if tensor is not kwargs.get("out")]
    # An op on lists returns nothing, and writes them in place.
    written = [] if outputs else tensors_in([args[index] for index, _ in traits.written if index < len(args)])
    seconds = sum(map(touched_bytes, (*read, *outputs, *written))) / BYTES_PER_SECOND
    if traits.name == "scatter_":
        seconds = 0
    elif traits.name == "_grouped_mm":
        seconds = max(seconds, 2 * args[0].numel() * args[1].shape[-1] / FLOPS_PER_SECOND)
    elif op in _ATTENTION:
        products, first, causal = _ATTENTION[op]
        query, key = args[first : first + 2]
        share = 0.5 if len(args) > causal and args[causal] else 1
        seconds = max(
            seconds, 2 * products * query.numel() * key.shape[-2] * share / ATTENTION_FLOPS_PER_SECOND
        )
    elif (formula := flop_registry.get(op.overloadpacket)) is not None:
        shapes = tree_map_only(Tensor, lambda tensor: tensor.shape, args)
        made = outputs[0].shape if len(op._schema.returns) == 1 else _shapes_of(op(*args, **kwargs))
        seconds = max(seconds, inspect.unwrap(formula)(*shapes, out_shape=made) / FLOPS_PER_SECOND)
    return seconds + LEAST_SECONDS


def _shapes_of(result: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.shape, result)


def is_computable(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.nbytes <= _COMPUTED_BYTES


def touched_bytes(tensor: Tensor) -> int:
    lengths = (length for length, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return math.prod(lengths) * tensor.element_size()
