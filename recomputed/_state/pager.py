"""Decides which state is on the device. It measures the free room, and keeps no budget of its own.

    total = the rest + state that is here + what has to stay free

Whatever it decides, each storage can be read: see `offload/homes.py`. So a decision can cost time or room,
and never bytes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from offload import Device, OffloadError
from offload.device import Accelerator
from offload.homes import Homes, Place, occupied
from recomputed import _compat
from recomputed._state.inventory import Entry, Inventory, Key, Kind
from recomputed._state.order import Order

# What a thread's last two ops were given stays, since their kernels may be running, or yet to be launched.
_RECENT_USES = 2
# A home is given up when its storage has stayed on the device for this many steps.
_IDLE_STEPS = 3
_MOST_RECORDED_USES = 200_000
_CLEAN_BYTES = 2 << 20
_CACHE_SHARE = 1 / 8


class _Shared:
    #: One for all pagers, since two may meet at one storage.
    lock = threading.RLock()


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_shared, "lock", threading.RLock()))


class Pager:
    def __init__(
        self,
        device: Device,
        homes: Homes,
        inventory: Inventory,
        taken_bytes: Callable[[], int],
        before_new_home: Callable[[], None],
    ) -> None:
        """`taken_bytes` says how much of `total` is in use now, or has to stay free."""
        self.device, self.homes, self.inventory = device, homes, inventory
        self._taken_bytes, self._before_new_home = taken_bytes, before_new_home
        self.total_bytes = 0
        #: How far ahead of use state comes back, and how much room is cleared ahead of need.
        self.ahead_bytes = 0
        self.order = Order()
        #: The uses so far, and the room that the rest needed at each.
        self.keys: list[Key] = []
        self.need_bytes: list[int] = []
        #: Why no more homes can be had, until someone clears it.
        self.failure: str | None = None
        #: Whether every op on a storage is reported to `use`.
        self.hears_uses = False
        #: Whether the plan has too little room for all the weights when backward begins.
        self.weights_have_to_leave = False
        self._clock = self._steps = self._clean_bytes = self._cached_bytes = 0
        #: By thread.
        self._recent: dict[int, list[Collection[Entry]]] = {}
        self._moving: dict[Entry, None] = {}
        self._is_working = False

    @contextlib.contextmanager
    def working(self) -> Iterator[bool]:
        """Around every call. False in a finalizer or an op that interrupts one, and in a forked child."""
        if self.homes.pid != os.getpid():
            yield False
            return
        with _shared.lock:
            was_working = self._is_working
            try:
                self._is_working = True
                yield not was_working
            finally:
                self._is_working = was_working

    # Figures

    @property
    def rest_bytes(self) -> int:
        return self.device.used_bytes() - self.here_bytes

    @property
    def here_bytes(self) -> int:
        return self.inventory.nbytes - self.homes.away_bytes

    @property
    def movable_bytes(self) -> int:
        """How much of the state could be away."""
        return (
            self.homes.used_bytes if self.failure else min(self.inventory.nbytes, self.homes.capacity_bytes)
        )

    @property
    def least_bytes(self) -> int:
        """How much of it has to be on the device at once. An accelerator can update a parameter in place."""
        inventory = self.inventory
        return (
            inventory.largest_bytes
            if self.homes.copies
            else inventory.largest_update_bytes(with_temporaries=False)
        )

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self._taken_bytes()

    def gradient_bytes_here(self) -> int:
        return sum(
            entry.nbytes
            for entry in self.inventory.entries()
            if entry.kind is Kind.GRADIENT and entry.place is not Place.AWAY
        )

    # Uses

    def follow(self, order: Order) -> None:
        self.land()
        self.order, self.keys, self.need_bytes = order, [], []
        order.restart()
        self.let_go()

    def use(
        self,
        entries: Sequence[Entry],
        written: Collection[Entry] = (),
        extra_bytes: int = 0,
        *,
        is_list: bool = False,
    ) -> None:
        """A kernel is about to get these, and to allocate `extra_bytes`. No weight leaves for a list."""
        self.homes.note_stream()
        self._clock += 1
        thread = threading.get_ident()
        self._recent[thread] = [*self._recent.get(thread, ()), entries][-_RECENT_USES:]
        self._see_to_cache()
        free_bytes = self.free_bytes
        need_bytes = self.total_bytes - free_bytes - self.here_bytes
        for entry in entries:
            entry.used_at = self._clock
            if self.keys[-1:] != [entry.key]:
                self.order.advance(entry.key)
                if len(self.keys) < _MOST_RECORDED_USES:
                    self.keys.append(entry.key)
                    self.need_bytes.append(need_bytes)
        # On a CPU the room can be had at once, when an allocation asks for it.
        if self.homes.copies:
            extra_bytes = max(extra_bytes, self.order.bytes_until_next - need_bytes)
        ahead = self._upcoming()
        away = [entry for entry in entries if entry.place is Place.AWAY]
        free_bytes -= extra_bytes
        if self.homes.copies:
            # All copies start now, and each fetch waits only for those that make its own room.
            self._send_ahead(sum(entry.nbytes for entry in away) - free_bytes, ahead)
        free_up = functools.partial(self._free_up, takes_weights=False) if is_list else self._free_up_anyhow
        free_bytes += free_up(-free_bytes, ahead)
        for entry in away:
            free_bytes += free_up(entry.nbytes - free_bytes, ahead)
            # With no room, a kernel does better to read it in place than to pass the budget.
            if not self.homes.copies or (entry.nbytes <= free_bytes and self._fetch(entry)):
                free_bytes -= entry.nbytes
        for entry in entries:
            if entry.home is not None:
                self._moving.pop(entry, None)
                entry.home.use(writes=entry in written)
        self._look_ahead(ahead, free_bytes, max(self.order.most_bytes_to_come - need_bytes - extra_bytes, 0))

    def note_usage(self, nbytes: int) -> None:
        if self.need_bytes:
            self._see_to_cache()
            self.need_bytes[-1] = max(self.need_bytes[-1], nbytes - self.here_bytes)

    def expose_gradients(self, entries: Sequence[Entry]) -> None:
        """Code that cannot be seen into has got these. Its backward may add to their gradients."""
        for entry in entries:
            gradient = self.inventory.by_key.get((Kind.GRADIENT, *entry.key[1:]))
            if gradient is not None:
                gradient.is_exposed = True
                if gradient in self._moving:
                    self._land(gradient)

    def let_go(self) -> None:
        """This thread's kernels have been launched, as have those of any thread that Python does not know."""
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        self._recent = {thread: uses for thread, uses in self._recent.items() if thread in others}

    def _see_to_cache(self) -> None:
        """Small tensors would be cut from the blocks that logits leave, and keep the rest from anyone."""
        device = self.device
        if isinstance(device, Accelerator):
            before, self._cached_bytes = self._cached_bytes, device.take_sampled_peak() - device.used_bytes()
            if self._cached_bytes - before > self.total_bytes * _CACHE_SHARE:
                device.empty_cache()
                self._cached_bytes = 0

    def _upcoming(self) -> dict[Entry, None]:
        found: dict[Entry, None] = {}
        nbytes, by_key = 0, self.inventory.by_key
        for key in self.order.upcoming():
            if (entry := by_key.get(key)) is not None and entry not in found:
                if nbytes >= self.ahead_bytes:
                    break
                found[entry] = None
                nbytes += entry.nbytes
        return found

    def _look_ahead(self, ahead: Collection[Entry], free_bytes: int, growth_bytes: int) -> None:
        for entry in ahead:
            if (
                entry.home is None
                or entry.place is not Place.AWAY
                or (entry.is_exposed and self.homes.copies)
            ):
                continue
            if not self.homes.copies:
                entry.home.fetch()
                continue
            free_bytes += self._free_up(
                entry.nbytes - free_bytes, ahead, takes_weights=self.weights_have_to_leave
            )
            if entry.nbytes > free_bytes or not self._fetch(entry):
                break
            free_bytes -= entry.nbytes
        if self.homes.copies:
            # A copy that starts only when its room is needed holds the kernels up.
            self._send_ahead(self.ahead_bytes + growth_bytes - free_bytes, ahead)

    def _send_ahead(self, nbytes: int, spared: Collection[Entry]) -> None:
        leaving_bytes = sum(entry.nbytes for entry in self._moving if entry.place is Place.LEAVING)
        for entry in self._send(nbytes - leaving_bytes, spared, takes_weights=self.weights_have_to_leave):
            # A write that is not heard of would be lost on the way.
            if entry.is_exposed:
                self._land(entry)

    def _fetch(self, entry: Entry) -> bool:
        assert entry.home is not None
        with contextlib.suppress(torch.OutOfMemoryError), self.device.capped(self.total_bytes):
            self._moving[entry] = None
            entry.home.fetch()
        return entry.place is Place.ARRIVING

    # Making room

    def shed(self, nbytes: int) -> int:
        """Free that much, as far as that can be done. Return how much."""
        return self._free_up_anyhow(nbytes, self._upcoming()) if nbytes > 0 else 0

    def _free_up_anyhow(self, nbytes: int, spared: Collection[Entry]) -> int:
        freed_bytes = self._free_up(nbytes, spared)
        if freed_bytes < nbytes and spared:
            self.land()
            freed_bytes += self._free_up(nbytes - freed_bytes, ())
        return freed_bytes

    def clean(self) -> None:
        """If the rest of the process has grown, that may be freed memory, or reads of what is away."""
        if self.homes.copies:
            return
        if (rest_bytes := self.rest_bytes) > self._clean_bytes + _CLEAN_BYTES:
            self.homes.sweep()
            self.device.trim()
            self._clean_bytes = rest_bytes = self.rest_bytes
        self._clean_bytes = min(self._clean_bytes, rest_bytes)

    def land(self) -> None:
        for entry in list(self._moving):
            self._land(entry)

    def _land(self, entry: Entry) -> None:
        if entry.home is not None:
            entry.home.land()
        del self._moving[entry]

    def _free_up(self, nbytes: int, spared: Collection[Entry], *, takes_weights: bool = True) -> int:
        if nbytes <= 0:
            return 0
        leaving = [entry for entry in self._moving if entry.place is Place.LEAVING]
        leaving += self._send(
            nbytes - sum(entry.nbytes for entry in leaving), spared, takes_weights=takes_weights
        )
        freed_bytes = 0
        for entry in leaving:
            if freed_bytes < nbytes or entry.is_exposed:
                self._land(entry)
                freed_bytes += entry.nbytes * (entry.place is Place.AWAY)
        return freed_bytes

    def _send(self, nbytes: int, spared: Collection[Entry], *, takes_weights: bool) -> list[Entry]:
        """Start moving that much away. `takes_weights` is whether a weight that has no home may get one."""
        if nbytes <= 0:
            return []
        kept = {*spared, *(entry for uses in self._recent.values() for use in uses for entry in use)}
        here = [
            entry for entry in self.inventory.entries() if entry.place is Place.HERE and entry not in kept
        ]
        here.sort(key=self._turn_to_leave)
        sent = []
        for entry in here:
            may_go = takes_weights or entry.kind is not Kind.WEIGHT or entry.home is not None
            if nbytes > 0 and may_go and self.is_idle(entry) and self._send_one(entry):
                sent.append(entry)
                nbytes -= entry.nbytes
        return sent

    def _turn_to_leave(self, entry: Entry) -> tuple[float, ...]:
        """Optimizer state, then gradients, then weights, and of each kind what is needed last."""
        # Weights that have to go at the turn anyway may as well go before gradients, which soon die.
        is_due = entry.kind is Kind.WEIGHT and entry.home is not None and self.weights_have_to_leave
        rank = Kind.GRADIENT - 0.5 if is_due and not self.order.is_to_come(entry.key) else entry.kind
        # The same ones go each time, or all would come to have homes.
        return rank, entry.home is None, -self.order.distance(entry.key), entry.used_at

    def _send_one(self, entry: Entry) -> bool:
        storage = entry.storage()
        if storage is None or storage.nbytes() != entry.nbytes or (self.failure and entry.home is None):
            return False
        try:
            if entry.home is None:
                self._before_new_home()
                entry.last_home = self.homes.take(storage)
                entry.last_home.is_lasting = entry.kind is Kind.WEIGHT
            self._moving[entry], entry.sent_at = None, self._steps
            assert entry.home is not None
            entry.home.send()
        except (OffloadError, torch.OutOfMemoryError) as error:
            self.failure = str(error)
        return entry.place is not Place.HERE

    def is_idle(self, entry: Entry) -> bool:
        """A collective holds the gradient that it works on, or another view of its storage."""
        if entry.kind is not Kind.GRADIENT or not entry.may_be_busy:
            return True
        tensor = entry.tensor()
        is_idle = tensor is not None and _compat.is_only_a_gradient(tensor)
        entry.may_be_busy = not (is_idle and self.hears_uses)
        return is_idle

    # Homes

    def count_step(self) -> None:
        self._steps += 1
        for entry in self.inventory.entries():
            if entry.place is Place.HERE and self._steps - entry.sent_at > _IDLE_STEPS:
                self.bring_back(entry)
        if not self.homes.all:
            self.homes.release_unused()

    def take_over(self) -> None:
        """Storages may still live in the homes of an earlier pager. They move here one at a time."""
        for entry in self.inventory.entries():
            earlier = occupied.get(id(entry.storage()))
            if earlier is not None and earlier is not entry.home:
                self.shed(entry.nbytes - self.free_bytes)
                with contextlib.suppress(torch.OutOfMemoryError, OffloadError):
                    earlier.close()

    def bring_back(self, entry: Entry) -> None:
        """For good, if there is room."""
        if entry.home is not None:
            with contextlib.suppress(torch.OutOfMemoryError, OffloadError):
                entry.home.close()
