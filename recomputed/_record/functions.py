"""Finds the tensors that a running custom `autograd.Function` was given, and those that it saves.

Its kernels may write them behind the dispatcher, without ever showing them to an op. torch has no hook on
`Function.apply`, so its arguments are read off the stack.
"""

from __future__ import annotations

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from recomputed import _compat
from recomputed._compat import patches

_VARIADIC = (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)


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


def function_arguments() -> list[torch.Tensor]:
    tensors = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        # A module's `forward` takes `self`, and a Function's is a static method.
        is_forward = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        # From torch 2.16 `apply` is written in C, and has no frame.
        if is_forward or code.co_qualname == "Function.apply":
            count = code.co_argcount + code.co_kwonlyargcount
            count += sum(bool(code.co_flags & flag) for flag in _VARIADIC)
            variables = frame.f_locals
            leaves, _ = _compat.tree_flatten([variables.get(name) for name in code.co_varnames[:count]])
            tensors += [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        frame = frame.f_back
    return tensors
