"""Changes what is behind a range of addresses, which Python's `mmap` cannot. Linux only.

Each change is one system call, so that a reader sees the old pages or the new ones. Failures are `OSError`s.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from typing import Any

_MAP_FIXED, _MREMAP_TO_FIXED, _MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 0x10, 3, 22, 23
_HUGE_PAGE = 2 << 20
_SYNC_FILE_RANGE_WAIT_BEFORE = 1
_ADDRESS, _SIZE, _INT, _OFFSET = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64
_SIGNATURES = {
    "mmap": (ctypes.c_ssize_t, _ADDRESS, _SIZE, _INT, _INT, _INT, _OFFSET),
    "mremap": (ctypes.c_ssize_t, _ADDRESS, _SIZE, _SIZE, _INT, _ADDRESS),
    "munmap": (_INT, _ADDRESS, _SIZE),
    "madvise": (_INT, _ADDRESS, _SIZE, _INT),
    "sync_file_range": (_INT, _INT, _OFFSET, _OFFSET, _INT),
}


@functools.cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(*_SIGNATURES[name], use_errno=True)((name, ctypes.CDLL(None)))


def _call(name: str, *args: int) -> int:
    result: int = _function(name)(*args)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _map(address: int, nbytes: int, flags: int, fd: int = -1, offset: int = 0) -> int:
    return _call("mmap", address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)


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
        _call("munmap", spare, start - spare)
    _call("munmap", start + nbytes, spare + _HUGE_PAGE - start)
    try:
        _hint(start, nbytes, mmap.MADV_HUGEPAGE)
        _hint(start, nbytes, _MADV_POPULATE_WRITE)
        fill(start)
    except BaseException:
        _call("munmap", start, nbytes)
        raise
    _call("mremap", start, nbytes, nbytes, _MREMAP_TO_FIXED, address)


def page_in(address: int, nbytes: int) -> None:
    _hint(address, nbytes, _MADV_POPULATE_READ)


def page_out(address: int, nbytes: int) -> None:
    """Only for a file that is mapped to write through. Any other memory would be lost."""
    _hint(address, nbytes, mmap.MADV_DONTNEED)


def _hint(address: int, nbytes: int, advice: int) -> None:
    _function("madvise")(address, nbytes, advice)


def raise_failed_writeback(fd: int) -> None:
    """Raise if the system has failed to write any of the file's cached pages. It starts no write."""
    _call("sync_file_range", fd, 0, 1, _SYNC_FILE_RANGE_WAIT_BEFORE)
