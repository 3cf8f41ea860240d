"""Picks which state leaves the device, and keeps track of the moves that are under way."""

from __future__ import annotations

import collections
import heapq
import itertools
import threading
from collections.abc import Callable, Collection, Sequence

from offload import OffloadError
from offload.errors import is_out_of_memory, suppress_out_of_memory
from offload.homes import Homes, NotOurs, Place
from recomputed import _compat
from recomputed._state import aliases
from recomputed._state.inventory import NO_KEY, Entry, Inventory, Kind
from recomputed._state.order import Order

# What a thread's last two ops were given stays, since their kernels may be running, or yet to be launched.
_RECENT_USES = 2
# So do the last storages whose pointers it has taken, for a kernel that is no op.
_RECENT_POINTERS = 32
# A home is given up when its storage has stayed on the device for this many steps.
_IDLE_STEPS = 3

_serials = itertools.count()


class Mover:
    def __init__(self, homes: Homes, inventory: Inventory, before_new_home: Callable[[], None]) -> None:
        self._homes, self._inventory, self._before_new_home = homes, inventory, before_new_home
        self.order = Order()
        #: Why no more homes can be had, until someone clears it.
        self.failure: str | None = None
        #: Whether every op on a storage is heard of.
        self.hears_uses = False
        #: Whether every write is, too: the process has no code that could reach a tensor in another way.
        self.hears_writes = False
        #: Whether the plan has too little room for all the weights when backward begins.
        self.weights_have_to_leave = False
        self._clock = self._steps = 0
        #: By thread.
        self._recent: dict[int, list[Collection[Entry]]] = {}
        self._pointed_at: collections.deque[Entry] = collections.deque(maxlen=_RECENT_POINTERS)
        #: Weights and state that a collective may be working on, until the optimizer's step or the phase
        #: ends.
        self.in_collectives: set[Entry] = set()
        #: An entry of fewer bytes leaves last, since its trips would cost more in calls than they free.
        self.small_bytes = 0
        self._moving: dict[Entry, None] = {}
        #: Those of them that are on their way out, oldest first.
        self._leaving: dict[Entry, None] = {}
        self._leaving_bytes = 0
        #: A heap of those that may be here, by rank. An item is stale once its entry has another rank.
        self._ranking: list[tuple[tuple[float, ...], Entry]] = []

    def follow(self, order: Order) -> None:
        self.land()
        self.let_go()
        self.forget_pointers()
        self.in_collectives.clear()
        self.order = order
        order.restart()
        self._ranking.clear()
        self._inventory.unranked.update(dict.fromkeys(self._inventory.entries()))

    # What has to stay

    def hold(self, entries: Sequence[Entry]) -> None:
        self._clock += 1
        thread = threading.get_ident()
        self._recent[thread] = [*self._recent.get(thread, ()), entries][-_RECENT_USES:]
        for entry in entries:
            entry.used_at = self._clock

    def hold_for_pointer(self, entry: Entry) -> None:
        """It stays where it is, here or away, until the next op."""
        self._land(entry)
        self._pointed_at.append(entry)

    def stop_trusting(self) -> None:
        self.hears_writes = False
        for entry in self._inventory.entries():
            entry.is_unchanged = False

    def forget_pointers(self) -> None:
        self._pointed_at.clear()

    @property
    def held(self) -> set[Entry]:
        return {
            *self._pointed_at,
            *self.in_collectives,
            *(entry for uses in self._recent.values() for use in uses for entry in use),
        }

    def let_go(self) -> None:
        """This thread's kernels have been launched, as have those of any thread that Python does not know."""
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        self._recent = {thread: uses for thread, uses in self._recent.items() if thread in others}

    def is_idle(self, entry: Entry) -> bool:
        """A collective holds the gradient that it works on, or another view of its storage."""
        if entry.kind is not Kind.GRADIENT or not entry.may_be_busy:
            return True
        tensor = self._inventory.gradient_on(entry)
        is_idle = tensor is not None and _compat.is_only_a_gradient(tensor)
        entry.may_be_busy = not (is_idle and self.hears_uses)
        return is_idle

    def expose_gradients(self, entries: Sequence[Entry]) -> None:
        """Opaque code has got these. Its backward may add to their gradients, which a move would lose."""
        for entry in entries:
            gradient = self._inventory.by_key.get((Kind.GRADIENT, *entry.key[1:]))
            if gradient is not None:
                gradient.is_exposed = True
                self._land(gradient)

    # Leaving. Those that return a number give the bytes that they have freed.

    def free_up_anyhow(self, nbytes: int, spared: Collection[Entry]) -> int:
        freed_bytes = self.free_up(nbytes, spared, takes_weights=True)
        if freed_bytes < nbytes and spared:
            self.land()
            freed_bytes += self.free_up(nbytes - freed_bytes, (), takes_weights=True)
        return freed_bytes

    def free_up(self, nbytes: int, spared: Collection[Entry], *, takes_weights: bool) -> int:
        """`takes_weights` is whether a weight that has no home may get one."""
        freed_bytes = self._send_more(nbytes, spared, takes_weights)
        while freed_bytes < nbytes and self._leaving:
            self._land(entry := next(iter(self._leaving)))
            freed_bytes += entry.nbytes * (entry.place is Place.AWAY)
        return freed_bytes

    def send_ahead(self, nbytes: int, spared: Collection[Entry], needed_from: int = 0) -> None:
        """A copy that starts only when its room is needed holds the kernels up.

        Nothing goes that is used before the position at which the room is `needed_from`.
        """
        if self._homes.copies and nbytes > 0:
            self._send_more(nbytes, spared, self.weights_have_to_leave, needed_from)

    def _send_more(
        self, nbytes: int, spared: Collection[Entry], takes_weights: bool, needed_from: int = 0
    ) -> int:
        """Until that much is gone, or on its way. Some is gone at once, as all is on a CPU."""
        freed_bytes = 0
        if nbytes <= self._leaving_bytes:
            return freed_bytes
        kept, stayed = {*spared, *self.held}, []
        self._update_ranking()
        while self._ranking and freed_bytes + self._leaving_bytes < nbytes:
            rank, entry = self._ranking[0]
            is_candidate = rank is entry.rank and entry.place is Place.HERE
            is_new_weight = entry.kind is Kind.WEIGHT and entry.home is None and not takes_weights
            if is_candidate and entry not in kept and (is_new_weight or -rank[2] < needed_from):
                break
            heapq.heappop(self._ranking)
            if is_candidate and entry not in kept and self.is_idle(entry) and self._send(entry):
                freed_bytes += entry.nbytes * (entry.place is Place.AWAY)
            elif is_candidate:
                stayed.append((rank, entry))
        for item in stayed:
            heapq.heappush(self._ranking, item)
        return freed_bytes

    def _update_ranking(self) -> None:
        if len(self._ranking) > 4 * len(self._inventory.by_address):
            self._ranking = sorted(item for item in self._ranking if item[0] is item[1].rank)
        unranked = self._inventory.unranked
        while unranked:
            entry, _ = unranked.popitem()
            if entry.place is Place.HERE:
                entry.rank = *self._turn_to_leave(entry), next(_serials)
                heapq.heappush(self._ranking, (entry.rank, entry))

    def _turn_to_leave(self, entry: Entry) -> tuple[float, ...]:
        """Optimizer state, then gradients, then weights, and of each kind what is needed last."""
        # Weights that have to go at the turn anyway may as well go before gradients, which soon die.
        is_due = entry.kind is Kind.WEIGHT and entry.home is not None and self.weights_have_to_leave
        rank = Kind.GRADIENT - 0.5 if is_due and not self.order.is_to_come(entry.key) else entry.kind
        if entry.kind is Kind.GRADIENT and entry.is_temporary and entry.key[2] >= 0:
            rank = Kind.WEIGHT + 0.5  # It dies with the update that is waiting for it.
        # What an op has just made is likely to be used, and freed, at once.
        position = 0 if entry.key == NO_KEY else self.order.position(entry.key)
        # The same ones go each time, or all would come to have homes.
        return (
            rank + len(Kind) * (entry.nbytes < self.small_bytes),
            entry.home is None,
            -position,
            entry.used_at,
        )

    def send_now(self, entry: Entry) -> None:
        self._send(entry)
        self._land(entry)

    def _send(self, entry: Entry) -> bool:
        storage, home = entry.storage(), entry.home
        if storage is None or storage.nbytes() != entry.nbytes or (self.failure and home is None):
            return False
        try:
            if home is None:
                self._before_new_home()
                entry.last_home = home = self._homes.take(storage)
                home.is_lasting = entry.kind is Kind.WEIGHT and not entry.is_temporary
                home.is_frozen, entry.is_unchanged = entry.is_frozen, False
            self._moving[entry], entry.sent_at = None, self._steps
            home.send(is_unchanged=entry.is_unchanged and not entry.is_exposed)
            entry.is_unchanged = self.hears_writes
        except NotOurs:
            aliases.keep(storage)
            self._inventory.remove([entry])
        except RuntimeError as error:
            if not (isinstance(error, OffloadError) or is_out_of_memory(error)):
                raise
            self.failure = str(error)
        if entry.place is not Place.LEAVING or entry.is_exposed or not self.hears_uses:
            self._land(entry)
        else:
            self._leaving[entry] = None
            self._leaving_bytes += entry.nbytes
        return entry.place is not Place.HERE

    # Coming back

    def fetch(self, entry: Entry) -> bool:
        assert entry.home is not None
        with suppress_out_of_memory():
            self._moving[entry] = None
            entry.home.fetch()
            entry.is_unchanged = self.hears_writes
        return entry.place is Place.ARRIVING

    def hand_out(self, entry: Entry, *, writes: bool) -> None:
        if entry.home is not None:
            entry.is_unchanged &= not writes
            entry.home.use(writes=writes)
        self._note_still(entry)

    def land(self) -> None:
        for entry in list(self._moving):
            self._land(entry)
        # Ctrl-C can come between a move and its count.
        self._leaving, self._leaving_bytes = {}, 0

    def _land(self, entry: Entry) -> None:
        if entry.home is not None:
            entry.home.land()
        self._note_still(entry)

    def _note_still(self, entry: Entry) -> None:
        self._moving.pop(entry, None)
        if entry in self._leaving:
            del self._leaving[entry]
            self._leaving_bytes -= entry.nbytes
        if entry.rank is not None and entry.place is Place.HERE:
            self._inventory.unranked[entry] = None

    def count_step(self) -> None:
        self._steps += 1
        for entry in self._inventory.entries():
            # A frozen weight would have to be written again.
            is_idle = self._steps - entry.sent_at > _IDLE_STEPS and not entry.is_frozen
            if is_idle and entry.place is Place.HERE:
                self.bring_back(entry)
        if not self._homes.all:
            self._homes.release_unused()

    def bring_back(self, entry: Entry) -> None:
        """For good, if there is room."""
        if entry.home is not None:
            with suppress_out_of_memory(OffloadError):
                entry.home.close()
        self._note_still(entry)
