"""On a CPU, takes in state that is not resident yet, and lets go of a mapped checkpoint as it is read.

The pager counts a storage with no home as resident. A weight that is mapped from a file, or that `to_empty`
has made, is not: the first forward would add all of it to the process, unannounced. So each is either read in
now, or sent away, which for such a weight writes nothing.
"""

from __future__ import annotations

import sys

import torch
from torch.optim import Optimizer

from offload import pages
from offload.homes import Place, occupied
from recomputed import _compat
from recomputed._memory.aliases import is_from_file
from recomputed._memory.geometry import Geometry
from recomputed._state.inventory import Entry
from recomputed._state.pager import Pager


def find_absent(pager: Pager) -> dict[Entry, int]:
    """For the new entries, how much of each is not resident."""
    absent = {}
    for entry in list(pager.inventory.unseen) if not pager.homes.copies and sys.platform == "linux" else ():
        storage = entry.storage()
        if storage is not None and id(storage) not in occupied:
            absent[entry] = pages.absent_bytes(storage.data_ptr(), entry.nbytes)
    return {entry: nbytes for entry, nbytes in absent.items() if nbytes}


def bring_in(pager: Pager) -> None:
    """What can neither come in nor leave goes on counting as absent."""
    for entry, nbytes in pager.absent.items():
        if (storage := entry.storage()) is None:
            continue
        if nbytes <= pager.free_bytes - pager.ahead_bytes:
            pages.page_in(storage.data_ptr(), entry.nbytes, is_own=storage.resizable())
        else:
            pager.mover.send_now(entry)
            if entry.place is not Place.AWAY:
                continue
        pager.absent_bytes -= nbytes
    pager.absent = {}
    pager.inventory.unseen.clear()


def release(tensors: list[torch.Tensor]) -> None:
    """These have just been copied. If they are mapped from a file, their pages would stay resident."""
    for tensor in tensors if sys.platform == "linux" else ():
        start, stop = Geometry.of(tensor).byte_range()
        pages.release_if_unwritten(tensor.untyped_storage().data_ptr() + start, stop - start)


def detach_from_file(pager: Pager, optimizer: Optimizer) -> None:
    """torch keeps the loaded tensors themselves, and the next checkpoint may well overwrite their file."""
    for state in optimizer.state.values():
        for name, value in state.items() if isinstance(state, dict) else ():
            storage = _compat.memory_of(value)
            if storage is not None and storage.device.type == "cpu" and is_from_file(storage):
                with pager.working():
                    pager.shed(2 * value.nbytes - pager.free_bytes)
                state[name] = value.clone()
