"""The transfer service: one asyncio loop on one daemon thread, alive while anyone holds a lease on it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import selectors
import sys
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# A coroutine that blocks, or ignores its cancellation, must not hang whoever closes last.
_SHUTDOWN_SECONDS = 5.0


class _LoopThread(threading.Thread):
    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        # A forked child shares its parent's epoll set, and would edit it on cleaning up. poll keeps none.
        self.loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.pid = os.getpid()
        self.leases = 0
        self.retired = False

    def start(self) -> None:
        try:
            super().start()
        except RuntimeError:
            self.loop.close()
            raise

    def run(self) -> None:
        try:
            while True:
                # SystemExit from a coroutine has reached its future, and must not end everyone's transfers.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()
                if self.retired:
                    break
            if tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=_SHUTDOWN_SECONDS))
        finally:
            self.loop.close()


class _ServiceThread(_LoopThread):
    """The one that serves the disk."""


class Lease:
    """Keeps a loop running until it is closed or dropped."""

    def __init__(self, thread: _LoopThread) -> None:
        self.loop: asyncio.AbstractEventLoop = thread.loop
        self._thread = thread
        self._release = weakref.finalize(self, _release, thread)
        self._release.atexit = False

    def run_coroutine(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        """Run `coroutine` on the loop. While it computes or blocks on the service's, no transfer starts."""
        if not self._release.alive or self._thread.pid != os.getpid():
            coroutine.close()
            raise RuntimeError(
                "this lease on the transfer service is closed, or belongs to the parent process"
            )
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def close(self) -> None:
        """Give the lease up. The last one cancels the remaining coroutines and ends the thread."""
        may_wait = not (isinstance(threading.current_thread(), _LoopThread) or sys.is_finalizing())
        if self._release() and may_wait:
            self._thread.join(_SHUTDOWN_SECONDS)


# Reentrant, because a lease's finalizer can run while this thread holds it.
_lock = threading.RLock()
_current: _ServiceThread | None = None
_inherited: list[_ServiceThread | None] = []


def acquire() -> Lease:
    """Start the service if it is not running, and keep it running."""
    global _current
    with _lock:
        while True:
            thread = _current
            if thread is None or thread.retired:
                thread = _ServiceThread("offload-transfers")
                thread.start()
                _current = thread
            thread.leases += 1
            if not thread.retired:  # A finalizer may have released the last lease since the check above.
                return Lease(thread)


def acquire_own_loop(name: str) -> Lease:
    """A loop on a thread of its own, for coroutines that may block on someone who waits for the disk."""
    thread = _LoopThread(name)
    thread.start()
    thread.leases = 1
    return Lease(thread)


def on_service_thread() -> bool:
    return isinstance(threading.current_thread(), _ServiceThread)


def _release(thread: _LoopThread) -> bool:
    """Returns whether that was the last lease."""
    if thread.pid != os.getpid():
        return False
    with _lock:
        thread.leases -= 1
        if thread.leases:
            return False
        thread.retired = True
    with contextlib.suppress(RuntimeError):  # The loop has closed already.
        thread.loop.call_soon_threadsafe(thread.loop.stop)
    return True


def _start_afresh_in_child() -> None:
    global _current, _lock
    # The parent's loop looks as if it were running, so it can be neither closed nor quietly collected.
    _inherited.append(_current)
    _current, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)
