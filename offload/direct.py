"""The CPU's route: straight between a storage's memory and the spill file."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from offload.device import Device, Event, Stream
from offload.disk_queue import DiskQueue
from offload.disk_tier import DiskTier
from offload.extents import PAGE, whole_pages
from offload.request import Request
from offload.service import on_service_thread
from offload.spill_file import memory_at, span_bytes
from offload.transfer import Parcel, Transfer

_ALIGNMENT = 64  # That of torch's own allocations. Some kernels round differently at any other.
# A virtual disk's copying takes cores and memory bandwidth where no thread's clock shows it. On a virtual
# machine with two cores, kernels lost about this share of the time that a request was in flight.
_UNSEEN_SHARE = 0.4


class DirectTransfer(Transfer):
    def __init__(self, storage: torch.UntypedStorage, request: Request, queue: DiskQueue) -> None:
        super().__init__(storage, is_reload=request.is_read)
        self._request = request
        self._queue = queue

    @property
    def started_at(self) -> float | None:
        return self._request.started_at

    @property
    def finished_at(self) -> float | None:
        return self._request.finished_at

    @property
    def _error(self) -> str | None:
        return self._request.error

    def _poll(self) -> bool:
        return self._request.finished

    def _order_before(self, streams: Iterable[Stream]) -> None:
        self._block()

    def _block(self) -> None:
        self._queue.wait(self._request)

    def _abandon(self, streams: Iterable[Stream]) -> None:
        self._queue.cancel(self._request)
        # A finalizer on the service thread cannot wait for the call that it has interrupted.
        if not on_service_thread():
            self._wait_for_running_call()

    def _wait_for_running_call(self) -> None:
        # The caller counts the memory as free on return, and may write to it.
        self._request.block()

    async def _progress(self) -> None:
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def tell_loop() -> None:
            with contextlib.suppress(RuntimeError):  # The waiter's loop has closed.
                loop.call_soon_threadsafe(finished.set)

        self._request.call_when_finished(tell_loop)
        await finished.wait()


@dataclass(slots=True)
class _Place:
    write: Request
    reads: list[Request] = field(default_factory=list)


class DirectRoute:
    pinned_bytes = 0
    is_inside_call = False

    def __init__(self, device: Device, disk: DiskTier) -> None:
        self._device = device
        self._disk = disk
        self._returns: deque[_Place] = deque()

    @property
    def capacity_bytes(self) -> int:
        return self._disk.capacity_bytes

    @property
    def bytes_per_second(self) -> float:
        return self._disk.bytes_per_second

    @property
    def busy_seconds_per_byte(self) -> float:
        return self._disk.busy_seconds_per_byte + _UNSEEN_SHARE * self._disk.copy_seconds_per_byte

    @property
    def failure(self) -> str | None:
        return self._disk.failure

    def has_room(self, nbytes: int) -> bool:
        self._reclaim()
        return self._disk.has_room(whole_pages(nbytes) + PAGE)

    def start_offload(self, storage: torch.UntypedStorage, after: Sequence[Event]) -> Parcel:
        self._reclaim()
        for event in after:
            event.synchronize()
        nbytes = storage.nbytes()
        # An empty storage takes the usual path, with a byte that stands in for it.
        source = storage if nbytes else self._device.allocate(1)
        address, size = source.data_ptr(), source.nbytes()
        offset = self._disk.take(span_bytes(address, size))
        write = Request(is_read=False, offset=offset, address=address, nbytes=size, memory=source)
        self._disk.queue.submit(write)
        return Parcel(nbytes, DirectTransfer(storage, write, self._disk.queue), _Place(write), self._returns)

    def start_reload(self, parcel: Parcel, priority: float) -> Transfer:
        place: _Place = parcel._place_in(self._returns)
        write = place.write
        # Whole pages are read into a larger buffer, and the result is the part that holds the bytes.
        buffer = self._device.allocate(write.span + PAGE)
        base = buffer.data_ptr()
        pages = whole_pages(base)
        landing = pages + write.address % PAGE
        aligned = landing - landing % _ALIGNMENT
        read = Request(
            is_read=True,
            offset=write.offset,
            address=pages,
            nbytes=write.span,
            memory=buffer,
            after=write,
            finish_up=None
            if aligned == landing
            else functools.partial(_move, aligned, landing, write.nbytes),
        )
        place.reads = [*(other for other in place.reads if not other.finished), read]
        self._disk.queue.submit(read, priority)
        return DirectTransfer(buffer[aligned - base : aligned - base + parcel.nbytes], read, self._disk.queue)

    @property
    def unused_bytes(self) -> int:
        return self._disk.unused_bytes

    def set_aside(self, nbytes: int) -> None:
        self._disk.set_aside(nbytes)

    def release_unused_memory(self) -> None:
        """It pins nothing."""

    def seconds_to_prepare(self, nbytes: int) -> float:
        return 0.0

    def retry(self) -> None:
        self._disk.retry()

    def close(self) -> None:
        self._disk.close()

    def _reclaim(self) -> None:
        for _ in range(len(self._returns)):
            place = self._returns.popleft()
            if self._is_in_use(place):
                self._returns.append(place)
            else:
                self._disk.give_back(place.write.offset, place.write.span)

    def _is_in_use(self, place: _Place) -> bool:
        # Requests overtake each other: an old write could land on, or an old read see, the next parcel.
        return not (place.write.finished and all(read.finished for read in place.reads))


def _move(target: int, source: int, nbytes: int) -> None:
    memory_at(target, nbytes)[:] = memory_at(source, nbytes)
