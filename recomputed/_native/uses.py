"""Hears of ops that get watched storages. `uses.h` does the listening."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch

from recomputed import _compat
from recomputed._native import build, lists
from recomputed._record.ops import describe

# These look at a tensor's shape, and never at its bytes.
_SHAPE_ONLY = (
    *("new_", "is_", "sym_", "_has_"),
    *("size", "stride", "numel", "result_type", "record_stream", "set_"),
)
# These may update running statistics, and their schemas do not say so.
_UNDECLARED_WRITERS = ("batch_norm", "instance_norm")
# The profiler has ranges for these, inside those of ops.
_WAYS_TO_PYTHON = ("PythonDispatchMode", "PythonSubclass")
# As `Interest` in `uses.h`.
_NONE, _READ, _ALWAYS = range(3)


class Use(NamedTuple):
    #: Such as `aten::mm`.
    name: str
    #: The positions of the arguments that it writes.
    written: range | tuple[int, ...] = ()
    #: Whether it is one of torch's kernels, and not a custom op or a Function.
    is_kernel: bool = True
    is_collective: bool = False
    #: Whether it takes no more than the shape of its arguments.
    is_shape_only: bool = False


#: Gets an op's large new storages, and its large arguments on the host that do not own their memory.
OnResults = Callable[[list[torch.UntypedStorage], list[torch.Tensor]], None]
#: Each watched storage's address, with the position of its argument.
Found = list[tuple[int, int]]


class Listener(Protocol):
    #: Whether it has to hear of ops that only read.
    wants_reads: bool

    def hear(self, use: Use, found: Found, made_bytes: int) -> tuple[bool, OnResults | None]:
        """Return whether the ops that this one calls need not be heard of, and whom to tell of its end.

        `made_bytes` is a guess at the size of its result.
        """

    def relieve(self) -> bool:
        """An op has run out of memory. Return whether some has been freed."""

    def finish(self) -> None:
        """No more will be heard."""


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def watch(address: int, is_watched: bool) -> None:
    build.load().watch(address, is_watched)


def set_listening(listener: Listener, is_listening: bool) -> None:
    """Call it too when `wants_reads` has changed."""
    _stop_at_exit()
    (_listeners.add if is_listening else _listeners.discard)(listener)
    refresh()


def refresh() -> None:
    listeners = list(_listeners)
    own = sys.modules[__name__] if listeners else None
    build.load().listen(own, any(listener.wants_reads for listener in listeners))


def mute(is_muted: bool) -> bool:
    """For this thread's ops. Returns what it was."""
    return build.load().mute(is_muted)  # type: ignore[no-any-return]


def relieve() -> bool:
    return any(listener.relieve() for listener in list(_listeners))


@contextlib.contextmanager
def hearing_all() -> Iterator[None]:
    """Meanwhile, this thread's ops on large tensors are heard of even if they get no watched storage."""
    extension = build.load()
    before = extension.report_all(False)
    try:
        extension.report_all(True)
        yield
    finally:
        extension.report_all(before)


def memory_swap() -> Callable[[torch.UntypedStorage, torch.UntypedStorage], None]:
    """Exchanges the memory of two storages. torch 2.11 has no way to do that from Python."""
    return build.load().swap_memory  # type: ignore[no-any-return]


#: Each has a size, and no memory. Whoever gives it some, by a swap, takes it out.
hollow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def hollow_storage(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = build.load().hollow_storage(nbytes, device)
    hollow.add(storage)
    return storage


@functools.cache
def _stop_at_exit() -> None:
    atexit.register(_stop)


def _stop() -> None:
    for listener in list(_listeners):
        listener.finish()
    _listeners.clear()
    refresh()


# `uses.h` calls these two.


@_compat.never_compiled
def interest_in(name: str, overload: str) -> int:
    use = _use_for(name, overload)
    return _NONE if use is None else _ALWAYS if use.written or name == "aten::_to_copy" else _READ


@_compat.never_compiled
def report(name: str, overload: str, found: Found, made_bytes: int) -> tuple[bool, OnResults | None]:
    use = _use_for(name, overload)
    assert use is not None
    made_bytes *= not use.is_shape_only or "_like" in name or "new_" in name
    answers = [listener.hear(use, found, made_bytes) for listener in list(_listeners)]
    return any(covers for covers, _ in answers), next((tell for _, tell in answers if tell), None)


@functools.cache
def _use_for(name: str, overload: str) -> Use | None:
    namespace, _, short = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace), short, None) if namespace else None
    func: Any = getattr(packet, overload or "default", None)
    if packet is None or func is None:
        return None if name in _WAYS_TO_PYTHON else Use(name, is_kernel=False)
    is_kernel, op = namespace == "aten", describe(func)
    # One that may be a view, such as `to`, calls another op when it is not.
    if (is_kernel and func.is_view) or lists.is_taken(func):
        return None
    writes_any = op.is_collective or any(part in short for part in _UNDECLARED_WRITERS)
    written = range(len(op.positions)) if writes_any else tuple(op.positions[each] for each in op.written)
    is_shape_only = is_kernel and (short.startswith(_SHAPE_ONLY) or short.endswith("_like"))
    return Use(name, written, is_kernel, op.is_collective, is_shape_only and short != "is_nonzero")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_listeners.clear)
