"""Says which gradients may move when an accelerator's memory is compacted."""

from __future__ import annotations

import gc
from collections.abc import Iterable

import torch

from offload.compaction import compact
from offload.device import Accelerator
from offload.homes import occupied
from recomputed import _compat


def pack(
    device: Accelerator, weights: Iterable[torch.Tensor], own: Iterable[torch.UntypedStorage] = ()
) -> None:
    """Move the gradients of these weights, and the scheduler's `own` storages."""
    if _has_cuda_graph():
        # One may have captured the optimizer's step, and with it the address of an old gradient.
        weights = [w for w in weights if w.grad is not None and not _compat.version_of(w.grad)]
    storages = {weight: _movable_gradient(weight, device.torch_device) for weight in weights}
    sizes = {weight: storage.nbytes() for weight, storage in storages.items() if storage is not None}
    try:
        compact(device, [*own, *(storage for storage in storages.values() if storage is not None)])
    finally:
        for weight, storage in storages.items():
            if storage is not None and storage.nbytes() < sizes[weight]:
                # The error is on its way. A kernel that read this one would crash.
                weight.grad = None


def _has_cuda_graph() -> bool:
    """The collector does not list what `gc.freeze` has put aside."""
    has_captured = torch.cuda.graph.default_capture_stream is not None
    return has_captured or any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())


def _movable_gradient(weight: torch.Tensor, device: torch.device) -> torch.UntypedStorage | None:
    """Not one that something else holds, as a collective, a bucket, DLPack or a move to the host would."""
    gradient = weight.grad
    if gradient is None or not _compat.is_ordinary(gradient) or gradient.device != device:
        return None
    storage = gradient.untyped_storage()
    is_free = _compat.is_only_a_gradient(gradient) and storage.resizable() and id(storage) not in occupied
    return storage if is_free else None
