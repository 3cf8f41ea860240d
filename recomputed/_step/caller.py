"""The asyncio task that awaits a backward, as autograd's threads see it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
from collections.abc import Callable
from typing import TypeVar

from offload import Device
from recomputed import _compat

_T = TypeVar("_T")

CALLER_KEY = "recomputed.caller"


class BackwardCancelled(RuntimeError):
    pass


class Caller:
    #: Spares a program with no asyncio a look-up at every unpack.
    ever_made = False

    def __init__(self, device: Device | None) -> None:
        self._loop = asyncio.get_running_loop()
        Caller.ever_made = True
        self._device = device
        self.cancelled = False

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
        future: concurrent.futures.Future[_T] = concurrent.futures.Future()
        same_stream = self.on_this_stream()

        def run() -> None:
            try:
                with same_stream():
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self._loop.call_soon_threadsafe(run, context=contextvars.copy_context())
        try:
            while not concurrent.futures.wait([future], timeout=1).done:
                if self._loop.is_closed():
                    raise BackwardCancelled("The loop that awaited this backward has closed.")
            return future.result()
        finally:
            future = None  # type: ignore[assignment]  # An error's traceback holds this frame.


def current_caller() -> Caller | None:
    return _compat.get_inherited(CALLER_KEY) if Caller.ever_made else None  # type: ignore[no-any-return]
