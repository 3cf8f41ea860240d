"""Hears of ops that get watched storages. `uses.h` does the listening."""

from __future__ import annotations

import atexit
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from recomputed import _compat
from recomputed._native import build
from recomputed._record.ops import describe

# These look at a tensor's shape, and never at its bytes.
_SHAPE_ONLY = (
    "new_",
    "is_",
    "sym_",
    "_has_",
    "size",
    "stride",
    "numel",
    "result_type",
    "record_stream",
    "set_",
)


class Use(NamedTuple):
    #: Whether it writes its first argument.
    writes: bool
    #: Whether it is one of torch's kernels, and not a custom op or a Function.
    is_kernel: bool
    is_collective: bool


class Listener(Protocol):
    def hear(self, use: Use, addresses: list[int], first_count: int) -> bool:
        """Return whether the ops that this one calls need not be heard of."""


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


class Uses:
    def __init__(self) -> None:
        self._extension = build.load()
        self.watch: Callable[[int, bool], None] = self._extension.watch

    def set_listening(self, listener: Listener, is_listening: bool) -> None:
        (_listeners.add if is_listening else _listeners.discard)(listener)
        _stop_at_exit(self._extension)
        self._extension.listen(_report if _listeners else None)


def memory_swap() -> Callable[[torch.UntypedStorage, torch.UntypedStorage], None]:
    """Exchanges the memory of two storages. torch 2.11 has no way to do that from Python."""
    return build.load().swap_memory  # type: ignore[no-any-return]


@functools.cache
def _stop_at_exit(extension: Any) -> None:
    atexit.register(extension.listen, None)


@_compat.never_compiled
def _report(name: str, addresses: list[int], first_count: int) -> bool | None:
    use = _use_for(name)
    if use is None:
        return None
    return any([listener.hear(use, addresses, first_count) for listener in list(_listeners)])  # noqa: C419


@functools.cache
def _use_for(name: str) -> Use | None:
    namespace, _, short = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None) if namespace else None
    if packet is None:
        return Use(writes=False, is_kernel=False, is_collective=False)
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    # One that may be a view, such as `to`, calls another op when it is not.
    is_view = any(overload.is_view for overload in overloads)
    if namespace == "aten" and (is_view or short.startswith(_SHAPE_ONLY) or short.endswith("_like")):
        return None
    return Use(short.endswith("_"), namespace == "aten", describe(overloads[0]).is_collective)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)
