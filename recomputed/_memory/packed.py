"""What autograd holds in place of a saved tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from recomputed import _compat

_borrowed: set[int] = set()


def borrow(storage: torch.UntypedStorage) -> None:
    """NumPy owns its memory. Evicting it frees nothing, and NumPy may write it at any time."""
    _borrowed.add(id(storage))
    weakref.finalize(storage, _borrowed.discard, id(storage))


def is_borrowed(tensor: torch.Tensor) -> bool:
    if not tensor.requires_grad and tensor.__dict__:  # A quantized weight.
        return True
    return bool(_borrowed) and id(_compat.storage_of(tensor)) in _borrowed


class Packed(Protocol):
    def unpack(self) -> torch.Tensor: ...


def check_version(
    witness: torch.Tensor, expected: int, shape: object = None, role: str = "A saved tensor"
) -> None:
    """Autograd makes this check itself only when there are no saved-tensor hooks."""
    version = _compat.version_of(witness)
    if version != expected:
        if shape is None:
            shape = "nested" if witness.is_nested else tuple(witness.shape)
        raise stale_error(witness.dtype, shape, version, expected, role)


def stale_error(
    dtype: torch.dtype, shape: object, version: int, expected: int, role: str = "A saved tensor"
) -> RuntimeError:
    return RuntimeError(
        f"{role} that backward needs ({dtype}, shape {shape}) has been modified by an inplace "
        f"operation: it is at version {version}, and was saved at version {expected}. "
        "Clone it before the write, or use the op's out-of-place form."
    )


def feeds_ledger(hooks: _compat.Hooks | None) -> bool:
    """Whether these saved-tensor hooks are a scheduler's, or those of a region that it has collected."""
    return getattr(_compat.owner_of(hooks), "feeds_ledger", False)


class Kept:
    """A tensor that is held as plain autograd would hold it."""

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor, *, views_a_weight: bool = False) -> None:
        # With its `grad_fn` it could close a cycle through C++ that nothing ever frees. A weight goes back
        # as the object that it is, because quantized ones carry their state in attributes.
        if (
            views_a_weight
            or isinstance(tensor, torch.nn.Parameter)
            or (not tensor.requires_grad and (tensor.__dict__ or type(tensor) is not torch.Tensor))
        ):
            self.tensor = tensor
        elif _compat.is_ordinary(tensor):
            with _compat.unobserved():
                self.tensor = tensor.detach()
        else:
            self.tensor = _compat.detach_below_autograd(tensor)
        self._version = None if tensor.is_inference() else _compat.version_of(tensor)

    @property
    def is_stale(self) -> bool:
        return self._version is not None and _compat.version_of(self.tensor) != self._version

    def unpack(self, role: str = "A saved tensor") -> torch.Tensor:
        if self._version is not None:
            check_version(self.tensor, self._version, role=role)
        return self.tensor


class SavedObject(weakref.ref):  # type: ignore[type-arg]
    """Leads from the object that autograd has saved to that save, for `_step/rebinding.py`."""

    __slots__ = ("next_node", "replacement")

    next_node: int
    #: What backward gets instead, once the object has been given other data.
    replacement: Packed | None

    @staticmethod
    def of(tensor: torch.Tensor) -> SavedObject:
        source = SavedObject(tensor)
        source.next_node = _compat.next_node_number()
        source.replacement = None
        return source


class Followed(Kept):
    """Like `Kept`, and it also follows `tensor.data = other`."""

    __slots__ = ("_source",)

    def __init__(self, tensor: torch.Tensor, *, views_a_weight: bool = False) -> None:
        super().__init__(tensor, views_a_weight=views_a_weight)
        self._source = None if self.tensor is tensor else SavedObject.of(tensor)

    def unpack(self, role: str = "A saved tensor") -> torch.Tensor:
        tensor, source = super().unpack(role), self._source
        return tensor if source is None or source.replacement is None else source.replacement.unpack()


class Hooked:
    """A tensor that was handed to someone else's saved-tensor hooks."""

    __slots__ = ("_packed", "_unpack")

    def __init__(self, tensor: torch.Tensor, hooks: _compat.Hooks) -> None:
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
        with _compat.unobserved():
            tensor = tensor.conj() if self._conjugate else tensor
            return torch.ops.aten._neg_view(tensor) if self._negative else tensor

    def unpack(self) -> torch.Tensor:
        return self._flip(self._packed.unpack())


class Distributed:
    """A DTensor, or the result of a collective. What is packed is the ordinary tensor inside."""

    __slots__ = ("_packed", "_source", "_spec", "_version", "_witness")

    def __init__(
        self, tensor: torch.Tensor, witness: torch.Tensor, pack: Callable[[torch.Tensor], Packed]
    ) -> None:
        """`witness` follows the version of `tensor`, which that of the one inside does not."""
        inner, self._spec = _compat.unwrap_distributed(tensor)
        self._witness, self._version = witness, _compat.version_of(witness)
        self._source, self._packed = SavedObject.of(tensor), pack(inner)

    def unpack(self) -> torch.Tensor:
        tensor = self._packed.unpack()
        if (version := _compat.version_of(self._witness)) != self._version:
            raise stale_error(tensor.dtype, tuple(tensor.shape), version, self._version)
        if self._source.replacement is not None:
            return self._source.replacement.unpack()
        return tensor if self._spec is None else _compat.as_dtensor(tensor, self._spec)


@_compat.never_compiled
def unpack(packed: Packed) -> torch.Tensor:
    return packed.unpack()
