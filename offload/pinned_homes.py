"""An accelerator's homes: pinned host memory, which its kernels can reach across the link.

    users      write ─►│                 │ read in place ─►│                   │ read
    outbound           │ copy to home ──►│                 │                   │
    inbound                             land               │ copy to device ──►│
                                                                              land

A storage points at the source of a copy until the move lands. Landing has every stream that uses these
storages wait for the copy, and never the host.
"""

from __future__ import annotations

import collections
import contextlib
import os
import weakref

import torch

from offload.device import Accelerator, Event, Stream
from offload.extents import whole_pages
from offload.homes import Home, Homes, Place, Swap
from offload.link import Link
from offload.store import Store

_Idle = collections.defaultdict[int, list[torch.UntypedStorage]]


class PinnedHomes(Homes):
    copies = True
    tier = "host"

    def __init__(self, device: Accelerator, store: Store, swap: Swap) -> None:
        super().__init__(store, swap)
        self.device = device
        self.outbound, self.inbound = Link(device), Link(device)
        #: In a user's pool, what comes back would split the large segments that activations need whole. But
        #: expandable segments unmap a freed block once its stream is idle, and only users wait for copies.
        self.has_own_pool = device.keeps_freed_blocks()
        self.users: dict[Stream, None] = {}
        #: Slabs that no home has, by size. Gradients come and go at each step, and pinning is slow.
        self.idle: _Idle = collections.defaultdict(list)
        self._space_bytes = 0
        weakref.finalize(self, _unpin_all, device, self.idle, self.pid).atexit = False

    @property
    def space_bytes(self) -> int:
        return self._space_bytes

    def _new_home(self, storage: torch.UntypedStorage) -> Home:
        span = whole_pages(storage.nbytes())
        if not self.all:
            self._wait_for_unknown_users()
        if not self.idle[span]:
            if self._space_bytes + span > self.capacity_bytes:
                self.release_unused()
            self._claim_or_raise(self._space_bytes + span)
            self.idle[span].append(self.device.pin(span))
            self._space_bytes += span
        return PinnedHome(self, storage, self.idle[span].pop())

    def note_stream(self) -> None:
        stream = self.device.current_stream()
        if stream not in self.users:
            self._catch_up(stream)
            self.users[stream] = None

    def release_unused(self) -> None:
        self._space_bytes -= _unpin_all(self.device, self.idle, self.pid)

    def _wait_for_unknown_users(self) -> None:
        # Nobody has been noting streams, and any of them may still be writing.
        self.device.synchronize()

    def _catch_up(self, stream: Stream) -> None:
        # The moves that have landed so far did not hold this one back.
        for link in (self.outbound, self.inbound):
            if link.last_copy is not None:
                stream.wait_on(link.last_copy)


class PinnedHome(Home):
    homes: PinnedHomes

    def __init__(self, homes: PinnedHomes, storage: torch.UntypedStorage, slab: torch.UntypedStorage) -> None:
        self._slab = slab
        self._address = homes.device.alias_of(slab, storage.nbytes()).data_ptr()
        #: For a move: the storage, which must outlive the copy, the memory that it is to get, and the copy.
        self._move: tuple[torch.UntypedStorage, torch.UntypedStorage, Event] | None = None
        super().__init__(homes, storage)

    def send(self) -> None:
        if (storage := self._intact()) is not None and storage.data_ptr() != self._address:
            link = self.homes.outbound
            self._wait_for_writers(link.stream)
            alias = self.homes.device.alias_of(self._slab, self.nbytes)
            self._move = storage, alias, link.start_copy(self._slab, 0, storage, 0, self.nbytes)
            self.homes.sent_bytes += self.nbytes
            self._move_to(Place.LEAVING)

    def fetch(self) -> None:
        """Raises `torch.OutOfMemoryError`, and is then still away."""
        if (storage := self._intact()) is not None and storage.data_ptr() == self._address:
            link, device = self.homes.inbound, self.homes.device
            with device.use_stream(link.stream) if self.homes.has_own_pool else contextlib.nullcontext():
                buffer = device.allocate(self.nbytes)
            self._wait_for_users_of_home(link.stream)
            self._move = storage, buffer, link.start_copy(buffer, 0, self._slab, 0, self.nbytes)
            self.homes.fetched_bytes += self.nbytes
            self._move_to(Place.ARRIVING)

    def land(self) -> None:
        self._end_move(is_wanted=True)

    def use(self, *, writes: bool) -> None:
        self._end_move(is_wanted=self.place is not Place.LEAVING)

    def close(self) -> None:
        self.use(writes=True)
        self.fetch()
        self.land()
        self._end()

    def _end_move(self, *, is_wanted: bool) -> None:
        if self._move is None:
            return
        storage, other, copy = self._move
        self._make_users_wait(copy)
        # Once this is gone the storage is whole where it points, so Ctrl-C can do no harm.
        self._move = None
        if is_wanted and storage.nbytes() == self.nbytes:
            self.homes.swap(storage, other)
        self._move_to(Place.AWAY if storage.data_ptr() == self._address else Place.HERE)

    def _intact(self) -> torch.UntypedStorage | None:
        storage = self.storage()
        return storage if storage is not None and storage.nbytes() == self.nbytes else None

    def _wait_for_writers(self, stream: Stream) -> None:
        # The copy would read bytes that a kernel has yet to write.
        self._follow_users(stream)

    def _wait_for_users_of_home(self, stream: Stream) -> None:
        # A kernel may have yet to write the home in place, or to read the block that the buffer has got.
        self._follow_users(stream)

    def _follow_users(self, stream: Stream) -> None:
        self.homes.note_stream()
        for user in self.homes.users:
            stream.wait_on(user.record())

    def _make_users_wait(self, copy: Event) -> None:
        # They would read memory that is still filling, or reuse a block that is still being copied.
        self.homes.note_stream()
        for user in self.homes.users:
            user.wait_on(copy)

    def _vacate(self) -> None:
        self.homes.idle[self._slab.nbytes()].append(self._slab)


def _wait_for_all_readers(device: Accelerator) -> None:
    # Kernels and copies may still be using the slabs.
    device.synchronize()


def _unpin_all(device: Accelerator, idle: _Idle, pid: int) -> int:
    if pid != os.getpid():
        return 0
    slabs = [alike.pop() for alike in list(idle.values()) for _ in range(len(alike))]
    if slabs:
        _wait_for_all_readers(device)
    for slab in slabs:
        device.unpin(slab)
    return sum(slab.nbytes() for slab in slabs)
