"""Changes what is behind a range of addresses, which Python's `mmap` cannot. Linux only.

Each change is one system call, so that a reader sees the old pages or the new ones. Failures are `OSError`s.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from typing import Protocol

from offload import libc
from offload.spill_file import memory_at

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_HUGE_PAGE = 2 << 20
# In the highest byte of an entry of `/proc/self/pagemap`.
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20


class Mapper(Protocol):
    """Knows which ranges write through to a file. A range is named by its first address.

    It has to see other threads write, and writes fail, which takes signal handlers. So it is not in Python.
    """

    def watch(self, address: int, nbytes: int) -> None:
        """Its bytes are about to be copied. If they are written from now on, it must not be replaced."""

    def unwatch(self, address: int) -> None:
        """This can be repeated."""

    def replace_by_file(self, address: int, nbytes: int, fd: int, offset: int) -> bool: ...

    def replace_by_memory(self, address: int, nbytes: int, source: int) -> bool: ...

    def writes_through(self, address: int) -> bool: ...

    def detach(self, address: int) -> None:
        """It goes on showing the file, but a page that is written becomes ordinary memory."""

    def page_out(self, address: int) -> bool:
        """Returns false, and does nothing, unless it writes through."""

    def discard(self, address: int, nbytes: int) -> bool:
        """Drop the pages of a watched range, unless it has been written."""

    def clear(self, address: int, nbytes: int) -> None:
        """Put ordinary memory there, which takes no room until it is written."""


def move_filled(address: int, nbytes: int, fill: Callable[[int], None], move: Callable[[int], bool]) -> bool:
    """Have `fill` write new memory, and `move` put that at `address`. Both get where the new memory is."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    spare = libc.call("mmap", 0, nbytes + _HUGE_PAGE, protection, flags, -1, 0)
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
    if not (has_moved := move(start)):
        libc.call("munmap", start, nbytes)
    return has_moved


def page_in(address: int, nbytes: int, *, is_own: bool = False) -> None:
    """Memory that `is_own`, and not a file's, becomes resident only when it is written."""
    address, nbytes = _whole_pages_in(address, nbytes)
    advice = _MADV_POPULATE_WRITE if is_own else _MADV_POPULATE_READ
    with contextlib.suppress(OSError):
        # gVisor lacks it, as does Linux before 5.14.
        if nbytes and not libc.call_if_supported("madvise", address, nbytes, advice):
            bytes(memory_at(address, nbytes)[:: mmap.PAGESIZE])


def absent_bytes(address: int, nbytes: int) -> int:
    """How much has never been touched, or has been dropped. 0 if the system does not tell."""
    flags = _flags_of(*_whole_pages_in(address, nbytes)) or b""
    return mmap.PAGESIZE * sum(flags.count(each) for each in set(flags) if not each & (_PRESENT | _SWAPPED))


def is_unwritten(address: int, nbytes: int) -> bool:
    """Whether its pages would come back the same if they were dropped: they are a file's, or untouched."""
    # Ordinary memory shows at its first page.
    for length in (min(mmap.PAGESIZE, nbytes), nbytes):
        flags = _flags_of(address, length)
        if flags is None or any(map(_is_private_copy, set(flags))):
            return False
    return True


def release_if_unwritten(address: int, nbytes: int) -> None:
    """Nothing else may be writing there."""
    address, nbytes = _whole_pages_in(address, nbytes)
    if nbytes and is_unwritten(address, nbytes):
        _hint(address, nbytes, mmap.MADV_DONTNEED)


def _is_private_copy(flags: int) -> bool:
    return bool(flags & (_PRESENT | _SWAPPED) and not flags & _OF_FILE)


def _whole_pages_in(address: int, nbytes: int) -> tuple[int, int]:
    start = address + -address % mmap.PAGESIZE
    return start, max(address + nbytes - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE


def _flags_of(address: int, nbytes: int) -> bytes | None:
    """A byte for each page."""
    return _read_flags(address, nbytes) if _has_true_flags() else None


def _read_flags(address: int, nbytes: int) -> bytes | None:
    count = nbytes // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as entries:
        found = os.pread(entries.fileno(), 8 * count, address // mmap.PAGESIZE * 8)
        if len(found) == 8 * count:
            return found[7 if sys.byteorder == "little" else 0 :: 8]
    return None


@functools.cache
def _has_true_flags() -> bool:
    """A sandbox that answered with zeros would have all memory pass for untouched."""
    written = ctypes.create_string_buffer(b"x" * mmap.PAGESIZE)
    return any(map(_is_private_copy, _read_flags(ctypes.addressof(written), mmap.PAGESIZE) or b""))


def is_private(address: int, nbytes: int) -> bool:
    """Whether no file and no other process gets what is written there."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            bounds, permissions, _ = line.split(maxsplit=2)
            low, high = (int(bound, 16) for bound in bounds.split(b"-"))
            if low < address + nbytes and address < high and not permissions.endswith(b"p"):
                return False
    return True


def _hint(address: int, nbytes: int, advice: int) -> None:
    with contextlib.suppress(OSError):
        libc.call("madvise", address, nbytes, advice)
