"""A region's arguments, with the tensors taken out so that each can be kept in its own way."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointError

from recomputed import _torch
from recomputed._ledger.values import Geometry, make_witness
from recomputed._step.saved import Hooked, Kept, Packed, check_version

_ROLE = "An input of a checkpoint region"
_ALIGNMENT = 256
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL("msvcrt" if sys.platform == "win32" else None))
)


class _Hole(NamedTuple):
    position: int


class _Container(NamedTuple):
    leaves: list[Any]
    structure: Any


class _Traits(NamedTuple):
    requires_grad: bool
    is_leaf: bool
    attributes: dict[str, Any]
    #: For forward-mode differentiation, which saves tensors of its own.
    tangent: torch.Tensor | None


class Arguments:
    def __init__(self) -> None:
        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        self._traits: list[_Traits] = []

    @staticmethod
    def split(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Arguments, list[torch.Tensor], list[Any]]:
        """Also returns each distinct tensor once, and all the leaves."""
        self = Arguments()
        tensors: list[torch.Tensor] = []
        holes: dict[int, _Hole] = {}
        all_leaves: list[Any] = []

        def punch(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or isinstance(leaf, torch.nn.Parameter):
                return leaf
            if id(leaf) not in holes:
                holes[id(leaf)] = _Hole(len(tensors))
                tensors.append(leaf)
            return holes[id(leaf)]

        def template(argument: Any) -> Any:
            if isinstance(argument, torch.Tensor):
                all_leaves.append(argument)
                return punch(argument)
            leaves, structure = _torch.tree_flatten(argument)
            all_leaves.extend(leaves)
            # A container with no tensors stays the object that it is, as it may be there to be filled.
            has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves)
            return _Container([punch(leaf) for leaf in leaves], structure) if has_tensors else argument

        self._args = [template(argument) for argument in args]
        self._kwargs = {name: template(argument) for name, argument in kwargs.items()}
        self._traits = [
            _Traits(t.requires_grad, t.is_leaf, dict(t.__dict__), forward_ad.unpack_dual(t).tangent)
            for t in tensors
        ]
        return self, tensors, all_leaves

    def join(
        self, tensors: Sequence[torch.Tensor], writable: Sequence[bool]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments for a replay, cut off from the forward's graph."""
        revived = list(map(_revive, tensors, self._traits, writable))
        args = [_fill(item, revived) for item in self._args]
        return args, {name: _fill(item, revived) for name, item in self._kwargs.items()}


def _fill(item: Any, tensors: list[torch.Tensor]) -> Any:
    if type(item) is _Container:
        return _torch.tree_unflatten([_fill(leaf, tensors) for leaf in item.leaves], item.structure)
    return tensors[item.position] if type(item) is _Hole else item


class _Alias(torch.autograd.Function):
    """Makes a tensor that needs a gradient and, like the forward's, is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None


def _revive(tensor: torch.Tensor, traits: _Traits, writable: bool) -> torch.Tensor:
    if not traits.requires_grad:
        revived = tensor.detach()
    elif traits.is_leaf or not (writable or _torch.is_ordinary(tensor)):
        revived = tensor.detach().requires_grad_()
    else:
        revived = _Alias.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])
    if traits.tangent is not None:
        with contextlib.suppress(RuntimeError):  # Its level has ended. The replay then fails its check.
            revived = forward_ad.make_dual(revived, traits.tangent)
    if type(revived) is torch.Tensor:
        revived.__dict__.update(traits.attributes)
    return revived


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, so that kernels treat it alike."""
    if not _torch.is_ordinary(tensor):
        return tensor.detach().clone()
    geometry = Geometry.of(tensor)
    start, stop = geometry.byte_range()
    start -= start % _ALIGNMENT
    with _torch.unobserved():
        span = Geometry.of_bytes(stop - start if tensor.numel() else 0, start).on(tensor.untyped_storage())
        offset = geometry.offset - start // geometry.dtype.itemsize
        return geometry._replace(offset=offset).on(span.clone().untyped_storage())


def _same_bytes(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """For the CPU, where `torch.equal` takes several times as long."""
    geometry = Geometry.of(tensor)
    start, stop = geometry.byte_range()
    # An assignment to `.data` can change all of these, and leaves the version alone.
    if not copy.is_cpu or geometry[:3] != Geometry.of(copy)[:3]:
        return False
    if start == stop:
        return True
    is_there = stop <= tensor.untyped_storage().nbytes()
    return is_there and not _memcmp(tensor.data_ptr(), copy.data_ptr(), stop - start)


class HeldInput:
    """An input kept by reference, through the hooks around the region.

    While the forward runs it also has a copy, which takes its place if the region writes to it.
    """

    def __init__(self, tensor: torch.Tensor, hooks: _torch.Hooks | None) -> None:
        self._hooks = hooks
        self._guard = Kept(tensor)
        self._shape = None if tensor.is_nested else tuple(tensor.shape)
        self._packed: Packed = self._guard if hooks is None else Hooked(tensor, hooks)
        self._witness: tuple[torch.Tensor, int] | None = None
        self._copy = None if tensor.is_inference() else copy_of(tensor)
        self.written = False

    def end_forward(self, tensor: torch.Tensor) -> None:
        copy, self._copy = self._copy, None
        if copy is not None and self._differs(tensor, copy):
            self.written = True
            self._packed = Kept(copy) if self._hooks is None else Hooked(copy, self._hooks)
        elif self._hooks is not None and _torch.is_ordinary(tensor):
            with _torch.unobserved():
                self._witness = make_witness(tensor), _torch.version_of(tensor)
        del self._guard
        self._hooks = None

    def _differs(self, tensor: torch.Tensor, copy: torch.Tensor) -> bool:
        if self._guard.is_stale:
            return True
        # Kernels can write without changing the version. On an accelerator, looking would stall the host.
        return tensor.is_cpu and _torch.is_ordinary(tensor) and not _same_bytes(tensor, copy)

    def get(self) -> torch.Tensor:
        if self._copy is not None:
            return copy_of(self._copy)
        if self._witness is not None:
            check_version(*self._witness, self._shape, _ROLE)
        packed = self._packed
        tensor = packed.unpack(_ROLE) if isinstance(packed, Kept) else packed.unpack()
        return copy_of(tensor) if self.written else tensor


def aliasing_error(tensors: Sequence[torch.Tensor], written: Sequence[bool]) -> CheckpointError | None:
    storages = [_torch.storage_of(tensor) if _torch.is_ordinary(tensor) else None for tensor in tensors]
    for i, storage in enumerate(storages):
        if written[i] and storage is not None and sum(other is storage for other in storages) > 1:
            return CheckpointError(
                "A checkpoint region wrote to an input that shares memory with another of its inputs, so it "
                "cannot be replayed exactly. Pass one tensor and slice it inside, or clone one of them."
            )
    return None
