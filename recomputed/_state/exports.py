"""Keeps an accelerator's tensors in place while another library shares them through DLPack.

On a CPU such memory moves with its address. On an accelerator the address changes, and the other library
would go on with a block that has been freed.
"""

from __future__ import annotations

import collections
import gc
import weakref
from collections.abc import Iterable

import torch

from offload.homes import occupied
from recomputed import _compat
from recomputed._budget.census import parts_of
from recomputed._state import aliases


def keep_exported(storage: torch.UntypedStorage) -> None:
    """Until one tensor is left on it. If there is only one now, nothing tells when the other side is done."""
    reference = weakref.ref(storage)

    def is_over() -> bool:
        return (alive := reference()) is None or _compat.count_tensors_on(alive) == 1

    aliases.keep(storage, (lambda: False) if is_over() else is_over)


def keep_shared(weights: Iterable[torch.Tensor], device: torch.device) -> None:
    """For sharing that began before anyone listened. A capsule shows as a tensor that only C++ holds."""
    with _compat.no_function_modes():
        parts = [pair for weight in weights for pair in parts_of(weight, device)]
        storages = {storage for _, storage in parts if id(storage) not in occupied}
        unexplained = storages - _explained_by(part for part, _ in parts)
        if unexplained:  # A `state_dict` may be all that it is.
            unexplained -= _explained_by(
                each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)
            )
    for storage in storages:
        if not storage.resizable():  # The memory is the other library's.
            aliases.keep(storage)
        elif storage in unexplained:
            keep_exported(storage)


def _explained_by(tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
    """The storages that have no tensor but these, held by Python or by autograd."""
    own = {id(tensor): tensor for tensor in tensors}.values()
    counts = collections.Counter(
        storage
        for tensor in own
        if (tensor.requires_grad or _compat.is_held_by_python_alone(tensor))
        and (storage := _compat.memory_of(tensor)) is not None
    )
    return {storage for storage, count in counts.items() if count >= _compat.count_tensors_on(storage)}
