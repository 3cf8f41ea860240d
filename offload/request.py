"""One read or write of the spill file, shared between its caller and the service thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from offload.spill_file import span_bytes


class Request:
    """Queued, then claimed once (by the service or by a cancellation), then finished.

    There is no mutex here, since finalizers that cancel requests can run at any point on any thread.
    """

    def __init__(
        self,
        *,
        is_read: bool,
        offset: int,
        address: int,
        nbytes: int,
        memory: object,
        after: Request | None = None,
        finish_up: Callable[[], None] | None = None,
    ) -> None:
        self.is_read = is_read
        self.offset = offset
        self.address = address
        self.nbytes = nbytes
        self.span = span_bytes(address, nbytes)
        #: For a read, the write that it must follow.
        self.after = after
        #: Runs on the service thread once the bytes have moved.
        self.finish_up = finish_up
        self.error: str | None = None
        self.finished = False
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        self.finished_at: float | None = None
        self._claim: dict[None, bool] = {}
        self._callbacks: list[Callable[[], None]] = []
        self._gate = threading.Lock()
        self._gate.acquire()
        self._memory: object = None
        self._hold_memory(memory)

    @property
    def is_claimed(self) -> bool:
        return bool(self._claim)

    def claim(self, *, to_run: bool) -> bool:
        """Whether the first claim, this one or an earlier one, was of this kind."""
        return self._claim.setdefault(None, to_run) == to_run

    def finish(self, error: str | None = None) -> None:
        if self.finished:
            return
        # Before anyone is told, so that a waiter's own reference is the last.
        self._memory = self.finish_up = None
        self.error = error
        self.finished_at = time.perf_counter()
        self.finished = True
        try:
            self._gate.release()
        except RuntimeError:  # Two cancellations at once.
            return
        for callback in self._callbacks:
            callback()

    def block(self) -> None:
        if not self.finished:
            with self._gate:
                pass

    def call_when_finished(self, callback: Callable[[], None]) -> None:
        """`callback` runs at least once, on any thread."""
        self._callbacks.append(callback)
        if self.finished:
            callback()

    def _hold_memory(self, memory: object) -> None:
        # The system call sees only an address, and its caller may drop everything while it runs.
        self._memory = memory
