"""Moves bytes through the store, and accounts for it. A failure is noted here, and is not raised."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from offload import Event, OffloadError, Parcel, Store, Stream, Transfer
from recomputed._graph.log import ValueInfo
from recomputed._memory.stats import Stats, profiler_label


class Transfers:
    def __init__(self, store: Store, stats: Stats) -> None:
        self._store = store
        self._stats = stats
        #: Why the tiers are out of use for the rest of this step. An exception would keep the graph alive.
        self.fault: str | None = None
        self._unsent: set[int] = set()

    def start_offload(
        self, info: ValueInfo, storage: torch.UntypedStorage, after: Sequence[Event] = ()
    ) -> Parcel | None:
        try:
            with profiler_label("offload", info):
                return self._store.start_offload(storage, after)
        except OffloadError as error:
            self.fault = str(error)
            return None

    def start_reload(self, info: ValueInfo, parcel: Parcel, priority: int) -> Transfer | None:
        try:
            with profiler_label("reload", info):
                return self._store.start_reload(parcel, priority)
        except OffloadError as error:
            self.fault = str(error)
            return None

    def cancel(self, transfer: Transfer, streams: Sequence[Stream], info: ValueInfo | None) -> None:
        """`info` is that of an offload's value, and `None` for a reload."""
        transfer.cancel(streams)
        if transfer.failed and info is not None:
            self._unsent.add(info.index)

    @property
    def failed_offloads(self) -> set[int]:
        """By info. With a tier that works, an offload that backward overtakes is no failure."""
        return self._unsent if self.fault or self._store.failure else set()

    def finish_offload(self, transfer: Transfer, streams: Sequence[Stream]) -> bool:
        # The copy reads the source, and the pool that gets it back may be another stream's.
        if not self._finish(transfer, streams):
            return False
        self._stats.add_span("offload", transfer.started_at, transfer.finished_at)
        return True

    def finish_reload(self, transfer: Transfer, *, ahead: bool) -> bool:
        # The program's other streams join this one before they read.
        if not self._finish(transfer, ()):
            return False
        self._stats.add_span("reload", transfer.started_at, transfer.finished_at)
        self._stats.count_restored("reload", transfer.storage.nbytes(), ahead=ahead)
        return True

    def _finish(self, transfer: Transfer, streams: Sequence[Stream]) -> bool:
        try:
            with contextlib.nullcontext() if transfer.done() else self._stats.timing("stall"):
                transfer.wait(streams)
        except OffloadError as error:
            self.fault = str(error)
            return False
        return True
