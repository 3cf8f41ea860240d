"""Changes what is behind a range of addresses, which Python's `mmap` cannot. Linux only.

Each change is one system call, so that a reader sees the old pages or the new ones. Failures are `OSError`s.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable

from offload import libc
from offload.spill_file import memory_at

_MAP_FIXED, _MAP_NORESERVE, _MREMAP_TO_FIXED = 0x10, 0x4000, 3
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_HUGE_PAGE = 2 << 20


class Mapper:
    """Knows which ranges write through to a file. A range is named by its first address.

    It cannot see another thread write, nor a write fail. `recomputed` has a native one that does.
    """

    sees_writes = False

    def __init__(self) -> None:
        self._shared: dict[int, tuple[int, int, int]] = {}

    def watch(self, address: int, nbytes: int) -> None:
        """Its bytes are about to be copied. If they are written from now on, it must not be replaced."""

    def unwatch(self, address: int) -> None:
        """This can be repeated."""

    def replace_by_file(self, address: int, nbytes: int, fd: int, offset: int) -> bool:
        _map(address, nbytes, _MAP_FIXED | mmap.MAP_SHARED, fd, offset)
        self._shared[address] = nbytes, fd, offset
        return True

    def replace_by_memory(self, address: int, nbytes: int, source: int) -> bool:
        # In this order, since a signal's handler can raise anywhere, and `page_out` would empty that memory.
        self.detach(address)
        libc.call("mremap", source, nbytes, nbytes, _MREMAP_TO_FIXED, address)
        return True

    def writes_through(self, address: int) -> bool:
        return address in self._shared

    def detach(self, address: int) -> None:
        """It goes on showing the file, but a page that is written becomes ordinary memory."""
        if (found := self._shared.pop(address, None)) is not None:
            nbytes, fd, offset = found
            _map(address, nbytes, _MAP_FIXED | _MAP_NORESERVE | mmap.MAP_PRIVATE, fd, offset)

    def page_out(self, address: int) -> bool:
        """Returns false, and does nothing, unless it writes through."""
        if (found := self._shared.get(address)) is not None:
            _hint(address, found[0], mmap.MADV_DONTNEED)
        return found is not None

    def clear(self, address: int, nbytes: int) -> None:
        """Put ordinary memory there, which takes no room until it is written."""
        self._shared.pop(address, None)
        _map(address, nbytes, _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def move_filled(address: int, nbytes: int, fill: Callable[[int], None], move: Callable[[int], bool]) -> bool:
    """Have `fill` write new memory, and `move` put that at `address`. Both get where the new memory is."""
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
    if not (has_moved := move(start)):
        libc.call("munmap", start, nbytes)
    return has_moved


def page_in(address: int, nbytes: int) -> None:
    with contextlib.suppress(OSError):
        # gVisor lacks it, as does Linux before 5.14.
        if not libc.call_if_supported("madvise", address, nbytes, _MADV_POPULATE_READ):
            bytes(memory_at(address, nbytes)[:: mmap.PAGESIZE])


def is_private(address: int, nbytes: int) -> bool:
    """Whether no file and no other process gets what is written there."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            bounds, permissions, _ = line.split(maxsplit=2)
            low, high = (int(bound, 16) for bound in bounds.split(b"-"))
            if low < address + nbytes and address < high and not permissions.endswith(b"p"):
                return False
    return True


def _map(address: int, nbytes: int, flags: int, fd: int = -1, offset: int = 0) -> int:
    return libc.call("mmap", address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)


def _hint(address: int, nbytes: int, advice: int) -> None:
    with contextlib.suppress(OSError):
        libc.call("madvise", address, nbytes, advice)
