"""The simulated accelerator: CPU tensors, with the asynchrony and the allocator of a GPU."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self
from unittest import mock

import torch

from offload.disk_queue import DiskQueue
from offload.errors import OffloadError
from offload.request import Request
from offload.torch_private import storage_at
from tests.simulated import kernels
from tests.simulated.allocator import POISON, Allocator, Block
from tests.simulated.checker import Access, RaceError
from tests.simulated.engine import Engine
from tests.simulated.pinned_memory import Slab
from tests.simulated.stand_in import StandIn
from tests.simulated.timeline import SimulatedStopwatch, SimulatedStream, Timeline


class SimulatedAccelerator(StandIn):
    """Inside its `with` block it stands for the CPU device, and on leaving it raises any race that it saw.

    Args:
        seed: Picks the schedule.
        progress: The chance that a query finds unfinished work done. At 0, nothing ends until it must.
        capacity_bytes: Past this, ops and allocations raise `torch.OutOfMemoryError`.
        fail_pinning: Whether `pin` refuses. Also an attribute.
    """

    flops_per_second = kernels.FLOPS_PER_SECOND
    bytes_per_second = kernels.BYTES_PER_SECOND
    link_bytes_per_second = 4e9

    def __init__(
        self,
        seed: int = 0,
        *,
        progress: float = 0.3,
        capacity_bytes: int | None = None,
        fail_pinning: bool = False,
    ) -> None:
        self.races: list[str] = []
        self.fail_pinning = fail_pinning
        self.capacity = capacity_bytes
        self._timeline = Timeline(seed, progress)
        self._allocator = Allocator()
        self._slabs: dict[int, Slab] = {}
        super().__init__()
        self._engine = Engine(self)

    def __enter__(self) -> Self:
        submit = DiskQueue.submit

        def checked_submit(queue: DiskQueue, request: Request, priority: float = 0) -> None:
            self._check_disk_request(request)
            submit(queue, request, priority)

        super().__enter__()
        for patch in (
            mock.patch.object(DiskQueue, "submit", checked_submit),
            mock.patch.object(torch.autograd.Variable, "_execution_engine", self._engine),
        ):
            self._installed.enter_context(patch)
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *_: object) -> None:
        super().__exit__()
        self.synchronize()
        if self.races and exc_type is None:
            raise RaceError(f"{len(self.races)} unordered accesses:\n" + "\n".join(self.races[:10]))

    # What tests read and steer.

    def set_stream(self, stream: SimulatedStream) -> None:
        super().set_stream(stream)
        self._engine.note_stream(stream)

    def adopt(self, *tensors: torch.Tensor) -> None:
        """Count tensors that were made outside the block. Otherwise they count from their first use."""
        with self._timeline.lock:
            for storage in kernels.storages_in(tensors):
                self._block_of(storage)

    def synchronize(self) -> None:
        """Finish all work. Tests use it too, so it does not count in `host_syncs`."""
        for stream in self._timeline.streams:
            self._timeline.reach(stream.clock)

    @property
    def host_syncs(self) -> int:
        """Blocking waits for an event, and launched ops that return a value, off the service thread."""
        return self._timeline.host_syncs

    @property
    def progress(self) -> float:
        return self._timeline.progress

    @progress.setter
    def progress(self, chance: float) -> None:
        self._timeline.progress = chance

    @property
    def pinned_bytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs.values())

    @property
    def peak_bytes(self) -> int:
        return self._allocator.peak_bytes

    def pool_peak_bytes(self, stream: SimulatedStream) -> int:
        """The most that was in use at once from this stream's pool, which a caching allocator then keeps."""
        return self._allocator.pools[stream].peak_bytes

    def reset_peak(self) -> None:
        self._allocator.peak_bytes = self.used_bytes()

    # The device interface.

    def new_stream(self) -> SimulatedStream:
        return self._timeline.new_stream()

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        with self._timeline.lock:
            self._check_capacity(nbytes)
            storage = torch.UntypedStorage(nbytes)
            ctypes.memset(storage.data_ptr(), POISON, nbytes)
            stream = self.current_stream()
            # Copies that this stream has waited for are over before the block can be touched.
            self._timeline.run_before(stream.clock)
            self._allocator.allocate(storage, stream)
            return storage

    def start_stopwatch(self) -> SimulatedStopwatch:
        return SimulatedStopwatch(self.current_stream())

    def capacity_bytes(self) -> int:
        return 16 << 30 if self.capacity is None else self.capacity

    def used_bytes(self) -> int:
        with self._timeline.lock:
            return self._allocator.used_bytes

    def empty_cache(self) -> None:
        """It caches nothing."""

    def pin(self, nbytes: int) -> torch.UntypedStorage:
        if self.fail_pinning:
            raise OffloadError(f"could not pin {nbytes} bytes of host memory: the simulator refuses")
        slab = Slab(nbytes)
        self._slabs[id(slab.storage)] = slab
        return slab.storage

    def unpin(self, slab: torch.UntypedStorage) -> None:
        with self._timeline.lock:
            gone = self._slabs.pop(id(slab))
            self._report("unpinning", gone.history.unordered(self._timeline.host, writes=True))
            self._report("unpinning", gone.unfinished_disk_work(True, 0, gone.nbytes))

    def alias_of(self, slab: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
        with self._timeline.lock:
            alias = storage_at(slab.data_ptr(), self.torch_device, nbytes)
            self._allocator.adopt(alias, self.default_stream, self._slabs[id(slab)])
            return alias

    def swap(
        self, exchange: Callable[..., None], one: torch.UntypedStorage, other: torch.UntypedStorage
    ) -> None:
        with self._timeline.lock:
            self._block_of(one), self._block_of(other)
            exchange(one, other)
            self._allocator.swap(one, other)

    def start_copy(
        self,
        target: torch.UntypedStorage,
        target_offset: int,
        source: torch.UntypedStorage,
        source_offset: int,
        nbytes: int,
    ) -> None:
        assert target_offset + nbytes <= target.nbytes() and source_offset + nbytes <= source.nbytes()
        to_host = id(target) in self._slabs
        assert to_host != (id(source) in self._slabs), "a copy needs pinned memory at exactly one end"
        ends = [(target, target_offset), (source, source_offset)]
        (pinned, start), (storage, offset) = ends if to_host else reversed(ends)
        slab, what = self._slabs[id(pinned)], "a copy to the host" if to_host else "a copy to the device"
        with self._timeline.lock:
            stream, block = self.current_stream(), self._block_of(storage)
            stream.tick()
            stream.busy_seconds += nbytes / self.link_bytes_per_second
            self._access(block, Access(stream, not to_host, offset, offset + nbytes), what)
            slab.history.forget_before(self._timeline.host)
            self._access(slab, Access(stream, to_host, start, start + nbytes), what)
            self._report(what, slab.unfinished_disk_work(to_host, start, start + nbytes))
            block.queued_copies += 1
            if to_host and (block.remains is None or offset == 0):
                block.preserve(storage)
            self._timeline.defer(
                stream, functools.partial(_copy, to_host, slab, start, block, offset, nbytes)
            )
            self._timeline.maybe_run_early()

    # Kernels.

    def run_kernel(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, is_launched: bool
    ) -> Any:
        if getattr(self._thread, "in_kernel", False):  # Launched with the mode still on the stack.
            return op(*args, **kwargs)
        with self._timeline.lock:
            self._thread.in_kernel = True
            try:
                return self._run_on(self.current_stream(), op, args, kwargs, is_launched)
            finally:
                self._thread.in_kernel = False

    def _run_on(
        self,
        stream: SimulatedStream,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_launched: bool,
    ) -> Any:
        traits, what = kernels.traits_of(op), str(op)
        touched = {
            self._block_of(storage): False for storage in kernels.storages_in((args, [*kwargs.values()]))
        }
        if traits.touches_arguments:
            touched.update((self._block_of(s), True) for s in kernels.written_storages(traits, args, kwargs))
        else:
            touched.clear()
        self._timeline.maybe_run_early()
        self._timeline.run_before(stream.clock)
        undo = self._prepare_undo(op, traits, args)
        result = op(*args, **kwargs)
        new = {id(s): s for s in kernels.storages_in(result) if self._allocator.find(s) is None}
        try:
            self._check_capacity(sum(storage.nbytes() for storage in new.values()))
        except torch.OutOfMemoryError:
            del result, new
            undo()
            raise
        touched.update((self._allocator.allocate(storage, stream), True) for storage in new.values())
        if touched:
            stream.tick()
            for block, writes in touched.items():
                if block.slab is not None:
                    self._access(block.slab, Access(stream, writes), what)
                elif writes and (storage := block.storage()) is not None:
                    self._allocator.resize(block, storage.nbytes())
                if block.nbytes:
                    self._access(block, Access(stream, writes), what)
            stream.busy_seconds += kernels.seconds_for(traits, args, result, sum(b.nbytes for b in touched))
        if traits.synchronizes:
            # The model's own `.item()` may be on what would be a host tensor, so only launched ones count.
            (self._timeline.block_until if is_launched else self._timeline.reach)(stream.clock)
        return result

    def _prepare_undo(self, op: Any, traits: kernels.Traits, args: Sequence[Any]) -> Callable[[], None]:
        """A real op that cannot allocate has had no effect, but here it has run before its size is known."""
        if self._limit_bytes == math.inf:
            return lambda: None
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        state = torch.default_generator.clone_state() if is_random else None
        statistics = list(kernels.storages_in(args[1:])) if "batch_norm" in traits.name else []
        saved = [(s.data_ptr(), ctypes.string_at(s.data_ptr(), s.nbytes())) for s in statistics]

        def undo() -> None:
            if state is not None:
                torch.default_generator.set_state(state.get_state())
            for address, data in saved:
                ctypes.memmove(address, data, len(data))

        return undo

    # Books and checks.

    @property
    def _limit_bytes(self) -> float:
        return min([math.inf if self.capacity is None else self.capacity, *self.caps])

    def _check_capacity(self, nbytes: int) -> None:
        if nbytes and self._allocator.used_bytes + nbytes > self._limit_bytes:
            raise torch.OutOfMemoryError(
                f"simulated device out of memory: tried to allocate {nbytes} bytes "
                f"with {self._allocator.used_bytes} of {self._limit_bytes} in use"
            )

    def _block_of(self, storage: torch.UntypedStorage) -> Block:
        return self._allocator.find(storage) or self._allocator.adopt(storage, self.default_stream)

    def _access(self, memory: Block | Slab, access: Access, what: str) -> None:
        earlier = memory.history.unordered(access.stream.clock, access.writes, access.start, access.end)
        if earlier:
            place = "pinned memory" if isinstance(memory, Slab) else f"a block of {memory.nbytes} bytes"
            self._report(
                f"the {'write' if access.writes else 'read'} of {place} by {what} on {access.stream}", earlier
            )
        memory.history.note(access, what)

    def _check_disk_request(self, request: Request) -> None:
        # The disk is on no stream. Its work follows only what the host knew when it asked.
        with self._timeline.lock:
            for slab in self._slabs.values():
                start = request.address - slab.address
                if 0 <= start < slab.nbytes:
                    span = request.is_read, start, start + request.nbytes
                    what = f"the disk's {'read into' if request.is_read else 'write from'} pinned memory"
                    self._report(what, slab.history.unordered(self._timeline.host, *span))
                    self._report(what, slab.unfinished_disk_work(*span))
                    slab.requests.append(request)

    def _report(self, what: str, earlier: list[str]) -> None:
        self.races += [f"{what} is not ordered after {other}" for other in earlier]


def _copy(to_host: bool, slab: Slab, start: int, block: Block, offset: int, nbytes: int) -> None:
    if to_host:
        ctypes.memmove(slab.address + start, block.load(offset, nbytes), nbytes)
    else:
        block.store(offset, ctypes.string_at(slab.address + start, nbytes))
    block.copy_has_run()
