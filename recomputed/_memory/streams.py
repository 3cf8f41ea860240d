"""Orders the program's streams and the side stream. On a CPU there is nothing to order.

    program   ... node 7 ... | unpack | node 6 ........ (wait) node 5
    side                       (wait) replay for node 5 ... fence

An allocator hands a freed block to the next op on the stream that allocated it. So a block that another
stream has touched may be freed only once its own stream waits for that work.

The host runs far ahead of the device, so it seldom finds an event complete. What counts here is which waits
have been issued. A fence ends one stretch of the side stream's work, and fences are numbered from 1. The
engine says when to wait (`_native/engine/streams.h`), and names the hazard.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator

from offload import Device, Event, Stream
from offload.device import Accelerator

# Below `DEBUG`, since a step has hundreds of waits.
_trace = functools.partial(logging.getLogger("recomputed").log, logging.DEBUG // 2)


class Streams:
    def __init__(self, device: Device) -> None:
        self._device = device
        #: Every stream that the program has been seen on. Any of them may own, write or read a value.
        self._program: list[Stream] = []
        self._side: Stream | None = None
        #: The latest fence that the program waits for. A new stream inherits that by `join`.
        self._passed = 0
        #: Those after it, unless they are still open.
        self._fences: dict[int, Event] = {}

    def note_current(self, hazard: str) -> int:
        """Return how many streams the program has."""
        current = self._device.current_stream()
        if current not in self._program:
            _trace("a stream is new, in case %s", hazard)
            self._program.append(current)
        return len(self._program)

    def everyone(self) -> list[Stream]:
        return self._program if self._side is None else [*self._program, self._side]

    def join(self, hazard: str) -> None:
        """Order the program's streams among themselves."""
        _trace("the program's streams wait for each other, in case %s", hazard)
        marks = [stream.record() for stream in self._program]
        for stream in self._program:
            for mark in marks:
                stream.wait_on(mark)

    def wait_for(self, fence: int, hazard: str) -> int:
        """Return the latest fence that all of the program's work now follows."""
        _trace("the program waits for the side stream, since %s", hazard)
        event = self._event_of(fence)
        for stream in self._program:
            stream.wait_on(event)
        # An open fence has more work to come, which this wait does not cover.
        if fence in self._fences:
            for number in range(self._passed + 1, fence + 1):
                self._fences.pop(number, None)
            self._passed = fence
        return self._passed

    def events_before_copy(self, fence: int) -> list[Event]:
        """For all work that may have written a value, other than the current stream's."""
        current = self._device.current_stream()
        events = [stream.record() for stream in self._program if stream != current]
        return [*events, self._event_of(fence)] if fence > self._passed else events

    def _event_of(self, fence: int) -> Event:
        assert self._side is not None
        return self._fences[fence] if fence in self._fences else self._side.record()

    @contextlib.contextmanager
    def on_side(self, fence: int) -> Iterator[None]:
        side = self._side = self._side or self._device.new_stream()
        self._hold_side_back(side)
        try:
            with self._device.use_stream(side):
                yield
        finally:
            self._fences[fence] = side.record()

    def _hold_side_back(self, side: Stream) -> None:
        # The inputs have to be there, and backward may still be reading blocks that the side stream's pool
        # has got back.
        for stream in self._program:
            side.wait_on(stream.record())

    def forget(self) -> None:
        """Start afresh. Only when nothing is held."""
        if self._side is not None:
            self._hold_side_back(self._side)
        self._program.clear()

    def close(self) -> None:
        """No other stream could ever use what is cached in the side stream's pool."""
        if self._side is not None and isinstance(self._device, Accelerator):
            self._device.empty_cache()
