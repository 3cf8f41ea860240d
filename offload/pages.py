"""Changes what is behind a range of addresses, which Python's `mmap` cannot. Linux only.

Each change is one system call, so that a reader sees the old pages or the new ones. Failures are `OSError`s.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable

from offload import libc
from offload.spill_file import memory_at

_MAP_FIXED, _MREMAP_TO_FIXED, _MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 0x10, 3, 22, 23
_HUGE_PAGE = 2 << 20


def _map(address: int, nbytes: int, flags: int, fd: int = -1, offset: int = 0) -> int:
    return libc.call("mmap", address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)


def map_file(address: int, nbytes: int, fd: int, offset: int, *, writes_through: bool = True) -> None:
    _map(address, nbytes, _MAP_FIXED | (mmap.MAP_SHARED if writes_through else mmap.MAP_PRIVATE), fd, offset)


def map_zeros(address: int, nbytes: int) -> None:
    _map(address, nbytes, _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def map_filled(address: int, nbytes: int, fill: Callable[[int], None]) -> None:
    """Put ordinary memory there, once `fill` has written it at the other address that it is given."""
    spare = _map(0, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # Huge pages move whole only between addresses that are aligned alike.
    start = spare + (address - spare) % _HUGE_PAGE
    if start > spare:
        libc.call("munmap", spare, start - spare)
    libc.call("munmap", start + nbytes, spare + _HUGE_PAGE - start)
    try:
        _hint(start, nbytes, mmap.MADV_HUGEPAGE)
        _hint(start, nbytes, _MADV_POPULATE_WRITE)
        fill(start)
    except BaseException:
        libc.call("munmap", start, nbytes)
        raise
    libc.call("mremap", start, nbytes, nbytes, _MREMAP_TO_FIXED, address)


def page_in(address: int, nbytes: int) -> None:
    with contextlib.suppress(OSError):
        # gVisor lacks it, as does Linux before 5.14.
        if not libc.call_if_supported("madvise", address, nbytes, _MADV_POPULATE_READ):
            bytes(memory_at(address, nbytes)[:: mmap.PAGESIZE])


def page_out(address: int, nbytes: int) -> None:
    """Only for a file that is mapped to write through. Any other memory would be lost."""
    _hint(address, nbytes, mmap.MADV_DONTNEED)


def _hint(address: int, nbytes: int, advice: int) -> None:
    with contextlib.suppress(OSError):
        libc.call("madvise", address, nbytes, advice)
