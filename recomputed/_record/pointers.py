"""Notices that a Function takes a pointer, which is how it reaches a kernel that no op shows."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from recomputed import _compat
from recomputed._compat import patches


class _Local(threading.local):
    probe: Any = None


_local = _Local()


@contextlib.contextmanager
def watching_pointers(probe: Any) -> Iterator[None]:
    """`probe` is the engine's, for the running Function (`_native/engine/probe.h`)."""
    with contextlib.ExitStack() as stack:
        for patch in _PATCHES:
            stack.enter_context(patch.applied())
        stack.callback(setattr, _local, "probe", _local.probe)
        _local.probe = probe
        yield


@_compat.never_compiled
def _note_pointer(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    probe = _local.probe
    # The tiers take pointers too, and may do so in the middle of the call.
    if probe and not (probe.is_inside_op or sys._getframe(1).f_globals["__name__"].startswith("offload.")):
        probe.has_kernels = True
    return method(*args, **kwargs)


_PATCHES = [
    *(
        patches.around_function(torch.Tensor, name, _note_pointer)
        for name in ("data_ptr", "numpy", "__dlpack__")
    ),
    patches.around_function(torch.UntypedStorage, "data_ptr", _note_pointer),
]
