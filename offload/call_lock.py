"""A reentrant lock that can tell a finalizer that it has interrupted a call."""

from __future__ import annotations

import threading


class CallLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0

    @property
    def is_held(self) -> bool:
        """By any thread, this one included."""
        return self._depth > 0

    def try_enter(self) -> bool:
        """Enter only if no call is under way, on this thread or another."""
        if self._depth or not self._lock.acquire(blocking=False):
            return False
        self._depth += 1
        return True

    def leave(self) -> None:
        self._depth -= 1
        self._lock.release()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exc_info: object) -> None:
        self.leave()
