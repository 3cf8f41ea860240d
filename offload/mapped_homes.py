"""The CPU's homes: ranges of a file, mapped over the storage's own memory.

    memory   ....hhhh|mmmmmmmm|mmmmmmmm|tt......      the ragged ends share pages, and stay in RAM
    file             |mmmmmmmm|mmmmmmmm|

The address never changes, so a kernel that has taken it, or NumPy, reads on undisturbed. Reads go through the
mapping. A write would too, but the file system takes twenty times longer over that than over `pwrite`. So a
storage that is about to be written becomes ordinary memory again.

Memory that has never been written is just dropped: it comes back from the user's checkpoint, or as zeros.

A forked child has to keep the bytes of that moment. So at a fork every range is detached: it still shows the
file, but no longer writes to it. That file is never written again, and the system frees it with its last
mapping. The parent sends each storage to a new file, as if it were ordinary memory. Only frozen weights
stay behind, if they are most of the old one.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator

import torch

from offload import pages
from offload.cpu import CpuDevice
from offload.directory import StrPath, default_directory
from offload.errors import OffloadError
from offload.home_file import HomeFile
from offload.homes import Home, Homes, NotOurs, Place, Swap, turn
from offload.store import Store
from offload.torch_private import storage_at

_OWNERS = "_offload_owners"


class MappedHomes(Homes):
    copies = False
    tier = "disk"
    all: dict[MappedHome, None]  # type: ignore[assignment]

    def __init__(
        self, device: CpuDevice, store: Store, swap: Swap, mapper: pages.Mapper, directory: StrPath | None
    ) -> None:
        super().__init__(store, swap)
        self.device, self.mapper, self._directory = device, mapper, directory
        self._file: HomeFile | None = None
        self._sealed: set[HomeFile] = set()

    def _new_home(self, storage: torch.UntypedStorage) -> Home:
        start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
        span = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if _has_home(start, span):
            raise NotOurs("another storage on that memory has a home")
        # A storage that can be resized has memory of its own, from torch's allocator.
        is_borrowed = not storage.resizable()
        if is_borrowed and sys.platform == "linux" and not pages.is_private(start, span):
            raise NotOurs("that memory is shared with a file or with another process")
        return MappedHome(self, storage, start, span, is_borrowed)

    def take_space(self, span: int) -> tuple[HomeFile, int]:
        file = self._file_of(span)
        offset = file.take(span)
        try:
            self._file_of(offset + span)
        except OffloadError:
            file.give_back(offset, span)
            raise
        return file, offset

    def reserve(self, space_bytes: int) -> None:
        if space_bytes > 0:
            self._file_of(space_bytes)

    def _file_of(self, least_bytes: int) -> HomeFile:
        self._claim_or_raise(least_bytes)
        if sys.platform != "linux":
            raise OffloadError("on a CPU they can only be moved under Linux")
        self._directory = self._directory or default_directory()
        try:
            file = self._file = self._file or HomeFile(self._directory)
            if least_bytes > file.nbytes:
                file.grow_to(least_bytes)
        except OSError as error:
            raise OffloadError(
                f"could not reserve {least_bytes} bytes in {self._directory}: {error}"
            ) from None
        return file

    def seal(self) -> None:
        """Leave the file as it is now, for good."""
        file, self._file = self._file, None
        if file is not None:
            file.is_sealed = True
            frozen_bytes = sum(home.nbytes for home in list(self.all) if home.is_frozen and home.file is file)
            file.is_mostly_frozen = 2 * frozen_bytes > file.nbytes
            self._sealed.add(file)
            for home in list(self.all):
                home.leave_sealed_file()

    def sweep(self) -> None:
        for home in list(self.all):
            # While the storage is held, its addresses cannot become someone else's.
            if home.place is Place.AWAY and (_held := home.storage()) is not None:
                with contextlib.suppress(OffloadError):
                    home.send()

    @property
    def sweeping_bytes(self) -> int:
        away = (home for home in list(self.all) if home.place is Place.AWAY)
        return max((home.nbytes for home in away if not home.writes_through), default=0)

    def check(self, *, flushes: bool = False) -> None:
        try:
            for file in filter(None, (*self._sealed, self._file) if self.all else ()):
                if flushes:
                    file.flush()
                file.check()
        except OSError as error:
            raise OffloadError(f"the disk under {self._directory} has failed a write: {error}") from None
        if self._sealed:
            self._sealed &= {home.file for home in list(self.all)}


class MappedHome(Home):
    homes: MappedHomes

    def __init__(
        self, homes: MappedHomes, storage: torch.UntypedStorage, address: int, span: int, is_borrowed: bool
    ) -> None:
        self._address, self._span, self._mapper = address, span, homes.mapper
        self.file: HomeFile | None
        self.file, self._offset = homes.take_space(span)
        #: Whether a file may be behind its memory. It errs to true, since a handler can raise anywhere.
        self._is_mapped = self._is_read_ahead = False
        #: Whether NumPy or a loaded file may still show this memory when the storage is gone.
        self._is_borrowed = is_borrowed
        self._owner: torch.UntypedStorage | None = None
        super().__init__(homes, storage)
        bisect.insort(_ranges, (address, address + span, id(self), self))
        # The memory must not go back to malloc with a file behind it, as `resize_` would have it. So another
        # storage comes to own it. The first holds that, so that no interruption can leave it dangling.
        owner = storage_at(storage.data_ptr(), storage.device, storage.nbytes())
        vars(storage).setdefault(_OWNERS, []).append(owner)
        homes.swap(storage, owner)
        self._owner = owner

    @property
    def writes_through(self) -> bool:
        return self._mapper.writes_through(self._address)

    def send(self, *, is_unchanged: bool = False) -> None:
        """It stays if another thread writes it meanwhile. The system itself knows whether it is unchanged."""
        if self._mapper.page_out(self._address) or self._discard():
            self._move_to(Place.AWAY)
            return
        self._move_to(Place.HERE)
        file, offset = self.file, self._offset
        if file is None or file.is_sealed:
            file, offset = self.homes.take_space(self._span)
        has_moved = False
        try:
            with self._watched("a write to the disk failed"):
                file.write(offset, self._address, self._span)
                was_mapped, self._is_mapped = self._is_mapped, True
                has_moved = self._mapper.replace_by_file(self._address, self._span, file.fd, offset)
                self._is_mapped = has_moved or was_mapped
        finally:
            self.file, self._offset = file, offset
            if file.is_sealed:  # A signal's handler has forked.
                self.leave_sealed_file()
        if has_moved:
            self.homes.sent_bytes += self.nbytes
            self._move_to(Place.AWAY)

    def _discard(self) -> bool:
        """A weight that still shows its checkpoint, or a sealed file, needs no copy."""
        address, span = self._address, self._span
        is_in_the_way = self._is_mapped and self.file is not None and not self.file.is_mostly_frozen
        if is_in_the_way or not pages.is_unwritten(address, span):
            return False
        with self._watched("its memory could not be protected"):
            return pages.is_unwritten(address, span) and self._mapper.discard(address, span)

    def fetch(self) -> None:
        if not self._is_read_ahead and self.file is not None:
            self._is_read_ahead = True
            self.file.read_ahead(self._offset, self._span)

    def use(self, *, writes: bool) -> None:
        was_away, self._is_read_ahead = self.place is Place.AWAY, False
        self._move_to(Place.HERE)
        if was_away:
            self.homes.fetched_bytes += self.nbytes
            self.homes.device.make_way(self.nbytes)
        # One that is detached takes writes as ordinary memory does, and a copy would need its room twice.
        if writes and self.writes_through:
            # If that fails, the write goes through the mapping.
            with contextlib.suppress(OffloadError):
                self._unmap()
        elif was_away:
            pages.page_in(self._address, self._span)

    def close(self) -> None:
        storage = self.storage()
        self._move_to(Place.HERE)
        if self._is_mapped:
            self.homes.device.make_way(self.nbytes)
            self._unmap()
        owner, self._owner = self._owner, None
        if storage is not None and owner is not None:
            if storage.data_ptr() == owner.data_ptr():
                self.homes.swap(storage, owner)
            vars(storage)[_OWNERS].remove(owner)
        self._end()

    def leave_sealed_file(self) -> None:
        self._mapper.detach(self._address)
        if not self._is_mapped:
            self.file = None

    def _unmap(self) -> None:
        address, span = self._address, self._span

        def fill(spare: int) -> None:
            if self._mapper.page_out(address) and self.file is not None:
                self.file.read(self._offset, spare, span)
            else:
                ctypes.memmove(spare, address, span)

        self._mapper.page_out(address)
        with self._watched("a read from the disk failed"):
            move = functools.partial(self._mapper.replace_by_memory, address, span)
            if not pages.move_filled(address, span, fill, move):
                raise OffloadError("another thread is writing it")
        self._is_mapped = False

    @contextlib.contextmanager
    def _watched(self, failure: str) -> Iterator[None]:
        try:
            try:
                self._mapper.watch(self._address, self._span)
                yield
            finally:
                self._mapper.unwatch(self._address)
        except OSError as error:
            raise OffloadError(f"{failure}: {error}") from None

    def _vacate(self) -> None:
        with contextlib.suppress(ValueError):
            _ranges.remove((self._address, self._address + self._span, id(self), self))
        self._mapper.unwatch(self._address)
        if self._is_mapped and not self._is_borrowed:
            self._mapper.clear(self._address, self._span)
            self._is_mapped = False
        elif self._is_mapped and not self.is_lasting:
            with contextlib.suppress(OffloadError):
                self._unmap()
        elif self._is_borrowed and not self._is_mapped:
            # Other tensors may keep its checkpoint mapped.
            pages.release_if_unwritten(self._address, self._span)
        if self._is_mapped:
            # A whole model may be dying, for which there is no room. It keeps its part of the file instead.
            self._mapper.detach(self._address)
        elif self.file is not None:
            self.file.give_back(self._offset, self._span)
        self._owner = self.file = None


#: Those of all homes, in order: start, end, a number that settles a tie, and the home.
_ranges: list[tuple[int, int, int, MappedHome]] = []


def _has_home(address: int, span: int) -> bool:
    """Whether any part of that memory has one."""
    ranges = _ranges.copy()  # A home can end at any allocation.
    for index in reversed(range(bisect.bisect(ranges, (address + span,)))):
        _, end, _, home = ranges[index]
        if home.is_open:
            return end > address
    return False


def _before_fork() -> None:
    turn.lock.acquire()
    for homes in {home.homes for *_, home in _ranges.copy()}:
        homes.seal()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: turn.lock.release())
