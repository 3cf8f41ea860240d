"""An H100 that keeps time and books, and computes nothing.

Its tensors are CPU tensors whose pages are never touched, so 80 GiB of them take next to no RAM. Kernels of
all streams share one engine, since large ones fill the device. The two directions of the link run beside it.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import statistics
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self
from unittest import mock

import torch
from torch.utils._pytree import tree_unflatten

from offload.cuda import CudaDevice
from offload.device import Segment
from offload.errors import suppress_out_of_memory
from offload.torch_private import storage_at
from recomputed import _compat
from recomputed._modelled import choices, kernels
from recomputed._modelled.allocator import Block, CachingAllocator
from recomputed._modelled.clock import HostClock, TimedStopwatch, TimedStream
from recomputed._modelled.stand_in import StandIn
from recomputed._modelled.traits import traits_of
from recomputed._native import build

GiB = 1 << 30
CAPACITY_BYTES, HOST_BYTES = 79 * GiB, 2**50
LINK_BYTES_PER_SECOND, MALLOC_BYTES_PER_SECOND = 50e9, 1e12
PAGEABLE_BYTES_PER_SECOND = 10e9
PIN_BYTES_PER_SECOND = 2e9  # As on a host without huge pages.
# The host's time in the driver, in a launch through Triton, and in reading allocated bytes from C++.
LAUNCH_SECONDS, TRITON_SECONDS, STATISTICS_SECONDS, MALLOC_SECONDS = 4e-6, 25e-6, 2e-6, 1e-4
QUEUE_LENGTH, MATMUL_PASSES = 1024, 16
_CALIBRATION_STEPS = 21
# What cuBLAS keeps for each thread that multiplies matrices, on an A100. An H100 takes 24 MiB more.
_WORKSPACE_BYTES = 8_519_680
# Past this size, a tensor's pages are never touched.
_SMALL_BYTES = 16 << 10
# The scheduler would take the storage's own method for the program's, and then check every replay.
_address = torch._C.StorageBase.data_ptr  # type: ignore[attr-defined]


class ModelledH100(StandIn):
    flops_per_second = CudaDevice.flops_per_second
    bytes_per_second = CudaDevice.bytes_per_second
    launch_seconds, least_op_seconds = CudaDevice.launch_seconds, CudaDevice.least_op_seconds

    def __init__(self, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self._capacity_bytes = capacity_bytes
        self._caps: list[int] = []
        self.host = HostClock()
        self._streams: list[TimedStream] = []
        super().__init__()
        self.allocator = CachingAllocator(self._grow, self._release)
        self.pinned_bytes = self.launches = 0
        self._engine_free_at = 0.0
        self._queued: collections.deque[float] = collections.deque()
        self._blocks: dict[weakref.ref[torch.UntypedStorage], Block] = {}
        self._freed: list[weakref.ref[torch.UntypedStorage]] = []
        #: By whether it is that of autograd's thread.
        self._workspaces: dict[bool, torch.UntypedStorage] = {}
        self._slabs: set[int] = set()
        #: The addresses at which kernels have been given pinned memory.
        self._homes: set[int] = set()
        #: When the link is free again: to the device, and to the host.
        self._link_free_at = [0.0, 0.0]
        self._is_fusing = False
        self._entries, self._entry_seconds = 0, 0.0

    def __enter__(self) -> Self:
        tiny = torch.nn.Sequential(*(m for _ in range(40) for m in (torch.nn.Linear(8, 8), torch.nn.SiLU())))
        super().__enter__()
        for patch in (
            mock.patch("recomputed._step.runtime.available_host_bytes", lambda: HOST_BYTES),
            mock.patch("offload.compaction.available_host_bytes", lambda: HOST_BYTES),
            mock.patch("recomputed._budget.slips.installed_bytes", lambda: HOST_BYTES),
            mock.patch("recomputed._scheduler.place_workspaces", self._place_workspaces),
            # The store times its pinning.
            mock.patch("offload.pinned.time", types.SimpleNamespace(perf_counter=self.now)),
            mock.patch("torch.nn.functional.scaled_dot_product_attention", choices.attention),
            mock.patch("torch.nn.functional.dropout", choices.dropout),
        ):
            self._installed.enter_context(patch)
        self._calibrate(tiny)
        return self

    def _calibrate(self, tiny: torch.nn.Module) -> None:
        """The way into the model's dispatch mode is no part of a real host's work.

        So the host is set to take as long over a step on tiny tensors as it really does without that mode.
        """
        modes, threads = _compat.dispatch_modes(), torch.get_num_threads()
        seconds: tuple[list[float], list[float]] = [], []
        torch.set_num_threads(1)
        for is_modelled in (False, True) * _CALIBRATION_STEPS:
            _compat.set_dispatch_modes(modes if is_modelled else [])
            start = self.now()
            tiny(torch.zeros(2, 8)).sum().backward()
            seconds[is_modelled].append(self.now() - start)
        torch.set_num_threads(threads)
        real, modelled = map(statistics.median, seconds)
        self._entry_seconds = (modelled - real) * _CALIBRATION_STEPS / self._entries

    def start_afresh(self, tensors: Iterable[torch.Tensor], *, by_manage: bool = False) -> None:
        """Leave the card as in a new process that has just moved these onto it, in this order.

        `manage` places cuBLAS's workspaces first, so that they hold no weight's segment.
        """
        self._workspaces.clear()
        gc.collect()
        self._collect()
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        booked = [storage for storage in storages if weakref.ref(storage) in self._blocks]
        for storage in booked:
            self.allocator.free(self._blocks.pop(weakref.ref(storage)))
        self.allocator.empty_cache()
        if by_manage:
            self._place_workspaces()
        for storage in booked:
            self._book(storage)
        self.allocator.reset_peaks()

    def now(self) -> float:
        with self.host:
            return self.host.seconds

    def synchronize(self) -> float:
        with self.host:
            self.host.wait_until(max(stream.ready_at for stream in self._streams))
            return self.host.seconds

    # Kernels

    def run_kernel(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.host:
            if not self._is_fusing:
                self._entries += 1
                self.host.spend(-self._entry_seconds)
            traits = traits_of(op)
            if op.is_view or traits.name in ("_unsafe_view", "set_") or op.namespace != "aten":
                return op(*args, **kwargs)
            if traits.synchronizes:
                self._queue(kernels.LEAST_SECONDS)
                self.host.wait_until(self.current_stream().ready_at)
                return True if traits.name == "equal" else op(*args, **kwargs)
            kernel, inputs = (
                kernels.kernel_for(op, args, kwargs),
                kernels.tensors_in((*args, *kwargs.values())),
            )
            if kernel.is_computed:
                result = op(*args, **kwargs)
            else:
                result = tree_unflatten([_made(leaf, inputs) for leaf in kernel.leaves], kernel.structure)
            if traits.name == "topk":
                _choose_the_first(result[1], *args[2:3])
            if not self._is_fusing:
                for tensor in kernels.tensors_in([result]):
                    if not any(tensor is each for each in inputs):
                        self._book(tensor.untyped_storage())
                if traits.uses_blas:
                    self._take_workspace(in_backward=_compat.backward_id() != -1)
                if kernel.seconds:
                    self._queue(kernel.seconds + self._seconds_in_place(op, inputs))
            return result

    def _seconds_in_place(self, op: Any, inputs: list[torch.Tensor]) -> float:
        """What a kernel takes to reach pinned memory. A matmul reads it once for each tile of its result."""
        if not (self._homes and traits_of(op).touches_arguments):
            return 0.0
        nbytes = sum(kernels.touched_bytes(t) for t in inputs if _address(t.untyped_storage()) in self._homes)
        return nbytes * (MATMUL_PASSES if "mm" in traits_of(op).name else 1) / LINK_BYTES_PER_SECOND

    @contextlib.contextmanager
    def fused(self, *tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """All the ops inside are one kernel, which passes once over each of these tensors."""
        for tensor in tensors:
            tensor.data_ptr()
        modes = _compat.dispatch_modes()
        with self.host, torch.no_grad():
            try:
                _compat.set_dispatch_modes(self.with_attribution([]))
                self._is_fusing = True
                yield [tensor.data for tensor in tensors]
            finally:
                self._is_fusing = False
                _compat.set_dispatch_modes(modes)
            self.host.spend(TRITON_SECONDS)
            self._queue(sum(map(kernels.touched_bytes, tensors)) / kernels.BYTES_PER_SECOND)

    def _queue(self, seconds: float) -> None:
        self.launches += 1
        self.host.spend(LAUNCH_SECONDS)
        if len(self._queued) == QUEUE_LENGTH:
            self.host.wait_until(self._queued.popleft())
        self._engine_free_at = self.current_stream().run(seconds, self._engine_free_at)
        self._queued.append(self._engine_free_at)

    # Memory

    def _book(self, storage: torch.UntypedStorage) -> None:
        self._collect()
        if storage.nbytes():
            block = self.allocator.allocate(
                storage.nbytes(), self.current_stream(), min([self._capacity_bytes, *self._caps])
            )
            self._blocks[weakref.ref(storage, self._freed.append)] = block

    def _take_workspace(self, *, in_backward: bool) -> None:
        if in_backward not in self._workspaces:
            self._workspaces[in_backward] = self.allocate(_WORKSPACE_BYTES)

    def _place_workspaces(self) -> None:
        with suppress_out_of_memory():
            self._take_workspace(in_backward=False)
            self._take_workspace(in_backward=True)

    def _collect(self) -> None:
        while self._freed:
            self.allocator.free(self._blocks.pop(self._freed.pop()))

    def _grow(self, nbytes: int) -> None:
        self.host.spend(MALLOC_SECONDS + nbytes / MALLOC_BYTES_PER_SECOND)

    def _release(self, nbytes: int) -> None:
        self.synchronize()
        self._grow(nbytes)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        with self.host:
            self._book(storage := _storage(nbytes))
            return storage

    def capacity_bytes(self) -> int:
        return self._capacity_bytes

    def used_bytes(self) -> int:
        with self.host:
            self.host.spend(STATISTICS_SECONDS)
            self._collect()
            return self.allocator.allocated_bytes

    def flush_count(self) -> int:
        return self.allocator.flushes

    def stranded_bytes(self) -> int:
        with self.host:
            self._collect()
            return self.allocator.stranded_bytes

    def segments(self) -> list[Segment]:
        with self.host:
            self._collect()
            storages = collections.defaultdict(list)
            for reference, block in list(self._blocks.items()):
                if (storage := reference()) is not None:
                    storages[block.address[0]].append((_address(storage), block.nbytes))
            return [
                Segment(self.allocator.segment_bytes[number], sum(n for _, n in each), [a for a, _ in each])
                for number, each in storages.items()
            ]

    def allocate_anew(self, storages: Sequence[torch.UntypedStorage]) -> None:
        with self.host:
            for storage in storages:
                self.allocator.free(self._blocks.pop(weakref.ref(storage)))
            self.allocator.empty_cache()
            for storage in storages:
                self.host.spend(2 * storage.nbytes() / PAGEABLE_BYTES_PER_SECOND)
                self._book(storage)

    def take_sampled_peak(self) -> int:
        return self.allocator.reserved_bytes

    def empty_cache(self) -> None:
        with self.host:
            self._collect()
            self.allocator.empty_cache()

    @contextlib.contextmanager
    def capped(self, nbytes: int) -> Iterator[None]:
        if self.allocator.reserved_bytes > nbytes:
            self.allocator.flushes += 1
            self.empty_cache()
        self._caps.append(nbytes)
        try:
            yield
        finally:
            self._caps.remove(nbytes)

    # Streams and the link

    def new_stream(self) -> TimedStream:
        self._streams.append(TimedStream(self.host))
        return self._streams[-1]

    def start_stopwatch(self) -> TimedStopwatch:
        return TimedStopwatch(self.current_stream())

    def pin(self, nbytes: int) -> torch.UntypedStorage:
        with self.host:
            self.host.spend(nbytes / PIN_BYTES_PER_SECOND)
            self.pinned_bytes += nbytes
            slab = _storage(nbytes)
            self._slabs.add(_address(slab))
            return slab

    def unpin(self, slab: torch.UntypedStorage) -> None:
        with self.host:
            self.host.spend(slab.nbytes() / PIN_BYTES_PER_SECOND / 2)
            self.pinned_bytes -= slab.nbytes()
            self._slabs.remove(start := _address(slab))
            self._homes -= {each for each in self._homes if start <= each < start + slab.nbytes()}

    def alias_of(self, slab: torch.UntypedStorage, offset: int, nbytes: int) -> torch.UntypedStorage:
        self._homes.add(_address(slab) + offset)
        return storage_at(_address(slab) + offset, self.torch_device, nbytes)

    def swap(
        self, exchange: Callable[..., None], one: torch.UntypedStorage, other: torch.UntypedStorage
    ) -> None:
        exchange(one, other)
        with self.host:
            blocks = [self._blocks.pop(weakref.ref(storage), None) for storage in (one, other)]
            for storage, block in zip((other, one), blocks, strict=True):
                if block is not None:
                    self._blocks[weakref.ref(storage, self._freed.append)] = block

    def start_copy(
        self, target: Any, target_offset: int, source: Any, source_offset: int, nbytes: int
    ) -> None:
        with self.host:
            self.host.spend(3 * LAUNCH_SECONDS)
            lane, seconds = (
                _address(target) in self._slabs,
                kernels.LEAST_SECONDS + nbytes / LINK_BYTES_PER_SECOND,
            )
            self._link_free_at[lane] = self.current_stream().run(seconds, self._link_free_at[lane])


def _storage(nbytes: int) -> torch.UntypedStorage:
    """It reads as zeros. The program may come to read it, as a router does, or a check for infinities."""
    if nbytes > _SMALL_BYTES:
        return build.load().unbacked_storage(nbytes)  # type: ignore[no-any-return]
    return torch.zeros(nbytes, dtype=torch.uint8).untyped_storage()


def _made(leaf: Any, inputs: list[torch.Tensor]) -> Any:
    if type(leaf) is kernels.Layout:
        return torch.empty(0, dtype=leaf.dtype).set_(_storage(leaf.nbytes), 0, leaf.shape, leaf.stride)
    return inputs[leaf] if type(leaf) is int else leaf[0]


def _choose_the_first(indices: torch.Tensor, dimension: int = -1) -> None:
    """A router then sends every token to the same experts, which takes the most memory at once."""
    if kernels.is_computable(indices):
        indices.movedim(dimension, -1).copy_(torch.arange(indices.shape[dimension]))
