"""Keeps a selective context's results in pinned memory, where there is no scheduler to do that."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import threading
import weakref

import torch

import offload
from offload import OffloadError, Parcel, Store, Transfer
from offload.host_memory import available_host_bytes
from recomputed import _compat
from recomputed._memory.geometry import Geometry

# How many results come back before they are asked for.
_AHEAD = 4


class Offloaded:
    """It leaves the device once the program has let go of it, since until then it may still be written."""

    def __init__(self, tensor: torch.Tensor, mover: _Mover) -> None:
        self._geometry, self._mover = Geometry.of(tensor), mover
        self.storage: torch.UntypedStorage | None = tensor.untyped_storage()
        self.stream = mover.store.device.current_stream()
        self.parcel: Parcel | None = None
        self.reload: Transfer | None = None
        mover.add(self)

    def load(self) -> torch.Tensor:
        with self._mover.lock, _compat.unobserved():
            return self._geometry.on(self._mover.fetch(self) if self.storage is None else self.storage)

    def is_dropped(self) -> bool:
        return False

    def __del__(self) -> None:
        if self.reload is not None:
            self.reload.cancel()


class _Mover:
    def __init__(self, device: offload.Device) -> None:
        # Pinned memory cannot be swapped out, and data loaders need RAM too.
        self.store = Store(device, host_bytes=available_host_bytes() // 2)
        self.lock = threading.RLock()
        self._here: weakref.WeakKeyDictionary[Offloaded, None] = weakref.WeakKeyDictionary()
        #: Those that backward has yet to ask for, oldest first.
        self._away: weakref.WeakKeyDictionary[Offloaded, None] = weakref.WeakKeyDictionary()
        self._leaving: collections.deque[tuple[Transfer, offload.Stream]] = collections.deque()

    def add(self, result: Offloaded) -> None:
        with self.lock:
            self._finish_offloads(most=_AHEAD)
            for each in list(self._here):
                if each.storage is not None and _compat.is_sole_owner(each.storage):
                    self._send(each, each.storage)
            self._here[result] = None

    def _send(self, result: Offloaded, storage: torch.UntypedStorage) -> None:
        del self._here[result]
        with contextlib.suppress(OffloadError):  # It then stays on the device.
            result.parcel = self.store.start_offload(storage, [result.stream.record()])
            result.storage, self._away[result] = None, None
            self._leaving.append((result.parcel.transfer, result.stream))

    def _finish_offloads(self, most: int) -> None:
        """A transfer holds its source until the stream that owns that waits for the copy."""
        while self._leaving and (len(self._leaving) > most or self._leaving[0][0].done()):
            transfer, stream = self._leaving.popleft()
            transfer.wait([stream])

    def fetch(self, result: Offloaded) -> torch.UntypedStorage:
        self._finish_offloads(most=0)
        self._away.pop(result, None)
        for each in (result, *itertools.islice(reversed(list(self._away)), _AHEAD)):
            assert each.parcel is not None
            each.reload = each.reload or self.store.start_reload(each.parcel)
        reload, result.reload = result.reload, None
        assert reload is not None
        reload.wait()
        return reload.storage


@functools.cache
def _mover_for(device: offload.Device, pid: int) -> _Mover:
    return _Mover(device)


def offload_result(tensor: torch.Tensor) -> Offloaded | None:
    """`None` unless it is on an accelerator."""
    device = offload.device_for(tensor.device)
    return Offloaded(tensor, _mover_for(device, os.getpid())) if device and device.is_accelerator else None
