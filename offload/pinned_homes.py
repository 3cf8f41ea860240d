"""An accelerator's homes: blocks of the store's pinned memory, which its kernels can reach across the link.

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
from collections.abc import Iterator

import torch

from offload.device import Accelerator, Event, Stream
from offload.errors import suppress_out_of_memory
from offload.extents import whole_pages
from offload.homes import Home, Homes, Place, Swap
from offload.pinned import Block
from offload.staged import StagedRoute
from offload.store import Store


class PinnedHomes(Homes):
    copies = True
    tier = "host"

    def __init__(self, device: Accelerator, store: Store, swap: Swap) -> None:
        super().__init__(store, swap)
        assert isinstance(store._route, StagedRoute)
        self.device, self.route = device, store._route
        #: In a user's pool, what comes back would split the large segments that activations need whole. But
        #: expandable segments unmap a freed block once its stream is idle, and only users wait for copies.
        self.has_fixed_segments = self._uses_own_pool = device.keeps_freed_blocks()
        self.users: dict[Stream, None] = {}
        #: The blocks of homes that have ended, which can happen in a finalizer.
        self.vacated: collections.deque[Block] = collections.deque()
        weakref.finalize(self, _give_back, self.route, self.vacated, self.users, self.pid).atexit = False

    def _new_home(self, storage: torch.UntypedStorage) -> Home:
        span = whole_pages(storage.nbytes())
        if not self.all:
            self._wait_for_unknown_users()
        self.release_unused()
        self._claim_or_raise(self.route.lent_bytes + span)
        return PinnedHome(self, storage, self.route.lend(span))

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        if self._uses_own_pool:
            with suppress_out_of_memory(), self.device.use_stream(self.route.inbound.stream):
                return self.device.allocate(nbytes)
            # The room is in gaps of the user's segments. Each further try would flush the cache.
            self._uses_own_pool = False
        return self.device.allocate(nbytes)

    def begin_phase(self) -> None:
        self._uses_own_pool = self.has_fixed_segments

    def note_stream(self) -> None:
        stream = self.device.current_stream()
        if stream not in self.users:
            self._catch_up(stream)
            self.users[stream] = None
        self.release_unused()

    @contextlib.contextmanager
    def working_on(self, stream: Stream) -> Iterator[None]:
        if list(self.users) == [stream] and stream == self.device.current_stream():
            yield
            return
        with self.device.use_stream(stream):
            self.note_stream()
            yield
            self._order_users_after(stream)

    def release_unused(self) -> None:
        if self.vacated:
            _give_back(self.route, self.vacated, self.users, self.pid)

    def _wait_for_unknown_users(self) -> None:
        # Nobody has been noting streams, and any of them may still be writing.
        self.device.synchronize()

    def _catch_up(self, stream: Stream) -> None:
        # The moves that have landed so far did not hold this one back, nor did kernels that were queued late.
        events = [link.last_copy for link in (self.route.outbound, self.route.inbound)]
        for event in filter(None, (*events, *(user.record() for user in self.users))):
            stream.wait_on(event)

    def _order_users_after(self, stream: Stream) -> None:
        # The program has had them wait for that stream, but before these kernels were on it.
        for user in self.users.keys() - {stream}:
            user.wait_on(stream.record())

    def _order_users_after_each_other(self) -> None:
        # A block is freed with no copy, for one stream to reuse, while another may still be reading it.
        self.note_stream()
        for user in list(self.users):
            self._order_users_after(user)


class PinnedHome(Home):
    homes: PinnedHomes

    def __init__(self, homes: PinnedHomes, storage: torch.UntypedStorage, block: Block) -> None:
        self._block, self._address = block, block.address
        #: For a move: the storage, which must outlive the copy, the memory that it is to get, and the copy.
        self._move: tuple[torch.UntypedStorage, torch.UntypedStorage, Event] | None = None
        super().__init__(homes, storage)

    def send(self, *, is_unchanged: bool = False) -> None:
        storage, (slab, offset, _) = self._intact(), self._block
        if storage is None or storage.data_ptr() == self._address:
            return
        alias = self.homes.device.alias_of(slab, offset, self.nbytes)
        if is_unchanged:
            self.homes._order_users_after_each_other()
            self.homes.swap(storage, alias)
            self._move_to(Place.AWAY)
            return
        link = self.homes.route.outbound
        self._wait_for_writers(link.stream)
        with self.homes.route.lock:
            self._move = storage, alias, link.start_copy(slab, offset, storage, 0, self.nbytes)
        self.homes.sent_bytes += self.nbytes
        self._move_to(Place.LEAVING)

    def fetch(self) -> None:
        """Raises `torch.OutOfMemoryError`, and is then still away."""
        if (storage := self._intact()) is not None and storage.data_ptr() == self._address:
            link, (slab, offset, _) = self.homes.route.inbound, self._block
            buffer = self.homes.allocate(self.nbytes)
            self._wait_for_users_of_home(link.stream)
            with self.homes.route.lock:
                self._move = storage, buffer, link.start_copy(buffer, 0, slab, offset, self.nbytes)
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
        self.homes.vacated.append(self._block)


def _wait_for_last_users(route: StagedRoute, users: dict[Stream, None]) -> None:
    # Kernels may still be using those blocks in place. Whatever gets them next is written by this stream.
    for user in users:
        route.outbound.stream.wait_on(user.record())
    route.outbound.last_copy = route.outbound.stream.record()


def _give_back(
    route: StagedRoute, vacated: collections.deque[Block], users: dict[Stream, None], pid: int
) -> None:
    if vacated and pid == os.getpid():
        blocks = [vacated.popleft() for _ in range(len(vacated))]
        with route.lock:
            _wait_for_last_users(route, users)
            route.take_back(blocks)
