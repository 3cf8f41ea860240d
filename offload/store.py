"""The store: the tiers below one compute device, behind one object."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Self

import torch

from offload.backoff import Backoff
from offload.device import Accelerator, Device, Event
from offload.direct import DirectRoute
from offload.directory import StrPath, check_directory
from offload.disk_tier import DiskTier
from offload.errors import OffloadError
from offload.extents import whole_pages
from offload.route import Route
from offload.service import on_service_thread
from offload.staged import StagedRoute
from offload.torch_private import profiler_label
from offload.transfer import Parcel, Transfer


class Store:
    """Keeps storages' bytes outside `device`: in pinned host memory if it is an accelerator, then on disk.

    It takes no thread, file or pinned byte until first use, and gives them back when closed or dropped.
    Calls may come from any thread, one at a time.

    Args:
        host_bytes: The most memory to pin. Unused when `device` is the CPU.
        disk_bytes: The most that the spill file may grow to.
        disk_dir: Where the spill file goes. By default, a temporary directory that is not in RAM.
        disk_bandwidth: The most bytes a second to write, and to read.
    """

    def __init__(
        self,
        device: Device,
        *,
        host_bytes: int = 0,
        disk_bytes: int = 0,
        disk_dir: StrPath | None = None,
        disk_bandwidth: float | None = None,
    ) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"device must be what offload.device_for returns, not {device!r}")
        _check_size("host_bytes", host_bytes)
        _check_size("disk_bytes", disk_bytes)
        if disk_bandwidth is not None and not 0 < disk_bandwidth <= math.inf:
            raise ValueError(f"disk_bandwidth must be positive or None, not {disk_bandwidth!r}")
        if disk_dir is not None and disk_bytes:
            try:
                check_directory(disk_dir)
            except ValueError as error:
                raise ValueError(f"disk_dir: {error}") from None
        self.device = device
        self._pid = os.getpid()
        self._disk = DiskTier(disk_bytes, disk_dir, disk_bandwidth)
        self._route: Route = (
            StagedRoute(device, host_bytes, self._disk)
            if isinstance(device, Accelerator)
            else DirectRoute(device, self._disk)
        )
        self._backoff = Backoff()
        self._close = weakref.finalize(self, _close_route, self._route, self._pid)
        self._close.atexit = False

    @property
    def capacity_bytes(self) -> int:
        """What the working tiers hold when full. Each parcel takes whole pages of it."""
        return self._route.capacity_bytes if self._is_usable else 0

    @property
    def bytes_per_second(self) -> float:
        """The slower direction of the slowest link in use: a guess at first, then as measured."""
        return self._route.bytes_per_second if self._is_usable else self._disk.bytes_per_second

    @property
    def busy_seconds_per_byte(self) -> float:
        """The compute time that a round trip takes away from training."""
        return self._route.busy_seconds_per_byte

    @property
    def disk_bytes_written(self) -> int:
        """The total so far."""
        return self._disk.written_bytes

    @property
    def pinned_bytes(self) -> int:
        return self._route.pinned_bytes

    @property
    def failure(self) -> str | None:
        """Why a tier has shrunk or stopped, until it recovers. It can fail while no transfer does."""
        return self._route.failure

    def retry_failed_tiers(self) -> None:
        """Call this once a step. A failed tier is tested, ever more rarely, and used again if it passes."""
        if self._is_usable and self._backoff.is_due(has_failure=self.failure is not None):
            self._route.retry()

    def release_unused_memory(self) -> None:
        """Call this once a step. Pinned memory that the last few steps have done without is unpinned."""
        if self._is_usable:
            self._route.release_unused_memory()

    @property
    def _unused_bytes(self) -> int:
        """The part of the first tier's limit that is not in use, and has never been part of the file."""
        return self._route.unused_bytes if self._is_usable else 0

    def _set_aside(self, nbytes: int) -> int:
        """Give up that much of it for good, or all of it. Return how much."""
        nbytes = min(whole_pages(nbytes), self._unused_bytes)
        self._route.set_aside(nbytes)
        return nbytes

    def seconds_to_prepare(self, nbytes: int) -> float:
        """A guess at how long `start_offload` would block the host now, to pin more memory."""
        return self._route.seconds_to_prepare(nbytes)

    def has_room(self, nbytes: int) -> bool:
        """Whether `start_offload` would find space for `nbytes` now."""
        return self._is_usable and self._route.has_room(nbytes)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        """On the CPU, transfers started inside reach the disk together, and neighbours share a request."""
        is_direct = isinstance(self._route, DirectRoute) and self._is_usable
        return self._disk.gathering() if is_direct else contextlib.nullcontext()

    def start_offload(self, storage: torch.UntypedStorage, after: Sequence[Event] = ()) -> Parcel:
        """Start copying `storage` out, after the current stream's work so far and after `after`.

        Do not write to it or resize it until `parcel.transfer` has been waited for.

        Raises:
            OffloadError: There is no room, or memory could not be pinned, or the file could not be made.
        """
        self._check_usable()
        if not isinstance(storage, torch.UntypedStorage):
            raise TypeError(f"expected tensor.untyped_storage(), not {type(storage).__name__}")
        if storage.device != self.device.torch_device:
            raise ValueError(
                f"the storage is on {storage.device}, but the store serves {self.device.torch_device}"
            )
        with profiler_label("offload::start_offload"):
            return self._route.start_offload(storage, after)

    def start_reload(self, parcel: Parcel, priority: float = 0) -> Transfer:
        """Start copying `parcel` into a new buffer, `transfer.storage`. The disk serves low priorities first.

        The parcel stays in the store, and its offload need not have finished.
        """
        self._check_usable()
        with profiler_label("offload::start_reload"):
            return self._route.start_reload(parcel, float(priority))

    def close(self) -> None:
        """Fail the queued transfers, wait for the running ones, and release everything."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def _is_usable(self) -> bool:
        return self._close.alive and self._pid == os.getpid()

    def _check_usable(self) -> None:
        if self._pid != os.getpid():
            raise OffloadError("this store belongs to the parent process: make a new one after a fork")
        if not self._close.alive:
            raise OffloadError("this store is closed")


def _check_size(name: str, nbytes: int) -> None:
    if isinstance(nbytes, bool) or not isinstance(nbytes, int):
        raise TypeError(f"{name} must be an int, not {nbytes!r}")
    if nbytes < 0:
        raise ValueError(f"{name} must not be negative, but is {nbytes}")


def _close_route(route: Route, pid: int) -> None:
    if pid != os.getpid() or sys.is_finalizing():
        return
    if on_service_thread() or route.is_inside_call:
        # A finalizer may have interrupted the very work that closing waits for.
        threading.Thread(target=route.close, name="offload-close", daemon=True).start()
    else:
        route.close()
