"""What autograd holds in place of a saved tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch

from recomputed import _torch
from recomputed._ledger.values import Cell, Geometry

if TYPE_CHECKING:
    from recomputed._step.step import Step

#: Storages over memory that NumPy owns. Evicting one frees nothing, and NumPy may write it at any time.
borrowed_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def is_borrowed(tensor: torch.Tensor) -> bool:
    if not tensor.requires_grad and tensor.__dict__:  # A quantized weight.
        return True
    storage = tensor.untyped_storage()
    return not storage.resizable() and storage in borrowed_storages


class Packed(Protocol):
    def unpack(self) -> torch.Tensor: ...


def check_version(witness: torch.Tensor, expected: int, shape: object, role: str = "A saved tensor") -> None:
    """Autograd makes this check itself only when there are no saved-tensor hooks."""
    version = _torch.version_of(witness)
    if version != expected:
        raise RuntimeError(
            f"{role} that backward needs ({witness.dtype}, shape {shape}) has been modified by an inplace "
            f"operation: it is at version {version}, and was saved at version {expected}. "
            "Clone it before the write, or use the op's out-of-place form."
        )


def _shape_of(tensor: torch.Tensor) -> object:
    return "nested" if tensor.is_nested else tuple(tensor.shape)


class Kept:
    """A tensor that is held as plain autograd would hold it."""

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor, *, views_a_weight: bool = False) -> None:
        # With its `grad_fn` it could close a cycle through C++ that nothing ever frees. A weight goes back
        # as the object that it is, because quantized ones carry their state in attributes.
        if (
            views_a_weight
            or isinstance(tensor, torch.nn.Parameter)
            or (not tensor.requires_grad and tensor.__dict__)
        ):
            self.tensor = tensor
        elif _torch.is_ordinary(tensor):
            with _torch.unobserved():
                self.tensor = tensor.detach()
        else:
            self.tensor = _torch.detach_below_autograd(tensor)
        self._version = None if tensor.is_inference() else _torch.version_of(tensor)

    @property
    def is_stale(self) -> bool:
        return self._version is not None and _torch.version_of(self.tensor) != self._version

    def unpack(self, role: str = "A saved tensor") -> torch.Tensor:
        if self._version is not None and self.is_stale:
            check_version(self.tensor, self._version, _shape_of(self.tensor), role)
        return self.tensor


class Hooked:
    """A tensor that was handed to someone else's saved-tensor hooks."""

    __slots__ = ("_packed", "_unpack")

    def __init__(self, tensor: torch.Tensor, hooks: _torch.Hooks) -> None:
        with torch.no_grad():
            self._packed = hooks[0](tensor)
        self._unpack = hooks[1]

    def unpack(self) -> torch.Tensor:
        return self._unpack(self._packed)


class Flipped:
    """A lazy conjugate or negation. What is packed is the plain view beneath it."""

    __slots__ = ("_conjugate", "_negative", "_packed")

    def __init__(self, tensor: torch.Tensor, pack: Callable[[torch.Tensor], Packed]) -> None:
        self._conjugate, self._negative = tensor.is_conj(), tensor.is_neg()
        self._packed = pack(self._flip(tensor))

    def _flip(self, tensor: torch.Tensor) -> torch.Tensor:
        with _torch.unobserved():
            tensor = tensor.conj() if self._conjugate else tensor
            return torch.ops.aten._neg_view(tensor) if self._negative else tensor

    def unpack(self) -> torch.Tensor:
        return self._flip(self._packed.unpack())


class Saved:
    """A view of a storage in the ledger. The storage is wanted for as long as one of these lives."""

    __slots__ = ("_finalizer", "cell", "geometry", "step", "version", "witness")

    def __init__(self, step: Step, cell: Cell, geometry: Geometry, witness: torch.Tensor) -> None:
        self.geometry = geometry
        self.witness = witness
        self.version = _torch.version_of(witness)
        self.step = step
        self.cell = cell
        self._finalizer = step.runtime.when_freed(step.release, cell)

    def unpack(self) -> torch.Tensor:
        if _torch.version_of(self.witness) != self.version:
            check_version(self.witness, self.version, self.geometry.shape)
        if torch.is_inference_mode_enabled():
            # Autograd refuses a saved tensor that was made in this mode.
            with torch.inference_mode(False), torch.no_grad():
                return self.step.unpack(self)
        return self.step.unpack(self)


@_torch.never_compiled
def unpack(packed: Packed) -> torch.Tensor:
    return packed.unpack()
