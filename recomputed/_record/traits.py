"""Questions about the tensors that a call gets."""

from __future__ import annotations

from typing import Any

import torch

from offload import Device
from recomputed import _compat

#: A tensor from outside the step, up to this size, is copied for any recipe that reads it.
SMALL_BYTES = 64 * 1024


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors in an op's arguments or results."""
    if isinstance(values, torch.Tensor):
        return [values]
    tensors = []
    if isinstance(values, tuple | list):
        for item in values:
            if isinstance(item, torch.Tensor):
                tensors.append(item)
            elif isinstance(item, tuple | list):
                tensors += tensors_in(item)
    return tensors


def is_parameter(tensor: torch.Tensor) -> bool:
    owner = _compat.base_or_self(tensor)
    kind = type(owner)  # `isinstance` would run Python.
    return kind is torch.nn.Parameter or (kind is not torch.Tensor and isinstance(owner, torch.nn.Parameter))


def is_clonable(tensor: torch.Tensor, device: Device) -> bool:
    # A non-blocking copy may still be filling a pinned one.
    return (
        tensor.is_cpu and tensor.nbytes <= SMALL_BYTES and not (device.is_accelerator and tensor.is_pinned())
    )
