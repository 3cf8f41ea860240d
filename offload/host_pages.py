"""Ordinary memory, made ready for pinning.

Most of the time that pinning takes goes to the system's page faults, which the driver would take one small
page at a time, on one thread. Here they are taken beforehand: in huge pages where the system has them, and on
all of torch's threads.
"""

from __future__ import annotations

import contextlib
import mmap

import torch

from offload.errors import OffloadError
from offload.torch_private import hidden_from_dispatch_modes

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def resident_zeros(nbytes: int) -> torch.UntypedStorage:
    """Page-aligned, and absent from a forked child. It goes back to the system with the storage."""
    # A huge page has to start at a multiple of its size. What is mapped to allow for that is never touched.
    spare_bytes = _HUGE_PAGE if nbytes >= _HUGE_PAGE else 0
    try:
        memory = mmap.mmap(-1, nbytes + spare_bytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise OffloadError(f"could not allocate {nbytes} bytes of host memory: {error}") from None
    with hidden_from_dispatch_modes():
        start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % _HUGE_PAGE if spare_bytes else 0
        # A fork for a data loader would copy every pinned page. Before Linux 5.9 it would share them instead,
        # and this process's next write would go to a new page while the device still uses the old one.
        _advise(memory, "MADV_DONTFORK", start, nbytes)
        _advise(memory, "MADV_HUGEPAGE", start, nbytes)
        zeros = torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=nbytes)
        # torch shares out a fill by its number of elements, so one byte a page would stay on one thread.
        zeros.as_strided((nbytes // mmap.PAGESIZE, _CACHE_LINE), (mmap.PAGESIZE, 1)).fill_(0)
        return zeros.untyped_storage()


def _advise(memory: mmap.mmap, advice: str, start: int, nbytes: int) -> None:
    if hasattr(mmap, advice):
        with contextlib.suppress(OSError):
            memory.madvise(getattr(mmap, advice), start, nbytes)
