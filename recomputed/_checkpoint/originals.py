"""Hands a replay the program's own tensor objects, with the contents that the forward found in them.

Programs tell tensors apart by `is`, by attributes and as keys of dicts, so a copy will not do. But a replay
often has to read and write a copy: of a buffer from before its update, or of an input that a scheduler kept.
So the object is borrowed, and points at the copy for the length of the replay:

    forward    running_mean -> A      A is updated, and B keeps its old values
    replay     running_mean -> B'     a clone of B is updated, and thrown away
    after      running_mean -> A

Where the object is gone or cannot be borrowed, a stand-in gets its class and its attributes.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from types import MemberDescriptorType
from typing import Any, NamedTuple

import torch

from recomputed import _compat
from recomputed._checkpoint.copies import same_bytes
from recomputed._memory.geometry import Geometry

_ABSENT = object()
#: A name in `__dict__`, or a slot.
_Name = str | MemberDescriptorType
#: For the id of each tensor that points at a copy, the thread whose replay has borrowed it.
_borrowers: dict[int, int] = {}


def _is_wrapper(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _read_attributes(tensor: torch.Tensor) -> dict[_Name, Any]:
    kind = type(tensor)
    found: dict[Any, Any] = dict(tensor.__dict__)
    if kind is torch.Tensor:
        return found
    for base in kind.__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[slot] = slot.__get__(tensor)
    if _is_wrapper(kind):  # The tensors inside it are its contents.
        return {name: value for name, value in found.items() if not isinstance(value, torch.Tensor)}
    return found


def _write_attribute(tensor: torch.Tensor, name: _Name, value: object) -> None:
    if value is not _ABSENT:
        tensor.__dict__.__setitem__(name, value) if isinstance(name, str) else name.__set__(tensor, value)
    elif isinstance(name, str):
        tensor.__dict__.pop(name, None)
    else:
        with contextlib.suppress(AttributeError):
            name.__delete__(tensor)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else _compat.version_of(tensor)


class Original:
    """A tensor object as a forward found it, without its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # A weak dict would drop its entry along with the key, and the replay would not find it.
        self._is_weak_key = any(
            isinstance(other, weakref.ref) and other.__callback__ is not None
            for other in weakref.getweakrefs(tensor)
        )
        self.tensor = weakref.ref(tensor)
        self._held: torch.Tensor | None = None
        with _compat.no_function_modes():
            self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
            self.version = _version(tensor)
        self._kind = type(tensor)
        self._attributes = _read_attributes(tensor)
        #: The attributes that the forward has added. `None` while it runs.
        self._added: list[_Name] | None = None

    def end_forward(self) -> None:
        tensor = self.tensor()
        if tensor is not None:
            self._added = [name for name in _read_attributes(tensor) if name not in self._attributes]
            with _compat.no_function_modes():
                # One that the region wrote may refer to the region's graph, and neither would ever be freed.
                if self._is_weak_key and (tensor.is_leaf or _version(tensor) == self.version):
                    self._held = tensor

    def stand_in(self, contents: torch.Tensor) -> torch.Tensor:
        """`contents`, a new object that needs no gradient, with this one's class and attributes."""
        if type(contents) is not self._kind and not _is_wrapper(self._kind):
            with _compat.no_function_modes():
                contents = _compat.with_class(self._kind, contents)
        present = _read_attributes(contents)
        for name, value in self._attributes.items():
            if name not in present:
                _write_attribute(contents, name, value)
        return contents

    def rewind_attributes(self, tensor: torch.Tensor, undo: contextlib.ExitStack) -> None:
        """Those that the program has added since the forward stay."""
        present = _read_attributes(tensor)
        hidden = dict.fromkeys(present if self._added is None else self._added, _ABSENT)
        for name, value in (hidden | self._attributes).items():
            if (current := present.get(name, _ABSENT)) is not value:
                undo.callback(_write_attribute, tensor, name, current)
                _write_attribute(tensor, name, value)


class _Displaced(NamedTuple):
    """What a borrowed tensor pointed at, and will again."""

    contents: torch.Tensor
    version: int


class Loans:
    """The tensor objects that one replay has borrowed. They go back when `undo` closes."""

    def __init__(self, undo: contextlib.ExitStack, *, hides_gradients: bool) -> None:
        self._undo = undo
        self._hides_gradients = hides_gradients
        self._displaced: dict[int, _Displaced] = {}
        self._copies: set[torch.UntypedStorage] = set()

    def borrow(self, original: Original, contents: torch.Tensor) -> torch.Tensor | None:
        """The program's own object, showing `contents`. `None` if a stand-in has to do."""
        tensor = original.tensor()
        if tensor is None or id(tensor) in self._displaced:
            return tensor
        with _unseen():
            displaces = _is_dense(tensor) and _is_dense(contents) and not _is_alias(tensor, contents)
            # A write would give a tensor in the graph a new history, which cannot be taken back.
            can_rewind = displaces and tensor.is_leaf
            if tensor.is_leaf != original.is_leaf or not (can_rewind or _version(tensor) == original.version):
                return None
            if displaces and not self._displace(tensor, contents, original.version):
                return None
            self._undo.enter_context(_autograd_state_kept(tensor, self._hides_gradients))
            if tensor.requires_grad != original.requires_grad:
                tensor.requires_grad_(original.requires_grad)
        original.rewind_attributes(tensor, self._undo)
        return tensor

    def _displace(self, tensor: torch.Tensor, contents: torch.Tensor, version: int) -> bool:
        key, thread = id(tensor), threading.get_ident()
        is_first = key not in _borrowers
        # Two threads could give it back in the wrong order, and leave it pointing at a copy.
        if _borrowers.setdefault(key, thread) != thread:
            return False
        if is_first:
            self._undo.callback(_borrowers.pop, key)
        displaced = self._displaced[key] = _Displaced(tensor.data, _version(tensor))
        self._undo.callback(self._displaced.pop, key)
        self._undo.callback(self._copies.clear)
        self._undo.callback(_point_at, tensor, *displaced)
        _point_at(tensor, contents, version)
        self._copies.add(contents.untyped_storage())
        return True

    def lasting(self, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor that the replay saves: one that has the same values once the loans have ended."""
        if not self._displaced:
            return tensor
        with _unseen():
            displaced = self._displaced.get(id(tensor))
            if displaced is None and not (_is_dense(tensor) and tensor.untyped_storage() in self._copies):
                return tensor
            if displaced is not None and not tensor.requires_grad and _is_as_displaced(tensor, displaced):
                return tensor
            # This has a version counter of its own, as the borrowed one is about to be set back.
            alias = tensor.data
            self._undo.callback(_pass_on_write, tensor, _version(tensor), alias)
            return alias if tensor.requires_grad else Original(tensor).stand_in(alias)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with _compat.no_function_modes(), _compat.unobserved():
        yield


def _is_dense(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    return not _is_wrapper(kind) and _compat.is_ordinary(tensor if kind is torch.Tensor else tensor.data)


def _is_alias(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return tensor.untyped_storage() is other.untyped_storage() and Geometry.of(tensor) == Geometry.of(other)


def _is_as_displaced(tensor: torch.Tensor, displaced: _Displaced) -> bool:
    contents, version = displaced
    if _version(tensor) != version or tensor.shape != contents.shape or tensor.device != contents.device:
        return False
    # A write can leave the version alone. On an accelerator, looking would stall the host.
    return not tensor.is_cpu or same_bytes(contents, tensor)


def _point_at(tensor: torch.Tensor, contents: torch.Tensor, version: int) -> None:
    with _unseen():
        tensor.data = contents
        _compat.set_version(tensor, version)


def _pass_on_write(tensor: torch.Tensor, version: int, alias: torch.Tensor) -> None:
    with _unseen():
        if _version(tensor) != version:
            torch.autograd.graph.increment_version(alias)


@contextlib.contextmanager
def _autograd_state_kept(tensor: torch.Tensor, hides_gradient: bool) -> Iterator[None]:
    """The forward has already registered its hooks, and added what its own backward calls add to `grad`."""
    requires_grad = tensor.requires_grad
    known = {key for hooks in _compat.gradient_hooks(tensor) for key in hooks}
    hides_gradient &= tensor.is_leaf or tensor.retains_grad
    if hides_gradient:
        gradient, tensor.grad = tensor.grad, None
    try:
        yield
    finally:
        with _unseen():
            if hides_gradient:
                tensor.grad = gradient
            for hooks in _compat.gradient_hooks(tensor):
                for key in hooks.keys() - known:
                    del hooks[key]
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)
