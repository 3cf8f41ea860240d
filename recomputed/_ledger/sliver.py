"""Sends a small slice through the link without the large storage that it is a view of."""

from __future__ import annotations

import math
import weakref

import torch

from offload import Device
from recomputed._ledger.values import Bench, Geometry, Note, Recipe, Value

_LARGEST_SHARE = 0.25


class Spread(Recipe):
    """Puts a packed slice back at its own offset and strides, in a storage that is otherwise unwritten."""

    def __init__(self, packed: Value, geometry: Geometry, output: Value) -> None:
        self.inputs = (packed,)
        self.note = Note(output.note.index, "slice", output.nbytes)
        self.nbytes = output.nbytes
        self._geometry = geometry
        self._output = weakref.ref(output)

    def replay(self, bench: Bench) -> None:
        (packed,) = self.inputs
        target = self._geometry.on(storage := bench.device.allocate(self.nbytes))
        source = _packed(self._geometry).on(bench.read(packed))
        bench.device.launch(torch.ops.aten.copy_.default, (target, source), {})
        output = self._output()
        assert output is not None
        bench.deliver(output, storage)


def sliver_of(value: Value) -> Geometry | None:
    """The only elements of `value` that backward reads, if they are few."""
    geometry = value.cell.geometry if value.cell and value.saves and not value.claims else None
    if geometry is None:
        return None
    # A broadcast reads each element many times, but it is stored once.
    shape = tuple(n if step else min(n, 1) for n, step in zip(geometry.shape, geometry.stride, strict=True))
    nbytes = math.prod(shape) * geometry.dtype.itemsize
    return geometry._replace(shape=shape) if 0 < nbytes <= value.nbytes * _LARGEST_SHARE else None


def pack_sliver(device: Device, storage: torch.UntypedStorage, geometry: Geometry) -> torch.UntypedStorage:
    options = {"memory_format": torch.contiguous_format}
    packed = device.launch(torch.ops.aten.clone.default, (geometry.on(storage),), options)
    return packed.untyped_storage()  # type: ignore[no-any-return]


def _packed(geometry: Geometry) -> Geometry:
    shape = geometry.shape
    return Geometry(geometry.dtype, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))), 0)
