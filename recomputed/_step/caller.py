"""The asyncio task that awaits a backward, as autograd's threads see it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

from offload import Device
from recomputed import _compat
from recomputed._step.worker import Worker

_T = TypeVar("_T")

CALLER_KEY = "recomputed.caller"
_DESERTED = "The scheduler, or the loop that awaited this backward, was closed before backward had ended."


class BackwardCancelled(RuntimeError):
    pass


class Caller:
    #: Spares a program with no asyncio a look-up at every unpack.
    ever_made = False

    def __init__(self, device: Device | None, worker: Worker) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        Caller.ever_made = True
        self._device, self._worker = device, worker
        self.cancelled = False
        #: Set while the loop is held, and lets it go on.
        self._release: threading.Event | None = None

    def check(self) -> None:
        if self.cancelled:
            raise BackwardCancelled("The task that awaited this backward was cancelled.")

    def on_this_stream(self) -> Callable[[], contextlib.AbstractContextManager[object]]:
        """Something that another thread can enter, to issue its work where this thread does."""
        device = self._device
        if device is None:
            return contextlib.nullcontext
        stream = device.current_stream()
        return lambda: device.use_stream(stream)

    def call(self, work: Callable[[], _T]) -> _T:
        """Run `work` on the loop's thread, where no other task can draw random numbers meanwhile.

        The loop's thread may need the ledger's lock, so the calling thread must not hold it.
        """
        if self._release is not None:
            return work()
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        same_stream = self.on_this_stream()

        def run() -> None:
            if future is None or not future.set_running_or_notify_cancel():
                return
            try:
                with same_stream():
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self._loop.call_soon_threadsafe(run, context=contextvars.copy_context())
        try:
            while not concurrent.futures.wait([future], timeout=1).done:
                if self._is_deserted() and future.cancel():
                    raise BackwardCancelled(_DESERTED)
            return future.result()
        finally:
            future = None  # type: ignore[assignment]  # An error's traceback holds this frame.

    def hold_loop(self) -> bool:
        """Keep the loop's tasks from running until `release_loop`. Return whether this call has done that."""
        if self._release is not None or threading.get_ident() == self._thread:
            return False
        is_held, release = threading.Event(), threading.Event()

        def wait() -> None:
            is_held.set()
            release.wait()

        self._release = release
        self._loop.call_soon_threadsafe(wait)
        while not is_held.wait(1):
            if self._is_deserted():
                raise BackwardCancelled(_DESERTED)
        return True

    def _is_deserted(self) -> bool:
        """`close` may have been called on the loop's thread, and waits for this backward to end."""
        return self._loop.is_closed() or self._worker.stopping

    def release_loop(self) -> None:
        release, self._release = self._release, None
        if release is not None:
            release.set()


def current_caller() -> Caller | None:
    return _compat.get_inherited(CALLER_KEY) if Caller.ever_made else None  # type: ignore[no-any-return]
