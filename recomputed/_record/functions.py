"""Finds the tensors that were passed to a running custom `autograd.Function`.

Its kernels may write them behind the dispatcher, without ever showing them to an op. torch has no hook on
`Function.apply`, so they are read off the stack.
"""

from __future__ import annotations

import inspect
import sys
from types import FrameType

import torch

from recomputed._record.recipe import tensors_in


def function_arguments() -> list[torch.Tensor]:
    tensors = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        # A module's `forward` takes `self`, and a Function's is a static method.
        is_forward = code.co_name == "forward" and code.co_varnames[:1] != ("self",)
        if is_forward or code.co_qualname == "Function.apply":
            count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
            variables = frame.f_locals
            tensors += tensors_in([variables.get(name) for name in code.co_varnames[:count]])
        frame = frame.f_back
    return tensors
