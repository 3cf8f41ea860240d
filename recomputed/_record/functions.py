"""Finds the tensors that were passed to a running custom `autograd.Function`.

Its kernels may write them behind the dispatcher, without ever showing them to an op. torch has no hook on
`Function.apply`, so they are read off the stack.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType

import torch

from recomputed import _torch

_VARIADIC = (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)


def is_apply(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_qualname == "Function.apply"


def function_arguments() -> list[torch.Tensor]:
    tensors = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        # A module's `forward` takes `self`, and a Function's is a static method.
        is_forward = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        if is_forward or is_apply(frame):
            count = code.co_argcount + code.co_kwonlyargcount
            count += sum(bool(code.co_flags & flag) for flag in _VARIADIC)
            variables = frame.f_locals
            leaves, _ = _torch.tree_flatten([variables.get(name) for name in code.co_varnames[:count]])
            tensors += [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        frame = frame.f_back
    return tensors
