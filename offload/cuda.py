"""CUDA behind the device interface. Only a GPU can run this file, so it holds as little logic as it can."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch

from offload.device import Accelerator, Device, Event, Segment, Stopwatch, Stream
from offload.errors import OffloadError
from offload.host_pages import resident_zeros
from offload.torch_private import current_cuda_stream_handle, hidden_from_dispatch_modes, storage_at

# cudaHostRegisterPortable and cudaHostRegisterMapped: pinned for every device, and within its kernels' reach.
_HOST_REGISTER_FLAGS = 1 | 2
# The allocator has a pool for small tensors and one for large ones, and grows each by at least a segment.
_MOST_SMALL_BYTES, _SMALL_SEGMENT_BYTES, _LARGE_SEGMENT_BYTES = 1 << 20, 2 << 20, 20 << 20


class CudaStream:
    __slots__ = ("raw",)

    def __init__(self, raw: torch.Stream) -> None:
        self.raw = raw

    def record(self) -> Event:
        event: Event = self.raw.record_event()
        return event

    def wait_on(self, event: Event) -> None:
        self.raw.wait_event(cast(torch.Event, event))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CudaStream) and self.raw == other.raw

    def __hash__(self) -> int:
        return hash(self.raw)


class _CudaStopwatch:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._start = torch.cuda.Event(enable_timing=True)
        self._end: torch.cuda.Event | None = None
        self._start.record(stream)

    def stop(self) -> None:
        end = torch.cuda.Event(enable_timing=True)
        end.record(self._stream)
        self._end = end

    def seconds(self) -> float | None:
        if self._end is None or not self._end.query():
            return None
        return float(self._start.elapsed_time(self._end)) / 1000


class CudaDevice(Accelerator):
    flops_per_second = 1e14
    bytes_per_second = 1e12
    # The host launches the next kernel while this one runs.
    launch_seconds, least_op_seconds = 0.0, 1e-5

    def __init__(self, index: int) -> None:
        self.torch_device = torch.device("cuda", index)
        self._index = index
        self._streams: dict[int, CudaStream] = {}
        self._caps_lock = threading.RLock()
        self._caps: list[int] = []
        self._user_fraction = 1.0
        self._own_flushes = 0

    def current_stream(self) -> Stream:
        handle = current_cuda_stream_handle(self._index)
        stream = self._streams.get(handle)
        if stream is None:
            stream = self._streams[handle] = CudaStream(torch.cuda.current_stream(self._index))
        return stream

    def new_stream(self) -> Stream:
        return CudaStream(torch.cuda.Stream(self._index))

    @contextlib.contextmanager
    def use_stream(self, stream: Stream) -> Iterator[None]:
        # On its own, the stream's scope ends by selecting the old device, which makes a context on that one.
        with torch.cuda.device(self._index), torch.cuda.stream(cast(Any, cast(CudaStream, stream).raw)):
            yield

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(nbytes, device=self.torch_device)

    def start_stopwatch(self) -> Stopwatch:
        return _CudaStopwatch(torch.cuda.current_stream(self._index))

    def default_generator(self) -> torch.Generator:
        torch.cuda.init()
        return torch.cuda.default_generators[self._index]

    def capacity_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info(self._index)
        with self._caps_lock:
            allowed = int(total * self._fraction_set_by_user())
        return min(allowed, free + _reserved_bytes(self._index))

    def used_bytes(self) -> int:
        return _bytes(self._index, "allocated_bytes")

    def segment_bytes(self, nbytes: int) -> int:
        return _SMALL_SEGMENT_BYTES if nbytes <= _MOST_SMALL_BYTES else max(nbytes, _LARGE_SEGMENT_BYTES)

    def segments(self) -> list[Segment]:
        return [
            Segment(
                each["total_size"],
                each["allocated_size"],
                [block["address"] for block in each["blocks"] if block["state"] == "active_allocated"],
            )
            for each in _snapshot()
            # The others belong to a CUDA graph, or to a pool of the user's.
            if each["device"] == self._index and not any(each["segment_pool_id"])
        ]

    def allocate_anew(self, storages: Sequence[torch.UntypedStorage]) -> None:
        with hidden_from_dispatch_modes():
            copies = [storage.cpu() for storage in storages]
            for storage in storages:
                storage.resize_(0)
            torch.cuda.empty_cache()
            for storage, copy in zip(storages, copies, strict=True):
                # The host waits for this copy, so any stream may use the storage next.
                storage.resize_(copy.nbytes()).copy_(copy)

    def stranded_bytes(self) -> int:
        # Only the native allocator's fixed segments are ever split in this way.
        return _bytes(self._index, "inactive_split_bytes")

    def flush_count(self) -> int:
        return self._own_flushes + int(_statistics(self._index).get("num_alloc_retries", 0))

    def keeps_freed_blocks(self) -> bool:
        # `expandable_segments` unmaps a block once its own stream is idle; `cudaMallocAsync` lends it out.
        _so_that_there_is_a_segment = self.allocate(1)
        return _is_native() and not any(segment["is_expandable"] for segment in _snapshot())

    def high_water_bytes(self) -> int:
        return _bytes(self._index, "reserved_bytes", "peak")

    def take_sampled_peak(self) -> int:
        return _reserved_bytes(self._index)

    def trim(self) -> None:
        """Nothing to do: at its cap the allocator returns whole free segments by itself."""

    @contextlib.contextmanager
    def capped(self, nbytes: int) -> Iterator[None]:
        with self._caps_lock:
            self._user_fraction = self._fraction_set_by_user()
            self._caps.append(nbytes)
        try:
            self._apply_tightest_cap()
            # The allocator looks at its cap only when it grows, so it would keep a cache that is over it.
            if _reserved_bytes(self._index) > nbytes:
                self._own_flushes += 1
                torch.cuda.empty_cache()
            yield
        finally:
            with self._caps_lock:
                self._caps.remove(nbytes)
                self._apply_tightest_cap()

    def _fraction_set_by_user(self) -> float:
        if self._caps:
            return self._user_fraction
        # With no limit, `cudaMallocAsync` reports a fraction far above 1, which torch would refuse to set.
        return min(1.0, torch.cuda.get_per_process_memory_fraction(self._index))

    def _apply_tightest_cap(self) -> None:
        total = torch.cuda.get_device_properties(self._index).total_memory
        with self._caps_lock:
            fraction = min([self._user_fraction, *(cap / total for cap in self._caps)])
            torch.cuda.set_per_process_memory_fraction(float(fraction), self._index)

    def pin(self, nbytes: int) -> torch.UntypedStorage:
        # torch's pinned allocator keeps what it is given back, so register memory of our own.
        slab = resident_zeros(nbytes)
        with hidden_from_dispatch_modes(), torch.cuda.device(self._index):
            status = int(torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), nbytes, _HOST_REGISTER_FLAGS))
            if status:
                self._clear_last_error()
                raise OffloadError(f"could not pin {nbytes} bytes of host memory: CUDA error {status}")
        return slab

    def unpin(self, slab: torch.UntypedStorage) -> None:
        with hidden_from_dispatch_modes(), torch.cuda.device(self._index):
            if int(torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())):
                self._clear_last_error()

    def alias_of(self, slab: torch.UntypedStorage, offset: int, nbytes: int) -> torch.UntypedStorage:
        # Under Windows and WSL a kernel sees registered memory at another address, which torch cannot get.
        if sys.platform != "linux" or os.path.exists("/dev/dxg"):
            raise OffloadError("a GPU can only read host memory in place under Linux, and not in WSL")
        return storage_at(slab.data_ptr() + offset, self.torch_device, nbytes)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def _clear_last_error(self) -> None:
        # The next kernel launch reports a failed runtime call as its own failure, and torch does not
        # expose cudaGetLastError. Let a kernel of ours take the blame, not one of the model's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.torch_device)

    def start_copy(
        self,
        target: torch.UntypedStorage,
        target_offset: int,
        source: torch.UntypedStorage,
        source_offset: int,
        nbytes: int,
    ) -> None:
        # Storages, unlike tensors, carry no version and no inference flag.
        with hidden_from_dispatch_modes():
            part = source[source_offset : source_offset + nbytes]
            target[target_offset : target_offset + nbytes].copy_(part, non_blocking=True)


_devices: dict[int, CudaDevice] = {}


def device_for(device: torch.device) -> Device | None:
    if device.type != "cuda":
        return None
    return _device_at(torch.cuda.current_device() if device.index is None else device.index)


def devices_in_use() -> list[Device]:
    if not torch.cuda.is_initialized():
        return []
    return [_device_at(index) for index in range(torch.cuda.device_count()) if _reserved_bytes(index)]


def _device_at(index: int) -> CudaDevice:
    return _devices.get(index) or _devices.setdefault(index, CudaDevice(index))


def _is_native() -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")


def _snapshot() -> list[dict[str, Any]]:
    return torch.cuda.memory_snapshot() if _is_native() else []


def _statistics(index: int) -> dict[str, Any]:
    # These are books on the host: reading them makes no context on the device. The nested form skips the
    # flattening and sorting that `memory_stats` does in Python.
    return torch.cuda.memory_stats_as_nested_dict(index)


def _bytes(index: int, kind: str, when: str = "current") -> int:
    statistics = _statistics(index)
    return int(statistics[kind]["all"][when]) if statistics else 0


def _reserved_bytes(index: int) -> int:
    return _bytes(index, "reserved_bytes")
