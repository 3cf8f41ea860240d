"""What a scheduler keeps for one device from step to step, and the lock that guards it.

The training thread, autograd's threads and the worker all reach the ledger through `run`. Finalizers use
`run_soon`: they fire at any allocation, also in the middle of the ledger's own work, so they never block.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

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
from recomputed._memory import invariants
from recomputed._memory.ledger import TRANSFER_SECONDS, Ledger
from recomputed._memory.table import Table
from recomputed._memory.verify import Verifier
from recomputed._native import pool
from recomputed._native.uses import memory_swap
from recomputed._plan.learner import Learner
from recomputed._plan.trace import Link
from recomputed._state.inventory import Managed
from recomputed._state.manager import Manager
from recomputed._step.listeners import Listeners

_T = TypeVar("_T")

# Pinned memory cannot be swapped out, and data loaders need RAM too.
_DEFAULT_HOST = "50%"


class Runtime:
    def __init__(self, device: Device, budget: MemoryBudget, listeners: Listeners, side_stream: bool) -> None:
        self.device = device
        self.listeners = listeners
        self.store = _open_store(device, budget)
        self.learner = Learner(device.with_launch)
        #: Rises whenever the program comes back, which tells background work to stop.
        self.activity = 0
        self.current_step: Callable[[], Any] = lambda: None
        self.steps: weakref.WeakSet[Any] = weakref.WeakSet()
        # Its blocks are freed while the program's stream may still be reading them.
        self.may_use_side_stream = side_stream and device.is_accelerator and device.keeps_freed_blocks()
        self.state: Manager | None = None
        self._budget, self._limit = budget, Limit(device, budget)
        self._verifier = Verifier(device)
        self.ledger = self._new_ledger()
        self.lock = threading.RLock()
        self._depth = 0
        # Making one costs more than entering it, and the lock keeps this one to a thread at a time.
        self._unobserved = _compat.unobserved()
        self._deferred: collections.deque[tuple[Callable[[Any], None], Any]] = collections.deque()
        self.is_interrupted = False
        #: Whether there has been a step, and the latest has not ended in an exception.
        self.has_succeeded = False
        #: Whether this is a forked child's copy, whose lock and threads belong to the parent.
        self.is_inherited = False
        self._warned = self.has_warned_of_thrashing = False
        self._peaks: PeakWatch | None = None
        _runtimes.add(self)

    @property
    def peaks(self) -> PeakWatch:
        self._peaks = self._peaks or PeakWatch(self.device, self._limit.census)
        return self._peaks

    @property
    def is_working(self) -> bool:
        """Whether the calling thread is inside `run`."""
        with self.lock:
            return self._depth > 0

    def start_managing(self, managed: Managed) -> Manager:
        device, swap = self.device, memory_swap()
        if isinstance(device, Accelerator):
            homes: Homes = PinnedHomes(device, self.store, swap)
        else:
            assert isinstance(device, CpuDevice)
            homes = MappedHomes(device, self.store, swap, pool.mapper(), self._budget.disk_dir)
        assert self._limit.monitor is not None
        self.state = Manager(managed, device, homes, self._limit)
        self._limit.monitor.movable, self.peaks.is_managed = self.state.sharing, True
        return self.state

    def stop_managing(self, *, brings_back: bool = True) -> None:
        state, self.state = self.state, None
        if state is not None and self._limit.monitor is not None:
            self._limit.monitor.movable = FixedState()
            self._limit.share_with_state(None)
            state.close(brings_back=brings_back)

    def _new_ledger(self) -> Ledger:
        table = Table(self.device, self.store, side_stream=self.may_use_side_stream)
        return Ledger(table, self._limit, self._verifier)

    def begin_step(self, log: Log) -> None:
        self.activity += 1
        self.recover()
        self.run(self._begin_step, log)

    def _begin_step(self, log: Log) -> None:
        limit, table, state = self._limit, self.ledger.table, self.state
        had_failed = self.store.failure is not None
        self.store.retry_failed_tiers()
        self.store.release_unused_memory()
        if had_failed and self.store.failure is None:
            # The next failure is news again.
            self._warned = self.ledger.tier_fell_short = False
        if self._verifier.codes.has_changed:
            self.learner.forget_scripts()
        if state is not None:
            state.begin_block()
        link = link_of(self.store)
        least = functools.partial(self.learner.least_bytes, link is not None) if self.has_succeeded else None
        limit.begin_step(table.measured_bytes, least, was_short=table.stats.evicted)
        self.has_succeeded = True
        if state is not None and limit.monitor is not None:
            target_bytes, rate = limit.monitor.target_bytes, self.store.bytes_per_second
            share_bytes, link = state.sharing.plan(self.learner.expected, link, target_bytes, rate)
            limit.share_with_state(share_bytes)
        advice = self.learner.advise(limit.aim_bytes, drifts=limit.drifts, link=link)
        self.ledger.begin_step(log, advice)
        if self.may_use_side_stream:
            is_wanted = advice.pattern is None or advice.pattern.side_stream.wants_it()
            headroom = limit.monitor and limit.monitor.headroom
            # Each move of a weight would join the two streams. And its pool may be what fills the cache.
            is_in_the_way = (state and state.is_paging) or (headroom and headroom.is_tight)
            table.streams.has_side = is_wanted and not is_in_the_way

    def run(self, work: Callable[..., _T], *args: Any) -> _T:
        with self.lock:
            if self.is_interrupted:
                self.listeners.raise_failure()
                raise RuntimeError(
                    "This step was interrupted while the scheduler was moving its tensors. "
                    "Leave the `with` block, and run the step again."
                )
            table = self.ledger.table
            if table.stats.events is None and self.listeners.hooks:
                table.stats.events = []
            try:
                self._depth += 1
                with self._unobserved if self._depth == 1 else _compat.unobserved():
                    if self._deferred and self._depth == 1:
                        self._run_deferred()
                    result = work(*args)
            except Exception:
                table.log.close("the step has raised")
                raise
            except BaseException:
                # Ctrl-C can land between any two lines, so the counts can no longer be trusted.
                self.is_interrupted = True
                raise
            finally:
                self._depth -= 1
            if self._depth:
                return result
            events = table.stats.events
            if events:
                table.stats.events = []
        if self._deferred:
            self._try_deferred()
        if (table.transfers.fault or self.ledger.tier_fell_short) and not self._warned:
            self._warn_about_tiers()
        if events:
            for event in events:
                self.listeners.emit(event)
        return result

    def check_invariants(self) -> None:
        with self.lock:
            if not (self._depth or self._deferred or self.is_interrupted):
                saved = [each.value for step in self.steps if step.is_valid for each in step.saved_storages]
                invariants.check(self.ledger.table, saved)

    def inspect(self, read: Callable[[Any], _T], argument: Any) -> _T:
        with self.lock:
            return read(argument)

    def when_freed(self, work: Callable[[Any], None], argument: Any) -> object:
        """An object whose end calls `run_soon`.

        Ctrl-C during a kernel of backward is raised in the next Python code to run, which is this finalizer.
        In a `__del__` that would be before the first line, and Python would print it and go on. A generator
        is resumed inside its `try`.
        """
        finalizer = self._finalize(work, argument)
        next(finalizer)
        return finalizer

    def _finalize(self, work: Callable[[Any], None], argument: Any) -> Iterator[None]:
        try:
            try:
                yield
            except GeneratorExit:
                self.run_soon(work, argument)
        except BaseException as error:
            self.is_interrupted = True
            self.listeners.fail(error)

    @_compat.never_compiled
    def run_soon(self, work: Callable[[Any], None], argument: Any) -> None:
        if not self.is_inherited:
            self._deferred.append((work, argument))
            try:
                self._try_deferred()
            except BaseException as error:  # Python would print it and go on.
                self.is_interrupted = True
                self.listeners.fail(error)

    def _try_deferred(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if not (self._depth or self.is_interrupted):
                    self._depth = 1
                    try:
                        self._run_deferred()
                    finally:
                        self._depth = 0
            finally:
                self.lock.release()

    def _run_deferred(self) -> None:
        while self._deferred:
            work, argument = self._deferred.popleft()
            work(argument)

    def recover(self) -> None:
        """After an interruption, start a new ledger. Graphs that relied on the old one raise."""
        if self.is_interrupted:
            with self.lock:
                self._deferred.clear()
                old, self.ledger = self.ledger, self._new_ledger()
                old.table.clear()
                self.is_interrupted, self._depth = False, 0

    def _warn_about_tiers(self) -> None:
        self._warned = True
        cause = self.ledger.table.transfers.fault or self.store.failure or "the tiers are full"
        warnings.warn(
            f"Offloading has stopped short: {cause.rstrip('.')}. The step goes on by recomputing or "
            "keeping, which may be slower. Check the budget's host, disk and disk_dir.",
            RuntimeWarning,
            stacklevel=2,
        )

    def close(self) -> None:
        self.activity += 1
        self.stop_managing()
        if self._peaks is not None:
            self._peaks.close()
        if not self.is_inherited:
            with self.lock:
                self.store.close()
                self.ledger.table.streams.close()


def link_of(store: Store) -> Link | None:
    if not store.capacity_bytes:
        return None
    return Link(store.bytes_per_second, store.capacity_bytes, store.busy_seconds_per_byte, TRANSFER_SECONDS)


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
        runtime.is_inherited = True
        if (step := runtime.current_step()) is not None and step.native is not None:
            step.native.run.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
