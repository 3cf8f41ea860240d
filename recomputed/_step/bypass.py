"""Hears when the program reaches for a tensor's memory in a way that its version counter cannot follow.

    weight.data.mul_(0.9)        the alias has a counter of its own
    optimizer.step()             a fused one leaves the counter alone
    numpy.from_dlpack(x)[:] = 0  no op runs at all

A replay that read such memory would give other bytes than the forward had. To look at all bytes in every
step would cost a few per cent. So listeners are told just before the program gets its way in, and look then.
"""

from __future__ import annotations

import contextvars
import enum
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
import torch.utils.dlpack

from recomputed import _compat
from recomputed._compat import patches
from recomputed._step import rebinding


class Way(enum.Enum):
    #: Ops or NumPy may write it, and leave no new version.
    ALIAS = enum.auto()
    #: Anything may write it, from now on.
    POINTER = enum.auto()
    #: The same, and another library keeps the address.
    EXPORT = enum.auto()
    #: `tensor.data = other` is about to give the object other memory.
    REBINDING = enum.auto()
    #: `torch.save` is about to read it.
    SAVING = enum.auto()


class Listener(Protocol):
    @property
    def is_listening(self) -> bool:
        """Once none is, torch gets its own functions back."""

    def hear(self, way: Way, subject: Any, package: str) -> None:
        """`subject` is a tensor or a storage, and `package` is the caller's."""


#: Set in a region's replay, which only does again what its forward was heard to do.
is_muted = contextvars.ContextVar("is_muted", default=False)
_listeners: list[weakref.ref[Listener]] = []
_OWN_PACKAGES = ("recomputed", "offload")


def listen(listener: Listener) -> None:
    global _listeners
    if not any(reference() is listener for reference in _listeners):
        _listeners = [*(each for each in _listeners if each() is not None), weakref.ref(listener)]
        for patch in _PATCHES:
            patch.acquire(_PATCHES)


def forget_idle_listeners() -> None:
    global _listeners
    _listeners = [each for each in _listeners if (listener := each()) is not None and listener.is_listening]
    if not _listeners:
        for patch in _PATCHES:
            patch.release(_PATCHES)


def _tell(way: Way, subjects: Iterable[Any]) -> bool:
    """Return whether the caller is the program, and not this library."""
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    if package in _OWN_PACKAGES or is_muted.get():
        return False
    for reference in _listeners:
        listener = reference()
        if listener is None or not listener.is_listening:
            forget_idle_listeners()
            continue
        for subject in subjects:
            listener.hear(way, subject, package)
    return True


@_compat.never_compiled
def _around(way: Way, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args and not torch.compiler.is_dynamo_compiling():
        _tell(way, args[0] if isinstance(args[0], list | tuple) else args[:1])
    return function(*args, **kwargs)


@_compat.never_compiled
def _get_data(tensor: torch.Tensor) -> torch.Tensor:
    _tell(Way.ALIAS, (tensor,))
    return _compat.get_data(tensor)


@_compat.never_compiled
def _set_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    is_programs = _tell(Way.REBINDING, (tensor,))
    _compat.set_data(tensor, other)
    if is_programs:
        rebinding.follow(tensor)


def _around_record(write: Callable[..., Any], writer: object, name: str, data: object, /, *args: Any) -> Any:
    if isinstance(data, torch.UntypedStorage):
        _tell(Way.SAVING, (data,))
    return write(writer, name, data, *args)


_FUNCTIONS: dict[Way, list[tuple[object, str]]] = {
    Way.ALIAS: [
        (torch.Tensor, "numpy"),
        *((torch, f"_fused_{name}_") for name in ("adam", "adamw", "sgd", "adagrad")),
    ],
    Way.POINTER: [
        *((torch.Tensor, name) for name in ("data_ptr", "apply_", "map_", "map2_")),
        *((torch.Tensor, name) for name in ("const_data_ptr",) if hasattr(torch.Tensor, name)),
        (torch.UntypedStorage, "data_ptr"),
    ],
    Way.EXPORT: [
        (torch.Tensor, "__dlpack__"),
        *((owner, "to_dlpack") for owner in (torch, torch.utils.dlpack)),
    ],
}
_PATCHES = [
    patches.around_data(_get_data, _set_data),
    patches.around_checkpoint_record(_around_record),
    *(
        patches.around_function(owner, name, functools.partial(_around, way))
        for way, places in _FUNCTIONS.items()
        for owner, name in places
    ),
]
