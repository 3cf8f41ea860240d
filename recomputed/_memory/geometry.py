"""Views of storages, kept apart from the memory that they view."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from recomputed import _compat


class Geometry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def of_bytes(nbytes: int, offset: int = 0) -> Geometry:
        return Geometry(torch.uint8, (nbytes,), (1,), offset)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        dtype, shape, stride, offset = self
        return _compat.get_data(_empty(dtype, storage.device)).set_(storage, offset, shape, stride)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def byte_range(self) -> tuple[int, int]:
        size = self.dtype.itemsize
        if 0 in self.shape:
            return self.offset * size, self.offset * size
        last = sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))
        return self.offset * size, (self.offset + last + 1) * size


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False), _compat.unobserved(), _compat.no_function_modes():
        return torch.empty(0, dtype=dtype, device=device)


def make_witness(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares the version counter of `tensor`, and none of its memory. Call it unobserved."""
    witness = tensor.detach()
    _compat.set_data(witness, _empty(tensor.dtype, tensor.device))
    return witness
