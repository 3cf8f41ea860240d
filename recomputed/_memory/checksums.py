"""Checksums of tensors, taken on their device without a wait for it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from offload import Device
from recomputed._memory.geometry import Geometry

# So many columns are added up apart, so that a checksum changes when elements change places. It is a multiple
# of a vector's length, and divides no usual width.
_COLUMNS = 56
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Checksum = list[torch.Tensor]


def checksum(device: Device, storage: torch.UntypedStorage, view: Geometry | None = None) -> Checksum:
    """Of all the bytes, or of those in `view`. Call it unobserved."""
    start, stop = (0, storage.nbytes()) if view is None else view.byte_range()
    if view is not None and (stop - start > view.nbytes or start % 8) and view.dtype.itemsize in _INTEGERS:
        integers = view._replace(dtype=_INTEGERS[view.dtype.itemsize])
        dimensions = [*range(max(len(view.shape) - 1, 1))] if view.shape else None
        return [_sum(device, integers.on(storage), dimensions)]
    words, rest = divmod(stop - start, 8)
    parts = []
    if words:
        # The rows overlap, so that the last one ends where the words do.
        rows = max(words // _COLUMNS, 1)
        body = Geometry(torch.int64, (rows, words - (rows - 1) * _COLUMNS), (_COLUMNS, 1), start // 8)
        parts.append(_sum(device, body.on(storage), [0]))
    if rest:
        parts.append(_sum(device, Geometry(torch.uint8, (1, rest), (0, 1), stop - rest).on(storage), [0]))
    return parts


def _sum(device: Device, tensor: torch.Tensor, dimensions: list[int] | None) -> torch.Tensor:
    return device.launch(torch.ops.aten.sum.dim_IntList, (tensor, dimensions), {"dtype": tensor.dtype})  # type: ignore[no-any-return]


def mismatches(device: Device, pairs: Sequence[tuple[Checksum, Checksum]]) -> list[int]:
    """The positions of the pairs that differ. If none does, the host waits for the device only once."""
    if len(pairs) > 1:
        expected, actual = ([part for pair in pairs for part in pair[side]] for side in (0, 1))
        if _are_equal(device, _joined(device, expected), _joined(device, actual)):
            return []
    return [i for i, pair in enumerate(pairs) if not _are_equal(device, *pair)]


def _joined(device: Device, parts: Checksum) -> Checksum:
    as_bytes = [Geometry.of_bytes(part.nbytes).on(part.untyped_storage()) for part in parts]
    return [device.launch(torch.ops.aten.cat.default, (as_bytes,), {})] if parts else []


def _are_equal(device: Device, first: Checksum, second: Checksum) -> bool:
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(
        device.launch(torch.ops.aten.equal.default, p, {}) for p in pairs
    )
