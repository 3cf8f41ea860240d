"""Which of its arguments an op reads and writes, and whether the host waits for it."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

# These look at their arguments' shapes, never at their bytes.
_SHAPE_ONLY = frozenset(
    {"set_", "_unsafe_view", "is_same_size", "is_set_to", "is_pinned", "record_stream"}
    | {"empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"}
    | {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
)
# These hand the host a value, or a shape, that depends on the bytes.
_SYNCHRONIZING = frozenset({"_local_scalar_dense", "item", "equal", "allclose", "is_nonzero", "nonzero"})
_BLAS = frozenset({"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"})


class Traits(NamedTuple):
    name: str
    touches_arguments: bool
    synchronizes: bool
    uses_blas: bool
    written: tuple[tuple[int, str], ...]


@functools.cache
def traits_of(op: Any) -> Traits:
    if not isinstance(op, torch._ops.OpOverload):
        return Traits(getattr(op, "__name__", str(op)), True, False, False, ())
    name = op.overloadpacket.__name__
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    written = tuple(
        (index, argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    # Under inference mode, ops that may return either a view or a copy arrive whole.
    may_copy = name in ("reshape", "contiguous", "to", "flatten")
    touches_arguments = may_copy or not (is_view or name in _SHAPE_ONLY)
    return Traits(name, touches_arguments, name in _SYNCHRONIZING, name in _BLAS, written)
