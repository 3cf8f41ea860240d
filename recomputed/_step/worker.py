"""One long-lived thread that runs jobs in turn.

The threads of `concurrent.futures` are joined at exit with all their queued work, which would delay it.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

_Job = tuple[concurrent.futures.Future[Any], Callable[[], Any]]
# A thread that is inside a kernel when the interpreter ends aborts the process, so it gets a moment.
_GRACE_SECONDS = 2.0


class Worker:
    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.stopping = False
        weakref.finalize(self, self._jobs.put, None).atexit = False
        _workers.add(self)

    def submit(self, job: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        if self._thread is None or not self._thread.is_alive():  # A forked child inherits a dead one.
            self._thread = threading.Thread(target=_serve, args=(self._jobs,), name=self._name, daemon=True)
            self._thread.start()
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._jobs.put((future, job))
        return future

    def close(self, timeout_seconds: float | None = None) -> None:
        self.stopping = True
        thread, self._thread = self._thread, None
        if thread is not None and thread.is_alive():
            self._jobs.put(None)
            if thread is not threading.current_thread():
                thread.join(timeout_seconds)


def _serve(jobs: queue.SimpleQueue[_Job | None]) -> None:
    while _run_next(jobs):
        pass


def _run_next(jobs: queue.SimpleQueue[_Job | None]) -> bool:
    entry = jobs.get()
    if entry is None:
        return False
    future, job = entry
    del entry
    if future.set_running_or_notify_cancel():
        try:
            result = job()
        except BaseException as error:
            del job
            future.set_exception(error)
            del future  # The error's traceback holds this frame.
        else:
            del job
            future.set_result(result)
    return True


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


@atexit.register
def _stop_workers() -> None:
    for worker in list(_workers):
        worker.close(_GRACE_SECONDS)
