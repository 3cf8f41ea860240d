"""The CPU's homes: ranges of a file, mapped over the storage's own memory.

    memory   ....hhhh|mmmmmmmm|mmmmmmmm|tt......      the ragged ends share pages, and stay in RAM
    file             |mmmmmmmm|mmmmmmmm|

The address never changes, so a kernel that has taken it, or NumPy, reads on undisturbed. Reads go through the
mapping. A write would too, but the file system takes twenty times longer over that than over `pwrite`, and
has no way to report a failure. So a storage that is about to be written becomes ordinary memory again.
"""

from __future__ import annotations

import contextlib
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
from offload.homes import Home, Homes, Place, Swap, occupied
from offload.store import Store
from offload.torch_private import storage_at

_OWNERS = "_offload_owners"


class MappedHomes(Homes):
    copies = False
    tier = "disk"

    def __init__(self, device: CpuDevice, store: Store, swap: Swap, directory: StrPath | None) -> None:
        super().__init__(store, swap)
        self.device, self._directory = device, directory
        self._file: HomeFile | None = None

    @property
    def space_bytes(self) -> int:
        return 0 if self._file is None else self._file.nbytes

    def _new_home(self, storage: torch.UntypedStorage) -> Home:
        start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
        span = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
        file = self._file_of(span)
        offset = file.take(span)
        try:
            self.reserve(offset + span)
        except OffloadError:
            file.give_back(offset, span)
            raise
        return MappedHome(self, storage, start, span, file, offset)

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

    def sweep(self) -> None:
        for home in list(self.all):
            # While the storage is held, its addresses cannot become someone else's.
            if home.place is Place.AWAY and (_held := home.storage()) is not None:
                home.send()

    def check(self) -> None:
        if self.all and self._file is not None:
            try:
                self._file.check()
            except OSError as error:
                raise OffloadError(f"the disk under {self._directory} has failed a write: {error}") from None


class MappedHome(Home):
    homes: MappedHomes

    def __init__(
        self,
        homes: MappedHomes,
        storage: torch.UntypedStorage,
        address: int,
        span: int,
        file: HomeFile,
        offset: int,
    ) -> None:
        self._range, self._file, self._offset = (address, span), file, offset
        self._is_mapped = self._is_read_ahead = False
        #: Whether NumPy or a loaded file may still show this memory when the storage is gone.
        self._is_borrowed = not storage.resizable()
        self._owner: torch.UntypedStorage | None = None
        super().__init__(homes, storage)
        # The memory must not go back to malloc with a file behind it, as `resize_` would have it. So another
        # storage comes to own it. The first holds that, so that no interruption can leave it dangling.
        owner = storage_at(storage.data_ptr(), storage.device, storage.nbytes())
        vars(storage).setdefault(_OWNERS, []).append(owner)
        homes.swap(storage, owner)
        self._owner = owner

    def send(self) -> None:
        if self._is_mapped:
            pages.page_out(*self._range)
        else:
            try:
                self._file.write(self._offset, *self._range)
                with self._mapped_if_interrupted():
                    self._map()
            except OSError as error:
                raise OffloadError(f"a write to the disk failed: {error}") from None
            self.homes.sent_bytes += self.nbytes
        self._move_to(Place.AWAY)

    def fetch(self) -> None:
        if not self._is_read_ahead:
            self._is_read_ahead = True
            self._file.read_ahead(self._offset, self._range[1])

    def use(self, *, writes: bool) -> None:
        was_away, self._is_read_ahead = self.place is Place.AWAY, False
        self._move_to(Place.HERE)
        if was_away:
            self.homes.fetched_bytes += self.nbytes
            self.homes.device.make_way(self.nbytes)
        if writes and self._is_mapped:
            # If that fails, the write goes through the mapping.
            with contextlib.suppress(OffloadError):
                self._unmap()
        if was_away and self._is_mapped:
            pages.page_in(*self._range)

    def close(self) -> None:
        storage = self.storage()
        self._move_to(Place.HERE)
        if self._is_mapped:
            self._unmap()
        owner, self._owner = self._owner, None
        if storage is not None and owner is not None:
            if storage.data_ptr() == owner.data_ptr():
                self.homes.swap(storage, owner)
            vars(storage)[_OWNERS].remove(owner)
        self._end()

    def stop_writing_through(self) -> None:
        if self._is_mapped:
            self._is_mapped = False
            pages.map_file(*self._range, self._file.fd, self._offset, writes_through=False)

    def _map(self) -> None:
        pages.map_file(*self._range, self._file.fd, self._offset)
        self._is_mapped = True

    def _unmap(self) -> None:
        pages.page_out(*self._range)
        try:
            with self._mapped_if_interrupted():
                pages.map_filled(
                    *self._range, lambda address: self._file.read(self._offset, address, self._range[1])
                )
                self._is_mapped = False
        except OSError as error:
            raise OffloadError(f"a read from the disk failed: {error}") from None

    @contextlib.contextmanager
    def _mapped_if_interrupted(self) -> Iterator[None]:
        """A signal's handler can raise anywhere. The file has the same bytes, so it is the safe choice."""
        try:
            yield
        except BaseException:
            self._map()
            raise

    def _vacate(self) -> None:
        if self._is_mapped and self._is_borrowed and self.is_lasting:
            # A whole model may be dying, for which there is no room. It keeps its part of the file instead.
            self.stop_writing_through()
        else:
            if self._is_mapped and self._is_borrowed:
                self._unmap()
            elif self._is_mapped:
                pages.map_zeros(*self._range)
            self._file.give_back(self._offset, self._range[1])
        self._owner = None


def _stop_writing_through_in_child() -> None:
    for home in list(occupied.values()):
        if isinstance(home, MappedHome):
            home.stop_writing_through()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_writing_through_in_child)
