"""On a CPU, frees the room that unannounced reads take, such as those of NumPy."""

from __future__ import annotations

import threading
import weakref

from recomputed._state.pager import Pager

# No read pages a file in faster than this.
_BYTES_PER_SECOND = 2e10
_LEAST_SECONDS, _MOST_SECONDS = 5e-4, 0.05
#: It acts once the process is this close to `total`, and has grown by that much.
NEAR_BYTES, _GROWTH_BYTES = 64 << 20, 1 << 20


class Watcher:
    def __init__(self, pager: Pager) -> None:
        self._pager = weakref.ref(pager)
        self._is_wanted, self._is_closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="recomputed-state", daemon=True)
        self._swept_bytes = 0
        self.stop = weakref.finalize(pager, self._stop)

    def set(self, is_wanted: bool) -> None:
        if is_wanted and self._thread.ident is None:
            self._thread.start()
        (self._is_wanted.set if is_wanted else self._is_wanted.clear)()

    def close(self) -> None:
        self.stop()
        if self._thread.is_alive():
            self._thread.join()

    def _stop(self) -> None:
        self._is_closed.set()
        self._is_wanted.set()

    def _watch(self) -> None:
        seconds = 0.0
        while not self._is_closed.wait(seconds) and self._is_wanted.wait():
            seconds = min(max(self._look() / _BYTES_PER_SECOND, _LEAST_SECONDS), _MOST_SECONDS)

    def _look(self) -> int:
        """Return the room that is left."""
        pager = self._pager()
        if pager is None or self._is_closed.is_set():
            self._stop()
            return 0
        with pager.working():
            room_bytes = pager.total_bytes - pager.device.used_bytes()
            if room_bytes < NEAR_BYTES and pager.rest_bytes > self._swept_bytes + _GROWTH_BYTES:
                pager.homes.sweep()
                self._swept_bytes = pager.rest_bytes
            self._swept_bytes = min(self._swept_bytes, pager.rest_bytes)
        return room_bytes
