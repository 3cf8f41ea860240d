"""What a scheduler keeps for one device from step to step: the engine, and all that serves it."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from offload import Device, Store, directory
from offload.cpu import CpuDevice
from offload.device import Accelerator
from offload.homes import Homes
from offload.host_memory import available_host_bytes
from offload.mapped_homes import MappedHomes
from offload.pinned_homes import PinnedHomes
from recomputed import _compat
from recomputed._budget.budget import MemoryBudget
from recomputed._budget.limit import Limit
from recomputed._budget.peak import PeakWatch
from recomputed._budget.sizes import resolve
from recomputed._budget.state import FixedState
from recomputed._graph.log import Log
from recomputed._graph.opaque import OpaqueCodes
from recomputed._memory.shortage import Circumstances
from recomputed._memory.stats import Stats
from recomputed._memory.streams import Streams
from recomputed._memory.transfers import Transfers, link_of
from recomputed._native import build, pool
from recomputed._native.uses import memory_swap
from recomputed._plan.advice import Advice
from recomputed._plan.learner import Learner
from recomputed._record.ops import CAST, CLONE
from recomputed._state import partial_gradients
from recomputed._state.inventory import Managed
from recomputed._state.manager import Manager
from recomputed._step.host import Host
from recomputed._step.listeners import Listeners
from recomputed._step.service import Service

# Pinned memory cannot be swapped out, and data loaders need RAM too.
_DEFAULT_HOST = "50%"


class Runtime:
    #: Whether the engine counts its table again after each backward. That is slow, so only tests set it.
    checks_invariants = False

    # The latest step's.
    log: Log
    advice: Advice
    stats: Stats
    transfers: Transfers

    def __init__(self, device: Device, budget: MemoryBudget, listeners: Listeners, side_stream: bool) -> None:
        self.device, self.listeners, self._budget = device, listeners, budget
        self._extension = extension = build.load()
        limits = extension.Limits()
        self.limit = Limit(device, budget, limits)
        self.store = _open_store(device, budget)
        self.streams, self.codes, self.learner = Streams(device), OpaqueCodes(), Learner(device.with_launch)
        keys = [key_set.raw_repr() for key_set in (_compat.ODD_KEYS, *_compat.UNOBSERVED_KEYS)]
        #: See `_native/engine/engine.h`.
        self.engine: Any = extension.Engine(Host(self), limits, keys)
        self.service = Service(self.engine, listeners, has_worker=not device.is_accelerator)
        self.current_step: Callable[[], Any] = lambda: None
        self.steps: weakref.WeakSet[Any] = weakref.WeakSet()
        # Its blocks are freed while the program's stream may still be reading them.
        self.may_use_side_stream = side_stream and device.is_accelerator and device.keeps_freed_blocks()
        self.state: Manager | None = None
        #: Whether there has been a step, and the latest has not ended in an exception.
        self.has_succeeded = False
        #: The tick and the bytes in use, when the latest step last closed the gaps in the device's memory.
        self.compacted_at: tuple[int, int] | None = None
        self.has_run_collective = False
        self.has_compacted = self._has_warned_of_tiers = self.has_warned_of_thrashing = False
        #: A pattern's, and the engine's copy of them.
        self._expectations: tuple[object, object] = None, None
        self._peaks: PeakWatch | None = None
        _runtimes.add(self)

    @property
    def peaks(self) -> PeakWatch:
        self._peaks = self._peaks or PeakWatch(self.device, self.limit.census)
        return self._peaks

    @property
    def written_bytes(self) -> int:
        """To the disk, so far. A CPU's state has a file of its own."""
        has_own_file = self.state is not None and not self.device.is_accelerator
        return self.store.disk_bytes_written + (
            self.state.homes.sent_bytes if self.state and has_own_file else 0
        )

    def circumstances(self) -> Circumstances:
        return Circumstances(self.log, self.limit, self.store, self.transfers, self.stats.logit_bytes)

    def start_managing(self, managed: Managed) -> Manager:
        device, swap = self.device, memory_swap()
        if isinstance(device, Accelerator):
            homes: Homes = PinnedHomes(device, self.store, swap)
        else:
            assert isinstance(device, CpuDevice)
            homes = MappedHomes(device, self.store, swap, pool.mapper(), self._budget.disk_dir)
        assert self.limit.monitor is not None
        self.state = Manager(managed, device, homes, self.limit)
        self.limit.monitor.movable, self.peaks.is_managed = self.state.sharing, True
        return self.state

    def stop_managing(self, *, brings_back: bool = True) -> None:
        state, self.state = self.state, None
        if state is not None and self.limit.monitor is not None:
            self.limit.monitor.movable = FixedState()
            self.limit.share_with_state(None)
            state.close(brings_back=brings_back)

    def begin_step(self, step: object, *, has_policy: bool) -> Any:
        """Return the engine's side of `step`."""
        self.engine.activity += 1
        self.recover()
        self.service.end_step()
        return self.engine.run(self._begin_step, step, has_policy)

    def _begin_step(self, step: object, has_policy: bool) -> Any:
        had_failed = self.store.failure is not None
        self.store.retry_failed_tiers()
        self.store.release_unused_memory()
        if had_failed and self.store.failure is None:
            self._has_warned_of_tiers = False  # The next failure is news again.
        self.codes.begin_step()
        self.advice, self.compacted_at = self._advise(), None
        self.stats = Stats(self.device)
        self.transfers = Transfers(self.store, self.streams, self.stats, self.limit.aim_bytes)
        self.engine.has_side_stream = self.may_use_side_stream and self._wants_side_stream()
        rows = self.advice.pattern and self.advice.pattern.expectations
        if rows is not self._expectations[0]:
            self._expectations = rows, None if rows is None else self._extension.Expectations(rows)
        native = self._extension.Step(
            step, self.engine, self.transfers, self.advice, self._expectations[1], CLONE, CAST, has_policy
        )
        self.log = native.log
        return native

    def _advise(self) -> Advice:
        limit, state, link = self.limit, self.state, link_of(self.store)
        if state is not None:
            state.begin_block()
        least = functools.partial(self.learner.least_bytes, link is not None) if self.has_succeeded else None
        was_short = hasattr(self, "log") and self.log.has_evicted
        limit.begin_step(self.engine.measured_bytes, least, was_short=was_short)
        self.has_succeeded = True
        if state is not None and limit.monitor is not None:
            target_bytes, rate = limit.monitor.target_bytes, self.store.bytes_per_second
            share_bytes, link = state.sharing.plan(self.learner.expected, link, target_bytes, rate)
            limit.share_with_state(share_bytes)
        return self.learner.advise(limit.aim_bytes, drifts=limit.drifts, link=link)

    def _wants_side_stream(self) -> bool:
        pattern, headroom = self.advice.pattern, self.limit.monitor and self.limit.monitor.headroom
        # Each move of a weight would join the two streams. And its pool may be what fills the cache.
        is_in_the_way = (self.state and self.state.is_paging) or (headroom and headroom.is_tight)
        return (pattern is None or pattern.side_stream.wants_it()) and not is_in_the_way

    def in_backward(self, roots: Iterable[object]) -> contextlib.AbstractContextManager[None]:
        if self.state is not None:
            return self.state.in_backward(roots)
        # At the end of backward, only the gradients of a tied embedding are left to give way.
        if self.has_compacted:
            return partial_gradients.heard_of(roots, partial_gradients.allow_adding_in_place)
        return contextlib.nullcontext()

    def recover(self) -> None:
        """After an interruption, start afresh. Graphs that relied on what the engine had raise."""
        if self.engine.is_interrupted:
            self.engine.recover()

    def check_invariants(self) -> None:
        if self.checks_invariants:
            self.engine.check_invariants([step.native for step in self.steps])

    def when_freed(self, work: Callable[[], None]) -> object:
        """An object whose end has the engine call `work`, as soon as that is safe.

        Ctrl-C during a kernel of backward is raised in the next Python code to run, which is this finalizer.
        In a `__del__` that would be before the first line, and Python would print it and go on. A generator
        is resumed inside its `try`.
        """
        finalizer = self._finalize(work)
        next(finalizer)
        return finalizer

    def _finalize(self, work: Callable[[], None]) -> Iterator[None]:
        try:
            try:
                yield
            except GeneratorExit:
                self.engine.run_soon(work)
        except BaseException as error:
            self.engine.is_interrupted = True
            self.listeners.fail(error)

    def warn_if_tiers_fell_short(self) -> None:
        transfers = self.transfers
        if (transfers.fault or transfers.fell_short) and not self._has_warned_of_tiers:
            self._has_warned_of_tiers = True
            cause = transfers.failure or "the tiers are full"
            warnings.warn(
                f"Offloading has stopped short: {cause.rstrip('.')}. The step goes on by recomputing or "
                "keeping, which may be slower. Check the budget's host, disk and disk_dir.",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        self.engine.activity += 1
        self.service.close()
        self.stop_managing()
        if self._peaks is not None:
            self._peaks.close()
        if not self.engine.is_inherited:
            self.engine.inspect(self.store.close)
            self.streams.close()


def _open_store(device: Device, budget: MemoryBudget) -> Store:
    host = _DEFAULT_HOST if budget.host is None else budget.host
    where = budget.disk_dir or (directory.default_directory() if budget.disk else "")
    assert not isinstance(budget.disk_bandwidth, str)
    return Store(
        device,
        host_bytes=resolve(host, available_host_bytes) if device.is_accelerator else 0,
        disk_bytes=resolve(budget.disk, lambda: directory.free_bytes(where)),
        disk_dir=where or None,
        disk_bandwidth=budget.disk_bandwidth,
    )


_runtimes: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _disown_in_child() -> None:
    for runtime in _runtimes:
        runtime.engine.inherit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
