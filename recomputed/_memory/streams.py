"""Orders the program's streams and the side stream. On a CPU there is nothing to order.

    program   ... node 7 ... | unpack | node 6 ........ (wait) node 5
    side                       (wait) replay for node 5 ... fence

An allocator hands a freed block to the next op on the stream that allocated it. So a block that another
stream has touched may be freed only once its own stream waits for that work.

The host runs far ahead of the device, so it seldom finds an event complete. What counts here is which waits
have been issued.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from offload import Device, Event, Stream
from offload.device import Accelerator
from recomputed._graph.log import Log
from recomputed._graph.rows import Row


class Fence:
    """The end of one stretch of side-stream work, or of as much of it as has been issued."""

    def __init__(self, stream: Stream, number: int) -> None:
        self.number = number
        self._stream = stream
        self._event: Event | None = None

    def close(self) -> None:
        self._event = self._stream.record()

    def event(self) -> Event:
        return self._stream.record() if self._event is None else self._event


class Streams:
    def __init__(self, device: Device, *, use_side: bool) -> None:
        self._device = device
        self.log = Log()
        self.active = device.is_accelerator
        self.has_side = use_side and self.active
        #: Every stream that the program has been seen on. Any of them may own, write or read a value.
        self._program: list[Stream] = []
        self._side: Stream | None = None
        self._last_fence: Fence | None = None
        #: The number of the latest fence that the program waits for. A new stream inherits that by `join`.
        self._passed = 0
        #: Set while work is being issued on the side stream.
        self.fence: Fence | None = None

    def note_current(self) -> None:
        if self.active and self.fence is None:
            current = self._device.current_stream()
            if current not in self._program:
                self._program.append(current)
            if len(self._program) > 1:
                self.log.close("the program used several streams")

    @property
    def is_single(self) -> bool:
        return len(self._program) <= 1

    def forget(self) -> None:
        """Start afresh. Only for a ledger that holds nothing."""
        if self._side is not None:
            # Blocks may still go back to the pools of the streams forgotten here, or have just left them.
            self.wait_for_side()
            self._hold_side_back(self._side)
        self._program.clear()

    def close(self) -> None:
        """No other stream could ever use what is cached in the side stream's pool."""
        if self._side is not None and isinstance(self._device, Accelerator):
            self._device.empty_cache()

    def everyone(self) -> list[Stream]:
        return self._program if self._side is None else [*self._program, self._side]

    def work_elsewhere(self) -> list[Event]:
        """Events for the program's work so far on streams other than the current one."""
        current = self._device.current_stream()
        return [stream.record() for stream in self._program if stream != current]

    def join(self) -> None:
        """Order the program's streams among themselves, before one touches or reuses another's block."""
        if len(self._program) > 1:
            marks = [stream.record() for stream in self._program]
            for stream in self._program:
                for mark in marks:
                    stream.wait_on(mark)

    def has_passed(self, fence: Fence) -> bool:
        """Whether all that the program issues from now on follows `fence`."""
        return fence.number <= self._passed

    def wait_for(self, fence: Fence | None) -> None:
        if fence is not None and not self.has_passed(fence):
            assert self._last_fence is not None
            self.log.add(Row.WAIT, self._last_fence.number - fence.number)
            event = fence.event()
            for stream in self._program:
                stream.wait_on(event)
            self._mark_passed(fence)

    def _mark_passed(self, fence: Fence) -> None:
        # An open fence has more work to come, which this wait does not cover.
        if fence is not self.fence:
            self._passed = fence.number

    def wait_for_side(self) -> None:
        """Call it before the program may write what replays read, as an optimizer does."""
        # The stream of the caller of backward may be one that no op has run on.
        self.note_current()
        self.wait_for(self._last_fence)

    @contextlib.contextmanager
    def on_side(self) -> Iterator[None]:
        if not self.has_side or self.fence is not None:
            yield
            return
        if self._side is None:
            self._side = self._device.new_stream()
        self._hold_side_back(self._side)
        number = 1 if self._last_fence is None else self._last_fence.number + 1
        fence = self.fence = self._last_fence = Fence(self._side, number)
        self.log.add(Row.SIDE_STREAM, True)
        try:
            with self._device.use_stream(self._side):
                yield
        finally:
            self.fence = None
            fence.close()
            self.log.add(Row.SIDE_STREAM, False)

    def _hold_side_back(self, side: Stream) -> None:
        # The inputs have to be there, and backward may still be reading blocks that the side stream's pool
        # has got back.
        for stream in self._program:
            side.wait_on(stream.record())
