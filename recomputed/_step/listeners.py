"""Calls the user's prefetch hooks, and carries failures from the background to the training loop."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import inspect
from collections.abc import Awaitable, Callable

from torch.utils.hooks import RemovableHandle

from offload import service
from recomputed._memory.stats import PrefetchEvent
from recomputed._step.tasks import in_block

Hook = Callable[[PrefetchEvent], object]

#: A hook that waits for the queue must not wait for the hooks.
_in_hook = contextvars.ContextVar("in_hook", default=False)


class Listeners:
    def __init__(self) -> None:
        self.hooks: collections.OrderedDict[int, Hook] = collections.OrderedDict()
        self.failures: collections.deque[BaseException] = collections.deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lease: service.Lease | None = None
        #: Coroutines of `async` hooks that are still running, and whether each is on the caller's loop.
        self._running: dict[concurrent.futures.Future[None], bool] = {}

    def register(self, hook: Hook) -> RemovableHandle:
        handle = RemovableHandle(self.hooks)
        self.hooks[handle.id] = hook
        return handle

    def use_running_loop(self) -> None:
        self._loop = asyncio.get_running_loop()

    def emit(self, event: PrefetchEvent) -> None:
        for hook in list(self.hooks.values()):
            result = hook(event)
            if inspect.isawaitable(result):
                self._start(result)

    def _start(self, awaitable: Awaitable[object]) -> None:
        coroutine = _reporting(awaitable, self.failures)
        loop = self._loop
        on_caller = loop is not None and loop.is_running()
        if loop is not None and on_caller:
            future = asyncio.run_coroutine_threadsafe(coroutine, loop)
        else:
            # Not the disk's loop: a hook may wait for the ledger, whose holder may be waiting for the disk.
            self._lease = self._lease or service.acquire_own_loop("recomputed-hooks")
            future = self._lease.run_coroutine(coroutine)
        self._running[future] = on_caller
        future.add_done_callback(self._running.pop)

    def fail(self, error: BaseException) -> None:
        self.failures.append(error)

    def withdraw(self, error: BaseException | None) -> None:
        """It has reached the program by another way."""
        with contextlib.suppress(ValueError):
            self.failures.remove(error)  # type: ignore[arg-type]

    def raise_failure(self) -> None:
        if self.failures:
            first = self.failures.popleft()
            self.failures.clear()
            raise first

    def wait(self) -> None:
        if _in_hook.get():
            return
        # Those on the caller's loop may need this very thread in order to run.
        concurrent.futures.wait([f for f, on_caller in self._running.copy().items() if not on_caller])
        self.raise_failure()

    async def wait_async(self) -> None:
        if _in_hook.get():
            return
        while self._running:
            await asyncio.wait([asyncio.wrap_future(future) for future in self._running.copy()])
        self.raise_failure()

    def cancel(self) -> None:
        for future in self._running.copy():
            future.cancel()
        # A hook that is already running reports to the old queue, and not to the next step.
        self.failures = collections.deque()

    def close(self) -> None:
        self.cancel()
        if self._lease is not None:
            self._lease.close()
            self._lease = None


async def _reporting(awaitable: Awaitable[object], failures: collections.deque[BaseException]) -> None:
    in_block.set(None)
    _in_hook.set(True)
    try:
        await awaitable
    except Exception as error:
        failures.append(error)
