"""Moves one step's bytes through the store, and prices that. A failure is noted here, and is not raised."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch

from offload import Event, OffloadError, Parcel, Store, Stream, Transfer
from recomputed._memory.stats import Stats, profiler_label
from recomputed._memory.streams import Streams
from recomputed._plan.trace import Link

# What a round trip adds to a step, whatever its size. That is host time, most of which an accelerator's
# kernels hide, as they hide their own launches.
_TRIP_SECONDS, _ACCELERATOR_TRIP_SECONDS = 5e-4, 1e-4
# On a CPU each wake-up of the transfer thread takes a core from the kernels, so transfers go in batches.
_BATCH_SECONDS, _BATCH_SHARE = 0.01, 1 / 3


def _trip_seconds(store: Store) -> float:
    return _ACCELERATOR_TRIP_SECONDS if store.device.is_accelerator else _TRIP_SECONDS


def link_of(store: Store) -> Link | None:
    if not store.capacity_bytes:
        return None
    return Link(
        store.bytes_per_second, store.capacity_bytes, store.busy_seconds_per_byte, _trip_seconds(store)
    )


class Transfers:
    def __init__(self, store: Store, streams: Streams, stats: Stats, limit_bytes: int) -> None:
        self._store, self._streams, self._stats = store, streams, stats
        self.has_tier = store.capacity_bytes > 0
        wire_bytes = 0 if store.device.is_accelerator else store.bytes_per_second * _BATCH_SECONDS
        self.batch_bytes = int(min(wire_bytes, limit_bytes * _BATCH_SHARE))
        self.batch = store.batch
        #: Why the tiers are out of use for the rest of this step. An exception would keep the graph alive.
        self.fault: str | None = None
        #: Whether the tiers have taken less than they were asked to.
        self.fell_short = False
        self._unsent: set[int] = set()

    @property
    def failure(self) -> str | None:
        return self.fault or self._store.failure

    @property
    def failed_offloads(self) -> set[int]:
        """By info. With a tier that works, an offload that backward overtakes is no failure."""
        return self._unsent if self.failure else set()

    def note_failure(self) -> None:
        """A tier can fail while no transfer does."""
        self.fell_short |= self._store.failure is not None

    # Prices, in seconds for each byte

    def can_take(self, nbytes: int) -> bool:
        if self.fault is not None or not self._store.capacity_bytes:
            return False
        has_room = self._store.has_room(nbytes)
        self.fell_short |= not has_room
        return has_room

    def wire_price(self, nbytes: int) -> float:
        return 1 / self._store.bytes_per_second + _trip_seconds(self._store) / max(nbytes, 1)

    def price(self, nbytes: int, is_in_tier: bool, is_hidden: bool) -> float:
        """`is_hidden` is for a transfer that nothing waits for."""
        if not (is_in_tier or self.can_take(nbytes)):
            return math.inf
        store = self._store
        seconds = _trip_seconds(store) + (0 if is_in_tier else store.seconds_to_prepare(nbytes))
        return (store.busy_seconds_per_byte if is_hidden else 1 / store.bytes_per_second) + seconds / max(
            nbytes, 1
        )

    # Moves

    def start_offload(
        self, scope: str | None, storage: torch.UntypedStorage, after: Sequence[Event]
    ) -> Parcel | None:
        try:
            with profiler_label("offload", scope):
                return self._store.start_offload(storage, after)
        except OffloadError as error:
            self.fault = str(error)
            return None

    def start_reload(self, scope: str | None, parcel: Parcel, priority: int) -> Transfer | None:
        try:
            with profiler_label("reload", scope):
                return self._store.start_reload(parcel, priority)
        except OffloadError as error:
            self.fault = str(error)
            return None

    def cancel(self, transfer: Transfer, index: int | None) -> None:
        """`index` is that of an offload's info, and `None` for a reload."""
        transfer.cancel(self._streams.everyone())
        if transfer.failed and index is not None:
            self._unsent.add(index)

    def finish_offload(self, transfer: Transfer) -> bool:
        # The copy reads the source, and the pool that gets it back may be another stream's.
        if has_ended_well := self._finish(transfer, self._streams.everyone()):
            self._stats.add_span("offload", transfer.started_at, transfer.finished_at)
        return has_ended_well

    def finish_reload(self, transfer: Transfer) -> bool:
        # The program's other streams join this one before they read.
        if has_ended_well := self._finish(transfer, ()):
            self._stats.add_span("reload", transfer.started_at, transfer.finished_at)
        return has_ended_well

    def _finish(self, transfer: Transfer, streams: Sequence[Stream]) -> bool:
        try:
            with contextlib.nullcontext() if transfer.done() else self._stats.timing("stall"):
                transfer.wait(streams)
        except OffloadError as error:
            self.fault = str(error)
            return False
        return True
