"""The way to keep code from being run a second time."""

from __future__ import annotations

from typing import TypeVar

import torch

from recomputed._step import exclusions

_Code = TypeVar("_Code", bound=torch.nn.Module | type[torch.autograd.Function])


def never_recompute(code: _Code) -> _Code:
    """Have no scheduler run `code` again, nor any of its ops. Returns `code`, so it can decorate a class.

    `code` is a subclass of `torch.autograd.Function`, or one module. What it is given, makes and saves is
    kept or offloaded. For a module, this takes effect from the next `with scheduler:` on.
    """
    if isinstance(code, torch.nn.Module):
        exclusions.modules.add(code)
    elif isinstance(code, type) and issubclass(code, torch.autograd.Function):
        exclusions.functions.add(code)
    else:
        remedy = "Pass the Function's class, not its `apply`."
        if isinstance(code, type) and issubclass(code, torch.nn.Module):
            remedy = "Pass each module of that class, as found in model.modules()."
        raise TypeError(
            f"never_recompute() takes a torch.autograd.Function or a module, not {code!r}. {remedy}"
        )
    return code
