"""Tells what a custom `autograd.Function` saves from what an op saves."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from recomputed import _compat
from recomputed._compat import patches


class _Announced(threading.local):
    """What Functions have passed to `save_for_backward`, and autograd has yet to pack."""

    def __init__(self) -> None:
        #: By `id`: the tensor, and for each time that it was passed, whether it needed a gradient then.
        self.tensors: dict[int, tuple[weakref.ref[torch.Tensor], list[bool]]] = {}


announced = _Announced()


@_compat.never_compiled
def _announce(save: Callable[..., None], context: Any, *tensors: Any) -> None:
    save(context, *tensors)
    with _compat.no_function_modes():
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                entry = announced.tensors.get(id(tensor))
                if entry is None or entry[0]() is not tensor:
                    entry = announced.tensors[id(tensor)] = weakref.ref(tensor), []
                entry[1].append(tensor.requires_grad)


announcing_saves = patches.around_function(
    torch.autograd.function.FunctionCtx, "save_for_backward", _announce
)


def take_announcement(tensor: torch.Tensor) -> bool | None:
    """`None` unless a Function is saving `tensor`. Else whether it is an input that needs a gradient."""
    reference, needs = announced.tensors.get(id(tensor)) or (None, [])
    if reference is None or reference() is not tensor:
        return None
    if len(needs) == 1:
        del announced.tensors[id(tensor)]
    return needs.pop()
