"""Calls an op from inside the recorder as it would run with no dispatch mode.

torch runs a mode with every dispatch key above the mode's own turned off, and they stay off for the ops that
a kernel calls in turn (torch 2.11 to 2.16). Each function here makes up for one loss.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from recomputed import _compat

Kernel = Callable[..., Any]


def heeding_lazy_bits(kernel: Kernel) -> Kernel:
    """Otherwise `a.conj() * b` inside a kernel is `a * b`, and a complex `linalg.pinv` is simply wrong."""

    def call(*args: Any, **kwargs: Any) -> Any:
        _compat.resolve_lazy_bits()
        return kernel(*args, **kwargs)

    return call


def under_callers_autocast(kernel: Kernel, entry: Any) -> Kernel:
    """Otherwise the ops that a kernel calls lose their autocast. `entry` is the op that the program calls."""

    def call(*args: Any, **kwargs: Any) -> Any:
        kinds = _compat.callers_autocast(entry)
        if not kinds or _is_inside_another_dispatch():
            return kernel(*args, **kwargs)
        try:
            for kind in kinds:
                torch.set_autocast_enabled(kind, True)
            return kernel(*args, **kwargs)
        finally:
            for kind in kinds:
                torch.set_autocast_enabled(kind, False)

    return call


def _is_inside_another_dispatch() -> bool:
    """Another mode or a subclass has called the op, and would have turned autocast off in any case."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_dispatch = frame.f_code.co_name == "__torch_dispatch__"
        if is_dispatch and not frame.f_globals.get("__name__", "").startswith("recomputed."):
            return True
        frame = frame.f_back
    return False


def bumping_versions(kernel: Kernel, written: Callable[..., list[Any]]) -> Kernel:
    """A foreach kernel leaves the bump to the ops that it calls. Autograd would miss a stale saved tensor."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        for tensors in written(args, kwargs):
            torch.autograd.graph.increment_version(tensors)
        return result

    return call
