"""Disk faults and forced orderings, injected at the system calls that the spill file makes."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from unittest import mock

from offload import libc
from offload.disk_queue import DiskQueue
from offload.request import Request
from offload.service import on_service_thread

_CALLS = {"write": "pwritev", "read": "preadv"}


@contextlib.contextmanager
def failing(kind: str, code: int = errno.EIO, *, after: int = 0) -> Iterator[None]:
    """Every "write", "read" or "grow" but the first `after` fails with `code`."""
    owner, name = (libc, "fallocate") if kind == "grow" else (os, _CALLS[kind])
    real, passes = getattr(owner, name), iter(range(after))

    def call(*args):
        if next(passes, None) is None:
            raise OSError(code, os.strerror(code))
        return real(*args)

    with mock.patch.object(owner, name, call):
        yield


@contextlib.contextmanager
def short(kind: str) -> Iterator[None]:
    """Every "write" or "read" stops a page early."""
    real = getattr(os, _CALLS[kind])

    def call(fd, buffers, offset):
        return real(fd, [*buffers[:-1], buffers[-1][:-4096]], offset)

    with mock.patch.object(os, _CALLS[kind], call):
        yield


@contextlib.contextmanager
def instant_disk() -> Iterator[None]:
    """Every read and write ends before its caller goes on, so nothing depends on how threads take turns."""
    submit = DiskQueue.submit

    def submit_and_wait(queue: DiskQueue, request: Request, priority: float = 0) -> None:
        submit(queue, request, priority)
        if not on_service_thread():
            queue.wait(request)

    with mock.patch.object(DiskQueue, "submit", submit_and_wait):
        yield


class HeldDisk:
    """Holds the service thread inside its next read or write until `release`, and logs every call."""

    def __init__(self, *kinds: str) -> None:
        #: (kind, offset, bytes), in order.
        self.calls: list[tuple[str, int, int]] = []
        self._kinds = kinds or ("write", "read")
        self._entered = threading.Event()
        self._released = threading.Event()
        self._patches = contextlib.ExitStack()

    def wait_until_entered(self) -> None:
        assert self._entered.wait(60), "the disk was never reached"

    def release(self) -> None:
        self._released.set()

    @contextlib.contextmanager
    def released_by_waiting(self) -> Iterator[None]:
        """Release the disk at the moment when a caller blocks on it, and no sooner."""
        block = Request.block

        def release_and_block(request: Request) -> None:
            if not request.finished:
                self.release()
            block(request)

        with mock.patch.object(Request, "block", release_and_block):
            yield

    def __enter__(self) -> HeldDisk:
        for kind in ("write", "read"):
            self._patches.enter_context(mock.patch.object(os, _CALLS[kind], self._held(kind)))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()
        self._patches.close()

    def _held(self, kind: str):
        real = getattr(os, _CALLS[kind])

        def call(fd, buffers, offset):
            self.calls.append((kind, offset, sum(map(len, buffers))))
            if kind in self._kinds:
                self._entered.set()
                self._released.wait()
            return real(fd, buffers, offset)

        return call
