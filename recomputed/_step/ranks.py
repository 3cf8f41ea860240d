"""Stops all ranks when a step fails on one, since the others would wait for its collectives for ever.

    the rank that fails   posts the cause in the process group's store, and waits a moment for the others
    each other rank       has a thread that looks there twice a second, and makes its step raise that cause

Each rank then posts how many collectives it has begun. If all agree, the process groups are as good as
before, and the job may go on, for example with a smaller batch. If not, some rank is inside a collective that
will never end, or the next ones would pair up wrongly. So the groups are aborted, which also wakes that rank.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.utils.checkpoint import CheckpointError

from offload import OffloadError
from recomputed._compat import groups
from recomputed._errors import BudgetError
from recomputed._step.block import Block
from recomputed._step.listeners import Listeners

_LOOK_SECONDS, _POLL_SECONDS, _PATIENCE_SECONDS = 0.5, 0.02, 5.0
_ABORTED = (
    "The ranks stopped at different collectives, so their process groups have been aborted. Start the job "
    "again, or call destroy_process_group() and init_process_group()."
)


class _Watch:
    def __init__(self) -> None:
        self._world: Callable[[], object] = lambda: None
        #: How many default groups this rank has had in the store, and how many failures in the last of them.
        #: They keep the keys apart.
        self._generation = self._round = 0
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._schedulers: weakref.WeakSet[Listeners] = weakref.WeakSet()
        #: Another rank's failure, from when it is known until this rank has raised it.
        self._cause: Exception | None = None
        self._is_aborted = False

    def enter(self, listeners: Listeners) -> None:
        self._schedulers.add(listeners)
        self._follow_world()
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._look_out, name="recomputed-ranks", daemon=True)
            self._thread.start()
        if (cause := self._cause) is not None:
            raise self.settle(cause, lambda: False) or cause

    def _follow_world(self) -> None:
        """A new default group owes nothing to the failures of the last one, even in the same store."""
        if self._world() is not dist.group.WORLD:
            with self._lock:
                self._generation = groups.store_under("recomputed").add(f"groups of {dist.get_rank()}", 1)
                self._world, self._round = weakref.ref(dist.group.WORLD), 0
                self._forget()

    def _forget(self) -> None:
        for listeners in self._schedulers:
            listeners.withdraw(self._cause)
        self._cause, self._is_aborted = None, False

    def leave(self, listeners: Listeners) -> None:
        self._schedulers.discard(listeners)

    def settle(self, error: Exception, is_shared: Callable[[], bool]) -> Exception | None:
        """For an error that has ended a step. Returns the one to raise in its place, if any."""
        # The store may be gone, with the rank that served it.
        with self._lock, contextlib.suppress(dist.DistError):
            self._follow_world()
            store = self._store()
            is_ours = (
                isinstance(error, BudgetError | CheckpointError | OffloadError) and error is not self._cause
            )
            if is_ours and is_shared():
                notice = [
                    dist.get_rank(),
                    type(error).__name__,
                    str(error),
                    getattr(error, "needed_bytes", None),
                ]
                store.compare_set("cause", "", json.dumps([*notice, groups.count_collectives()]))
            elif not store.check(["cause"]):
                return None
            elif not is_ours and isinstance(error, RuntimeError):
                self._cause = self._cause or _error_from(store.get("cause"))
            self._agree(store)
        cause, was_aborted = self._cause, self._is_aborted
        self._forget()
        raised = (
            cause
            if cause and isinstance(error, RuntimeError) and not isinstance(error, BudgetError)
            else error
        )
        if was_aborted:
            raised.add_note(_ABORTED)
        return None if raised is error else raised

    def _store(self) -> Any:
        return groups.store_under(f"recomputed/failure {self._generation}.{self._round}")

    def _agree(self, store: Any) -> None:
        self._round += 1
        keys = [str(rank) for rank in range(dist.get_world_size())]
        is_whole, counts = False, groups.count_collectives()
        try:
            if not self._is_aborted:
                store.set(str(dist.get_rank()), json.dumps(counts))
                deadline = time.monotonic() + _PATIENCE_SECONDS
                while not (store.check(keys) or store.check(["aborted"])) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                is_whole = store.check(keys) and all(
                    count == counts.get(name, count)
                    for key in keys
                    for name, count in json.loads(store.get(key)).items()
                )
        finally:
            # One verdict for all: a rank may be in time for some of the others, and too late for the rest.
            if store.compare_set("verdict", "", "whole" if is_whole else "aborted") != b"whole":
                self._abort(store)

    def _abort(self, store: Any) -> None:
        if not self._is_aborted:
            self._is_aborted = True
            store.compare_set("verdict", "", "aborted")
            store.set("aborted", "")
            groups.abort_all()

    def _look_out(self) -> None:
        while not self._stop.wait(_LOOK_SECONDS) and self._schedulers and _has_peers():
            # The program may destroy the group at any time.
            with self._lock, contextlib.suppress(dist.DistError, ValueError):
                if self._world() is dist.group.WORLD:
                    self._look(self._store())

    def _look(self, store: Any) -> None:
        if not store.check(["cause"]):
            return
        notice, own = store.get("cause"), groups.count_collectives()
        leads = [own[name] - count for name, count in json.loads(notice)[-1].items() if name in own]
        is_stuck = max(leads) > 0 or store.check(["aborted"])
        # A rank that is behind may yet stop at the very same place.
        if self._cause is None and (is_stuck or min(leads) == 0):
            self._cause = _error_from(notice)
            for listeners in self._schedulers:
                listeners.fail(self._cause)
        if is_stuck:
            self._abort(store)

    def close(self) -> None:
        self._stop.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(_PATIENCE_SECONDS)


def _has_peers() -> bool:
    """torch's fake backend has many ranks, but one process and no store."""
    return groups.has_other_ranks() and dist.get_backend() != "fake"


def _error_from(notice: bytes) -> Exception:
    rank, kind, message, needed_bytes, _ = json.loads(notice)
    text = f"Rank {rank} has failed, and so this rank stops too. Its {kind} says: {message}"
    return BudgetError(text, needed_bytes) if kind == BudgetError.__name__ else RuntimeError(text)


_watch = _Watch()
atexit.register(_watch.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watch.__init__)  # type: ignore[misc]


def before_block(listeners: Listeners) -> None:
    if _has_peers():
        _watch.enter(listeners)


def after_failure(error: BaseException | None, block: Block) -> None:
    """Raises, if the true cause is another rank's."""
    if not isinstance(error, Exception):
        return
    if _has_peers() and (cause := _watch.settle(error, block.involves_other_ranks)) is not None:
        raise cause from error


def close(listeners: Listeners) -> None:
    _watch.leave(listeners)
