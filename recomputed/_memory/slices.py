"""Sends a small slice through the link without the large storage that it is a view of."""

from __future__ import annotations

import math

import torch

from offload import Device
from recomputed._graph.log import ValueInfo
from recomputed._memory.geometry import Geometry
from recomputed._memory.values import Recipe, Value, Workspace

_LARGEST_SHARE = 0.25


class Spread(Recipe):
    """Puts a packed slice back at its own offset and strides, in a storage that is otherwise unwritten."""

    def __init__(self, packed: Value, geometry: Geometry) -> None:
        super().__init__()
        self.inputs = (packed,)
        self.info = ValueInfo(packed.info.index, "slice", 0)
        self._geometry = geometry

    def replay(self, workspace: Workspace) -> None:
        (packed,) = self.inputs
        target = self._geometry.on(storage := workspace.device.allocate(self.nbytes))
        source = _packed(self._geometry).on(workspace.read(packed))
        workspace.device.launch(torch.ops.aten.copy_.default, (target, source), {})
        self.deliver(workspace, [storage])


def slice_of(value: Value) -> Geometry | None:
    """The only elements of `value` that backward reads, if they are few."""
    geometry = value.tracked.geometry if value.tracked and value.saves and not value.claims else None
    if geometry is None:
        return None
    # A broadcast reads each element many times, but it is stored once.
    shape = tuple(n if step else min(n, 1) for n, step in zip(geometry.shape, geometry.stride, strict=True))
    nbytes = math.prod(shape) * geometry.dtype.itemsize
    return geometry._replace(shape=shape) if 0 < nbytes <= value.nbytes * _LARGEST_SHARE else None


def pack_slice(device: Device, storage: torch.UntypedStorage, geometry: Geometry) -> torch.UntypedStorage:
    options = {"memory_format": torch.contiguous_format}
    packed = device.launch(torch.ops.aten.clone.default, (geometry.on(storage),), options)
    return packed.untyped_storage()  # type: ignore[no-any-return]


def _packed(geometry: Geometry) -> Geometry:
    shape = geometry.shape
    return Geometry(geometry.dtype, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), 0)
