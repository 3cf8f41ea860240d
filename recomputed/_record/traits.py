"""Describes a tensor for the log."""

from __future__ import annotations

import torch

from offload import Device
from recomputed import _compat
from recomputed._graph.rows import Trait
from recomputed._memory.values import TrackedStorage

#: An outside tensor up to this size is copied for any recipe that reads it.
SMALL_BYTES = 64 * 1024

# Arithmetic on flags runs Python, and on plain integers it does not.
_ORDINARY, _ON_DEVICE, _CLONABLE, _PARAMETER, _REQUIRES_GRAD, _LEAF, _VIEW, _RESIZABLE, _WRITTEN, _COVERS = (
    map(int, Trait)
)


def traits_of(
    tensor: torch.Tensor, tracked: TrackedStorage | None, device: Device, *, overwritten: bool
) -> int:
    if not _compat.is_ordinary(tensor):
        return 0
    if tensor.device != device.torch_device:
        return _ORDINARY | _CLONABLE * is_clonable(tensor, device)
    base = _compat.base_or_self(tensor)
    is_followed = tracked is not None and tracked.weights is None
    return (
        (_ORDINARY | _ON_DEVICE)
        | _PARAMETER * is_parameter(base)
        | _REQUIRES_GRAD * tensor.requires_grad
        | _LEAF * base.is_leaf
        | _VIEW * (base is not tensor)
        | _RESIZABLE * tensor.untyped_storage().resizable()
        | _WRITTEN * (is_followed and _compat.version_of(tensor) > tracked.version)  # type: ignore[union-attr]
        | _COVERS * (overwritten and covers_storage(tensor))
    )


def is_parameter(tensor: torch.Tensor) -> bool:
    owner = _compat.base_or_self(tensor)
    kind = type(owner)  # `isinstance` would run Python.
    return kind is torch.nn.Parameter or (kind is not torch.Tensor and isinstance(owner, torch.nn.Parameter))


def is_clonable(tensor: torch.Tensor, device: Device) -> bool:
    # A non-blocking copy may still be filling a pinned one.
    return (
        tensor.is_cpu and tensor.nbytes <= SMALL_BYTES and not (device.is_accelerator and tensor.is_pinned())
    )


def covers_storage(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has each byte of its storage exactly once."""
    if tensor.nbytes != tensor.untyped_storage().nbytes() or tensor.storage_offset():
        return False
    expected = 1
    for step, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and step != expected:
            return False
        expected *= length
    return True
