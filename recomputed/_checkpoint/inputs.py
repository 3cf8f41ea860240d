"""A region's arguments, with the tensors taken out so that each can be kept in its own way."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._checkpoint.copies import copy_of, same_bytes
from recomputed._checkpoint.originals import Loans, Original
from recomputed._memory.geometry import make_witness
from recomputed._memory.packed import Hooked, Kept, Packed, check_version

_ROLE = "An input of a checkpoint region"


class _Hole(NamedTuple):
    position: int


class _Container(NamedTuple):
    leaves: list[Any]
    structure: Any


class Arguments:
    def __init__(self) -> None:
        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        self._originals: list[Original] = []
        #: For forward-mode differentiation, which saves tensors of its own.
        self._tangents: list[torch.Tensor | None] = []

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
            leaves, structure = _compat.tree_flatten(argument)
            all_leaves.extend(leaves)
            # A container with no tensors stays the object that it is, as it may be there to be filled.
            has_tensors = any(isinstance(leaf, torch.Tensor) for leaf in leaves)
            return _Container([punch(leaf) for leaf in leaves], structure) if has_tensors else argument

        self._args = [template(argument) for argument in args]
        self._kwargs = {name: template(argument) for name, argument in kwargs.items()}
        self._originals = list(map(Original, tensors))
        self._tangents = [forward_ad.unpack_dual(tensor).tangent for tensor in tensors]
        return self, tensors, all_leaves

    def end_forward(self) -> None:
        for original in self._originals:
            original.end_forward()

    def join(
        self, contents: Sequence[torch.Tensor], writable: Sequence[bool], loans: Loans, *, cut_off: bool
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments for a replay. With `cut_off`, none of them leads into the forward's graph."""
        revived = []
        for original, tangent, tensor, may_write in zip(
            self._originals, self._tangents, contents, writable, strict=True
        ):
            own = None if cut_off and original.requires_grad else loans.borrow(original, tensor)
            revived.append(_stand_in(original, tensor, tangent, may_write) if own is None else own)
        args = [_fill(item, revived) for item in self._args]
        return args, {name: _fill(item, revived) for name, item in self._kwargs.items()}


def _fill(item: Any, tensors: list[torch.Tensor]) -> Any:
    if type(item) is _Container:
        return _compat.tree_unflatten([_fill(leaf, tensors) for leaf in item.leaves], item.structure)
    return tensors[item.position] if type(item) is _Hole else item


class _Alias(torch.autograd.Function):
    """Makes a tensor that needs a gradient and, like the forward's, is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None


def _stand_in(
    original: Original, contents: torch.Tensor, tangent: torch.Tensor | None, writable: bool
) -> torch.Tensor:
    with _compat.no_function_modes():  # A subclass would return a view.
        tensor = original.stand_in(contents.detach())
    if original.requires_grad:
        if original.is_leaf or not (writable or _compat.is_ordinary(contents)):
            tensor.requires_grad_()
        else:
            tensor = _Alias.apply(torch.empty(0, device="cpu", requires_grad=True), [tensor])
    if tangent is not None:
        with contextlib.suppress(RuntimeError):  # Its level has ended. The replay then fails its check.
            tensor = original.stand_in(forward_ad.make_dual(tensor, tangent))
    return tensor


class HeldInput:
    """An input kept by reference, through the hooks around the region.

    While the forward runs it also has a copy, which takes its place if the region writes to it.
    """

    def __init__(self, tensor: torch.Tensor, hooks: _compat.Hooks | None) -> None:
        self._hooks = hooks
        self._guard = Kept(tensor)
        self._shape = None if tensor.is_nested else tuple(tensor.shape)
        self._packed: Packed = self._guard if hooks is None else Hooked(tensor, hooks)
        self._witness: tuple[torch.Tensor, int] | None = None
        #: The object itself, so that a replay can borrow it. Its memory is held anyway.
        self._object: torch.Tensor | None = None
        self._copy = None if tensor.is_inference() else copy_of(tensor)
        self.written = False

    def end_forward(self, tensor: torch.Tensor) -> None:
        copy, self._copy = self._copy, None
        if copy is not None and self._differs(tensor, copy):
            self.written = True
            self._packed = Kept(copy) if self._hooks is None else Hooked(copy, self._hooks)
        elif self._hooks is None:
            self._object = tensor
        elif _compat.is_ordinary(tensor):
            with _compat.unobserved():
                self._witness = make_witness(tensor), _compat.version_of(tensor)
        del self._guard
        self._hooks = None

    @property
    def tensor(self) -> torch.Tensor | None:
        """After the forward: the alias through which it keeps the program's own memory, if it does."""
        return self._packed.tensor if isinstance(self._packed, Kept) and not self.written else None

    def _differs(self, tensor: torch.Tensor, copy: torch.Tensor) -> bool:
        if self._guard.is_stale:
            return True
        # Kernels can write without changing the version. On an accelerator, looking would stall the host.
        return tensor.is_cpu and _compat.is_ordinary(tensor) and not same_bytes(tensor, copy)

    def get(self) -> torch.Tensor:
        if self._copy is not None:
            return copy_of(self._copy)
        if self._witness is not None:
            check_version(*self._witness, self._shape, _ROLE)
        packed = self._packed
        if isinstance(packed, Kept) and packed.is_stale:
            self._object = None  # After `x += checkpoint(f, x)` it refers to this region, through C++.
        tensor = packed.unpack(_ROLE) if isinstance(packed, Kept) else packed.unpack()
        return copy_of(tensor) if self.written else tensor


def aliasing_error(tensors: Sequence[torch.Tensor], written: Sequence[bool]) -> CheckpointError | None:
    storages = [_compat.storage_of(tensor) if _compat.is_ordinary(tensor) else None for tensor in tensors]
    for i, storage in enumerate(storages):
        if written[i] and storage is not None and sum(other is storage for other in storages) > 1:
            return CheckpointError(
                "A checkpoint region wrote to an input that shares memory with another of its inputs, so it "
                "cannot be replayed exactly. Pass one tensor and slice it inside, or clone one of them."
            )
    return None
