"""Takes the ops that work through lists of tensors, element by element, just before their kernels.

Those are the pointwise `_foreach_` ops and the fused optimizers. They are taken on the key `BackendSelect`,
which every thread has switched on. It is below autograd and every dispatch mode, so nothing else sees a
difference, and a sharded tensor has been unwrapped by then.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from recomputed import _compat

_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


class ListCall(NamedTuple):
    op: Any
    #: Runs the op on other arguments.
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Taker(Protocol):
    def take(self, call: ListCall) -> Any:
        """Return the op's result, or `NotImplemented` to leave it to others."""


_takers: weakref.WeakSet[Taker] = weakref.WeakSet()


def set_taking(taker: Taker, is_taking: bool) -> None:
    if is_taking:
        _register()
    (_takers.add if is_taking else _takers.discard)(taker)


@functools.cache
def is_taken(op: Any) -> bool:
    schema = _compat.schema_of(op)
    name = schema.name.removeprefix("aten::")
    if not name.startswith(("_foreach_", *_FUSED)) or any(each.is_out for each in schema.arguments):
        return False
    plain = name.removeprefix("_foreach_").removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None)
    is_pointwise = packet is not None and any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in packet.overloads()
    )
    is_pointwise &= plain not in ("max", "min")  # Only the overload for two tensors is.
    takes_list = str(schema.arguments[0].type) == "List[Tensor]"
    return takes_list and (is_pointwise or name in _FUSED or plain in ("copy", "zero"))


@_compat.never_compiled
def run(op: Any, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for taker in list(_takers):
        if (result := taker.take(ListCall(op, kernel, args, kwargs))) is not NotImplemented:
            return result
    return kernel(*args, **kwargs)


@_compat.never_compiled
def _kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(op, functools.partial(op.redispatch, _compat.after_backend_select(keys)), args, kwargs)


@functools.cache
def _register() -> torch.library.Library:
    """For as long as the process lives, since another thread may be inside one of these at any time."""
    library = torch.library.Library("aten", "IMPL")
    for name in (name for name in dir(torch) if name.startswith(("_foreach_", *_FUSED))):
        packet = getattr(torch.ops.aten, name, None)
        for overload in packet.overloads() if packet is not None else ():
            if is_taken(op := getattr(packet, overload)):
                library.impl(op, functools.partial(_kernel, op), "BackendSelect", with_keyset=True)
    return library


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_takers.clear)
