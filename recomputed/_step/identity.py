"""Gives backward the program's own tensor objects, with their attributes, where plain autograd does."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from recomputed import _compat
from recomputed._compat import patches
from recomputed._memory.packed import Packed

#: The objects that stand for ones that the program has let go of, by `id` of the attributes that they hold.
_stand_ins: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


@_compat.never_compiled
def stand_in(unpacked: torch.Tensor, attributes: dict[str, Any]) -> torch.Tensor:
    unpacked.__dict__ = attributes
    return _stand_ins.setdefault(id(attributes), unpacked)


class _Remembered:
    __slots__ = ("_attributes", "_packed", "_tensor")

    def __init__(self, tensor: torch.Tensor, packed: Packed) -> None:
        self._tensor, self._attributes, self._packed = weakref.ref(tensor), tensor.__dict__, packed

    def own_object(self, unpacked: torch.Tensor) -> torch.Tensor:
        original = self._tensor()
        if original is not None and original.requires_grad == unpacked.requires_grad:
            return original
        return stand_in(unpacked, self._attributes)


class Constant(_Remembered):
    """A saved tensor that needs no gradient. Autograd hands on whatever the hook returns."""

    __slots__ = ()

    def unpack(self) -> torch.Tensor:
        return self.own_object(self._packed.unpack())


class FunctionInput(_Remembered):
    """An input that a custom Function saves, and that needs a gradient.

    Autograd wraps what the hook returns in a new object, so the swap is made in `ctx.saved_tensors`.
    """

    __slots__ = ()

    def __init__(self, tensor: torch.Tensor, packed: Packed) -> None:
        super().__init__(tensor, packed)
        _saved_tensors.acquire(self)

    def __del__(self) -> None:
        _saved_tensors.release(self)

    def unpack(self) -> torch.Tensor:
        return self._packed.unpack()


def _with_own_inputs(read: Callable[[Any], tuple[Any, ...]], context: Any) -> tuple[Any, ...]:
    # In this order, since a Function may ask that reading them clears them.
    all_packed, own = _compat.packed_by(context), list(read(context))
    for i, packed in enumerate(all_packed):
        # An input that the Function has written is one of its outputs, and those are always new objects.
        if type(packed) is FunctionInput and own[i].grad_fn is not context:
            own[i] = packed.own_object(own[i])
    return tuple(own)


_saved_tensors = patches.around_saved_tensors(_with_own_inputs)
