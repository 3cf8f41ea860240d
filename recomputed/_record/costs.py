"""A first guess at what an op costs, for use until it has been timed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from offload import Device
from recomputed._record.traits import is_parameter

#: Opaque code with a weight matrix is taken to do this much arithmetic for each byte that it makes.
OPAQUE_FLOPS_PER_BYTE = 200

_aten = torch.ops.aten
_SAME_FLOPS_AS = {
    _aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention,
}


def flop_formula(func: Any) -> Callable[..., int] | None:
    """torch's formula for the op, if it has one that works on shapes."""
    formula = flop_registry.get(_SAME_FLOPS_AS.get(func.overloadpacket, func.overloadpacket))
    return inspect.unwrap(formula) if hasattr(formula, "__wrapped__") else None  # type: ignore[arg-type]


def estimate_seconds(
    device: Device,
    flops: Callable[..., int] | None,
    args: tuple[Any, ...],
    outputs: list[torch.Tensor],
) -> float:
    tensors = (t for t in (*args, *outputs) if isinstance(t, torch.Tensor) and t.layout is torch.strided)
    moved_bytes = sum(t.nbytes for t in tensors)
    seconds = moved_bytes / device.bytes_per_second
    if flops is not None:
        shapes = [a.shape if isinstance(a, torch.Tensor) else a for a in args]
        try:
            seconds += flops(*shapes, out_shape=outputs[0].shape) / device.flops_per_second
        except (AssertionError, TypeError, ValueError):  # A formula covers the usual overloads and ranks.
            seconds *= 10
    return device.with_launch(seconds)


def estimate_opaque_seconds(device: Device, arguments: Sequence[torch.Tensor], made_bytes: int) -> float:
    seconds = 3 * made_bytes / device.bytes_per_second
    if any(tensor.dim() > 1 and is_parameter(tensor) for tensor in arguments):
        seconds += made_bytes * OPAQUE_FLOPS_PER_BYTE / device.flops_per_second
    return device.with_launch(seconds)
