"""Lasting places in a tier, for storages that the program holds and may read at any time.

A parcel's storage is gone until it is reloaded. One with a home never is: while it is away it points at its
home, which the compute device can read and write in place, if slowly.

    HERE ──send──► LEAVING ──land──► AWAY ──fetch──► ARRIVING ──land──► HERE
"""

from __future__ import annotations

import contextlib
import enum
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from offload.device import Stream
from offload.errors import OffloadError
from offload.store import Store

#: Exchanges the memory of two storages of one size, for all the tensors that view them.
Swap = Callable[[torch.UntypedStorage, torch.UntypedStorage], None]


class NotOurs(OffloadError):
    """Something else relies on that memory being what it is."""


class _Turn:
    #: Held around every call, to any homes of the process: two may meet at one storage.
    lock = threading.RLock()


turn = _Turn()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(turn, "lock", threading.RLock()))


class Place(enum.Enum):
    HERE = enum.auto()
    LEAVING = enum.auto()
    AWAY = enum.auto()
    ARRIVING = enum.auto()


#: By `id` of the storage. A home owns memory that its storage points at, so it lives until that is gone.
occupied: dict[int, Home] = {}


class Home(ABC):
    #: Whether its storage is one that a program keeps from step to step, and does not make anew.
    is_lasting = False
    #: Whether it is unlikely ever to be written.
    is_frozen = False

    def __init__(self, homes: Homes, storage: torch.UntypedStorage) -> None:
        self.homes, self.nbytes = homes, storage.nbytes()
        self.place, self._key = Place.HERE, id(storage)
        self.storage = weakref.ref(storage, self._on_death)
        homes.all[self], occupied[self._key] = None, self
        homes.used_bytes += self.nbytes

    @property
    def is_open(self) -> bool:
        """Nothing but `close` may be called once it is not. Other homes close it to take its storage."""
        return self in self.homes.all

    @abstractmethod
    def send(self, *, is_unchanged: bool = False) -> None:
        """Start moving it home, where its bytes are already if it `is_unchanged`.

        After an `OffloadError` it is still here.
        """

    @abstractmethod
    def fetch(self) -> None:
        """Start bringing it back, ahead of `use`."""

    def land(self) -> None:  # noqa: B027
        """End a move, as far as later work on the device can tell."""

    @abstractmethod
    def use(self, *, writes: bool) -> None:
        """A kernel is about to get it."""

    @abstractmethod
    def close(self) -> None:
        """Bring it back for good."""

    @abstractmethod
    def _vacate(self) -> None:
        """The storage no longer points at anything of the home's. This can be called in a finalizer."""

    def _move_to(self, place: Place) -> None:
        self.homes.away_bytes += self.nbytes * ((place is Place.AWAY) - (self.place is Place.AWAY))
        self.place = place

    def _end(self) -> None:
        if self.is_open:
            del self.homes.all[self]
            self._move_to(Place.HERE)
            self.homes.used_bytes -= self.nbytes
            self._vacate()
        if occupied.get(self._key) is self:
            del occupied[self._key]

    def _on_death(self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self.homes.pid == os.getpid():
            self._end()


class Homes(ABC):
    """One device's. Calls may come from any thread that holds `turn.lock`."""

    #: Whether a storage has to be copied to take room on the device. If not, any read of it does that.
    copies: bool
    #: Whether the device's allocator can give back only whole segments.
    has_fixed_segments = False
    #: The argument of `MemoryBudget` that gives them space.
    tier: str

    def __init__(self, store: Store, swap: Swap) -> None:
        """They take their space from `store`'s first tier."""
        self.swap, self.pid = swap, os.getpid()
        self._store, self._claimed_bytes = store, 0
        self.all: dict[Home, None] = {}
        self.used_bytes = self.away_bytes = 0
        #: Totals so far.
        self.sent_bytes = self.fetched_bytes = 0

    @property
    def capacity_bytes(self) -> int:
        return self._claimed_bytes + self._store._unused_bytes

    @property
    def failure(self) -> str | None:
        """Why the tier has less capacity than its limit."""
        return self._store.failure

    def claim(self, space_bytes: int) -> None:
        """Keep that much of the tier's limit from the store, as far as that has not used it."""
        if space_bytes > self._claimed_bytes:
            self._claimed_bytes += self._store._set_aside(space_bytes - self._claimed_bytes)

    def _claim_or_raise(self, space_bytes: int) -> None:
        self.claim(space_bytes)
        if space_bytes > self._claimed_bytes:
            raise OffloadError(f"the budget's {self.tier} is used up")

    def take(self, storage: torch.UntypedStorage) -> Home:
        """Raises `OffloadError` if there is no space, or `NotOurs`, with the storage whole."""
        if (earlier := occupied.get(id(storage))) is not None:
            earlier.close()
        return self._new_home(storage)

    @abstractmethod
    def _new_home(self, storage: torch.UntypedStorage) -> Home: ...

    def reserve(self, space_bytes: int) -> None:  # noqa: B027
        """Have the system commit that much now, if others could take it later. Raises `OffloadError`."""

    def begin_phase(self) -> None:  # noqa: B027
        """What was learned about the device's free memory may no longer hold."""

    def note_stream(self) -> None:  # noqa: B027
        """The calling thread is about to use storages that have homes, or may get them."""

    def working_on(self, stream: Stream) -> contextlib.AbstractContextManager[None]:
        """Around kernels that belong on `stream`, and that the program takes to have been queued long ago."""
        return contextlib.nullcontext()

    def sweep(self) -> None:  # noqa: B027
        """Free the room that reads of storages that are away have taken."""

    @property
    def sweeping_bytes(self) -> int:
        """The room that `sweep` takes for a moment."""
        return 0

    def check(self, *, flushes: bool = False) -> None:  # noqa: B027
        """Raise `OffloadError` if the tier may have lost bytes. After one that `flushes`, it cannot."""

    def release_unused(self) -> None:  # noqa: B027
        """Give back the space that no home has."""

    def recount(self) -> None:
        """Ctrl-C can come between a move and its count."""
        homes = list(self.all)
        self.used_bytes = sum(home.nbytes for home in homes)
        self.away_bytes = sum(home.nbytes for home in homes if home.place is Place.AWAY)
