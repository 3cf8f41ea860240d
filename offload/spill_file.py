"""The spill file: unnamed, private, and read and written past the page cache.

Direct I/O moves whole pages at page-aligned addresses, but torch aligns memory to 64 bytes only. So
bytes keep their offset within a page on disk, and only the two ragged ends are copied:

    memory       ....hhhh|mmmmmmmm|mmmmmmmm|tt......
    written      bounce   in place in place bounce
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence

from offload import libc
from offload.directory import StrPath
from offload.extents import PAGE, whole_pages

if sys.platform != "win32":
    import fcntl

#: The most ranges of memory that one `write` takes.
MAX_RANGES = 32
_MAX_CALL_BYTES = 1 << 30  # Linux cuts a call short just under 2 GiB.
_WRITABLE = 0x200  # PyBUF_WRITE

_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def memory_at(address: int, nbytes: int) -> memoryview:
    """A view of raw memory, which the caller keeps alive."""
    view: memoryview = _view_of(address, nbytes, _WRITABLE)
    return view


def span_bytes(address: int, nbytes: int) -> int:
    """The space that a range of memory takes in the file."""
    return whole_pages(address % PAGE + nbytes)


class SpillFile:
    """Every failure is an `OSError`. One thread at a time may read or write."""

    def __init__(self, directory: StrPath) -> None:
        with tempfile.TemporaryFile(dir=directory, prefix="offload-", buffering=0) as file:
            self._fd = os.dup(file.fileno())
        self._bounce = memoryview(mmap.mmap(-1, 2 * MAX_RANGES * PAGE))
        self.is_direct = _set_direct(self._fd, True)
        _open_files.add(self)

    def fileno(self) -> int:
        return self._fd

    def preallocate(self, offset: int, nbytes: int) -> None:
        """Claim blocks now: writes that extend a file are slower, and find a full disk later."""
        if sys.platform == "linux":
            libc.fallocate(self._fd, offset, nbytes)

    def write(self, offset: int, ranges: Sequence[tuple[int, int]]) -> None:
        """Write each (address, nbytes) to its `span_bytes`, one after another from `offset`."""
        buffers: list[memoryview] = []
        for index, (address, nbytes) in enumerate(ranges):
            memory = memory_at(address, nbytes)
            lead = address % PAGE
            head = min(nbytes, -lead % PAGE)
            tail = (nbytes - head) % PAGE
            if head:
                buffers.append(self._bounced(2 * index, lead, memory[:head]))
            if head + tail < nbytes:
                buffers.append(memory[head : nbytes - tail])
            if tail:
                buffers.append(self._bounced(2 * index + 1, 0, memory[nbytes - tail :]))
        self._move(getattr(os, "pwritev", _seek_and_write), buffers, offset)
        if not self.is_direct:
            getattr(os, "fdatasync", os.fsync)(self._fd)  # Only clean pages can be dropped.
            self._drop_cache()

    def read(self, offset: int, ranges: Sequence[tuple[int, int]]) -> None:
        """Fill each page-aligned (address, nbytes), one after another from `offset`."""
        buffers = [memory_at(address, nbytes) for address, nbytes in ranges]
        while True:
            forks_before = _forks["ended"]
            self._move(getattr(os, "preadv", _seek_and_read), buffers, offset)
            # A fork during a direct read can leave the data in the child's copy of a page: see open(2).
            if _forks["begun"] == forks_before:
                break
        if not self.is_direct:
            self._drop_cache()

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with contextlib.suppress(OSError):
                os.close(fd)

    def _bounced(self, slot: int, start: int, data: memoryview) -> memoryview:
        page = self._bounce[slot * PAGE : (slot + 1) * PAGE]
        page[start : start + len(data)] = data
        return page

    def _move(
        self, call: Callable[[int, list[memoryview], int], int], buffers: list[memoryview], offset: int
    ) -> None:
        for group, expected in _calls(buffers):
            try:
                moved = call(self._fd, group, offset)
            except OSError as error:
                if error.errno != errno.EINVAL or not self.is_direct:
                    raise
                # Some file systems take the flag and then refuse the request.
                self.is_direct = _set_direct(self._fd, False)
                moved = call(self._fd, group, offset)
            if moved != expected:
                raise OSError(errno.EIO, f"only {moved} of {expected} bytes were transferred")
            offset += expected

    def _drop_cache(self) -> None:
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_DONTNEED)


def check_disk(directory: StrPath, held_bytes: int, needed_bytes: int) -> None:
    """Raise `OSError` unless a file of `held_bytes` could grow to `needed_bytes`, and be written and read.

    It uses a sparse file of its own, so that no parcel is at stake and no transfer has to make way.
    """
    last_page = needed_bytes - PAGE
    start = min(held_bytes, last_page)
    memory = ctypes.create_string_buffer(2 * PAGE)
    page = [(whole_pages(ctypes.addressof(memory)), PAGE)]
    with contextlib.closing(SpillFile(directory)) as file:
        file.preallocate(start, needed_bytes - start)
        file.write(last_page, page)
        file.read(last_page, page)


def _calls(buffers: list[memoryview]) -> Iterator[tuple[list[memoryview], int]]:
    total = sum(map(len, buffers))
    if total <= _MAX_CALL_BYTES:
        yield buffers, total
        return
    for buffer in buffers:
        for start in range(0, len(buffer), _MAX_CALL_BYTES):
            part = buffer[start : start + _MAX_CALL_BYTES]
            yield [part], len(part)


def _set_direct(fd: int, on: bool) -> bool:
    """Returns whether the page cache is now bypassed."""
    with contextlib.suppress(OSError):
        if hasattr(os, "O_DIRECT"):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_DIRECT if on else flags)
            return on
        if sys.platform == "darwin":
            fcntl.fcntl(fd, fcntl.F_NOCACHE, int(on))
            return on
    return False


def _seek_and_write(fd: int, buffers: list[memoryview], offset: int) -> int:
    os.lseek(fd, offset, os.SEEK_SET)
    return sum(os.write(fd, buffer) for buffer in buffers)


def _seek_and_read(fd: int, buffers: list[memoryview], offset: int) -> int:
    with io.FileIO(fd, closefd=False) as file:
        file.seek(offset)
        return sum(file.readinto(buffer) or 0 for buffer in buffers)


_open_files: weakref.WeakSet[SpillFile] = weakref.WeakSet()
_forks = {"begun": 0, "ended": 0}


def _before_fork() -> None:
    _forks["begun"] += 1


def _after_fork_in_parent() -> None:
    _forks["ended"] += 1


def _after_fork_in_child() -> None:
    _forks.update(begun=0, ended=0)
    # A child that kept a descriptor would keep the file's blocks allocated after the parent has closed it.
    for file in list(_open_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
