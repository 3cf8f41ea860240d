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
from offload.host_memory import available_host_bytes
from recomputed import _torch
from recomputed._budget.budget import MemoryBudget
from recomputed._budget.monitor import Monitor
from recomputed._budget.sizes import resolve
from recomputed._ledger.books import Books
from recomputed._ledger.ledger import TRANSFER_SECONDS, UNLIMITED, Ledger
from recomputed._ledger.tally import Tally
from recomputed._ledger.verify import Verifier
from recomputed._plan.headroom import Headroom
from recomputed._plan.learner import Follower, Learner
from recomputed._plan.trace import Link
from recomputed._step.listeners import Listeners

_T = TypeVar("_T")

# Pinned memory cannot be swapped out, and data loaders need RAM too.
_DEFAULT_HOST = "50%"


class Runtime:
    def __init__(self, device: Device, budget: MemoryBudget, listeners: Listeners, side_stream: bool) -> None:
        self.device = device
        self.listeners = listeners
        self.store = _open_store(device, budget)
        self.learner = Learner()
        self.headroom = Headroom()
        #: Rises whenever the program comes back, which tells background work to stop.
        self.activity = 0
        self._budget = budget
        self._side_stream = side_stream
        self._monitor = None if budget.total is None else Monitor(device)
        self._verifier = Verifier()
        self.ledger = self._new_ledger()
        self._lock = threading.RLock()
        self._depth = 0
        # Making one costs more than entering it, and the lock keeps this one to a thread at a time.
        self._unobserved = _torch.unobserved()
        self._deferred: collections.deque[tuple[Callable[[Any], None], Any]] = collections.deque()
        self._interrupted = False
        #: Whether this is a forked child's copy, whose lock and threads belong to the parent.
        self.is_inherited = False
        self._warned = False
        _runtimes.add(self)

    def _new_ledger(self) -> Ledger:
        books = Books(self.device, self.store, side_stream=self._side_stream)
        return Ledger(books, self._monitor, self._verifier)

    def begin_step(self) -> Follower:
        self.recover()
        return self.run(self._begin_step)

    def _begin_step(self) -> Follower:
        budget, ledger, books = self._budget, self.ledger, self.ledger.books
        capacity = functools.cache(self.device.capacity_bytes)
        activation_bytes = UNLIMITED if budget.activations is None else resolve(budget.activations, capacity)
        limit_bytes = min(activation_bytes, ledger.known_fit_bytes)
        if self._monitor is not None and budget.total is not None:
            total_bytes = resolve(budget.total, capacity)
            self._monitor.begin_step(total_bytes, books.measured_bytes, was_short=books.tally.evicted)
            limit_bytes = min(limit_bytes, self._monitor.target_bytes)
        books.tally = Tally(self.device)
        books.victims.prune(len(books.held))
        ledger.begin_step(activation_bytes)
        follower = self.learner.follow(
            limit_bytes, drifts=limit_bytes != budget.activations, link=self._link()
        )
        ledger.expected_uses = follower.expected_uses
        return follower

    def _link(self) -> Link | None:
        store = self.store
        if not store.capacity_bytes:
            return None
        return Link(
            store.bytes_per_second, store.capacity_bytes, store.busy_seconds_per_byte, TRANSFER_SECONDS
        )

    def run(self, work: Callable[..., _T], *args: Any) -> _T:
        with self._lock:
            if self._interrupted:
                self.listeners.raise_failure()
                raise RuntimeError(
                    "This step was interrupted while the scheduler was moving its tensors. "
                    "Leave the `with` block, and run the step again."
                )
            books = self.ledger.books
            if books.events is None and self.listeners.hooks:
                books.events = []
            try:
                self._depth += 1
                with self._unobserved if self._depth == 1 else _torch.unobserved():
                    if self._deferred:
                        self._run_deferred()
                    result = work(*args)
            except Exception:
                raise
            except BaseException:
                # Ctrl-C can land between any two lines, so the counts can no longer be trusted.
                self._interrupted = True
                raise
            finally:
                self._depth -= 1
            if self._depth:
                return result
            events = books.events
            if events:
                books.events = []
        if self._deferred:
            self._try_deferred()
        if (books.tier_fault or self.ledger.tier_fell_short) and not self._warned:
            self._warn_about_tiers()
        if events:
            for event in events:
                self.listeners.emit(event)
        return result

    def inspect(self, read: Callable[[Any], _T], argument: Any) -> _T:
        with self._lock:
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
            self._interrupted = True
            self.listeners.fail(error)

    @_torch.never_compiled
    def run_soon(self, work: Callable[[Any], None], argument: Any) -> None:
        if not self.is_inherited:
            self._deferred.append((work, argument))
            try:
                self._try_deferred()
            except BaseException as error:  # Python would print it and go on.
                self._interrupted = True
                self.listeners.fail(error)

    def _try_deferred(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if not (self._depth or self._interrupted):
                    self._depth = 1
                    try:
                        self._run_deferred()
                    finally:
                        self._depth = 0
            finally:
                self._lock.release()

    def _run_deferred(self) -> None:
        while self._deferred:
            work, argument = self._deferred.popleft()
            work(argument)

    def recover(self) -> None:
        """After an interruption, start a new ledger. Graphs that relied on the old one raise."""
        if self._interrupted:
            with self._lock:
                self._deferred.clear()
                old, self.ledger = self.ledger, self._new_ledger()
                old.books.clear()
                self._interrupted, self._depth = False, 0

    def _warn_about_tiers(self) -> None:
        self._warned = True
        cause = self.ledger.books.tier_fault or self.store.failure or "the tiers are full"
        warnings.warn(
            f"Offloading has stopped short: {cause.rstrip('.')}. The step goes on by recomputing or "
            "keeping, which may be slower. Check the budget's host, disk and disk_dir.",
            RuntimeWarning,
            stacklevel=2,
        )

    def close(self) -> None:
        self.activity += 1
        if not self.is_inherited:
            with self._lock:
                self.store.close()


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
