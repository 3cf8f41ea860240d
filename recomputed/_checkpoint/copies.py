"""Copies a tensor for a replay, and tells whether the two still agree."""

from __future__ import annotations

import ctypes
import sys

import torch

from recomputed import _compat
from recomputed._memory.geometry import Geometry

_ALIGNMENT = 256
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL("msvcrt" if sys.platform == "win32" else None))
)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, so that kernels treat it alike."""
    if not _compat.is_ordinary(tensor):
        # A selective context would count this op among the region's. A subclass needs Python's dispatch.
        with _compat.without_own_modes():
            return tensor.detach().clone()
    geometry = Geometry.of(tensor)
    start, stop = geometry.byte_range()
    start -= start % _ALIGNMENT
    with _compat.unobserved():
        span = Geometry.of_bytes(stop - start if tensor.numel() else 0, start).on(tensor.untyped_storage())
        offset = geometry.offset - start // geometry.dtype.itemsize
        return geometry._replace(offset=offset).on(span.clone().untyped_storage())


def same_bytes(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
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
