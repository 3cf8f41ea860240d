"""Orders the program's streams and the side stream. On a CPU there is nothing to order.

    program   ... node 7 ... | unpack | node 6 ........ (wait) node 5
    side                       (wait) replay for node 5 ... fence

An allocator hands a freed block to the next op on the stream that allocated it. So a block that another
stream has touched may be freed only once its own stream waits for that work.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from offload import Device, Event, Stream


class Fence:
    """The end of one stretch of side-stream work, or of as much of it as has been issued."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._event: Event | None = None

    def close(self) -> None:
        self._event = self._stream.record()

    def event(self) -> Event:
        return self._event or self._stream.record()


class Streams:
    def __init__(self, device: Device, *, use_side: bool) -> None:
        self._device = device
        self.active = device.is_accelerator
        self.has_side = use_side and self.active
        #: Every stream that the program has been seen on. Any of them may own, write or read a value.
        self._program: list[Stream] = []
        self._side: Stream | None = None
        self._last_fence: Fence | None = None
        #: Set while work is being issued on the side stream.
        self.fence: Fence | None = None

    def note_current(self) -> None:
        if self.active and self.fence is None:
            current = self._device.current_stream()
            if current not in self._program:
                self._catch_up(current)
                self._program.append(current)

    def _catch_up(self, newcomer: Stream) -> None:
        # The others have already waited for reloads and replays that this one may read.
        for stream in self._program:
            newcomer.wait_on(stream.record())

    def forget(self) -> None:
        """Start afresh. Only for a ledger that holds nothing."""
        self._program.clear()

    def everyone(self) -> list[Stream]:
        return self._program if self._side is None else [*self._program, self._side]

    def readers(self) -> list[Stream]:
        """The streams that are about to read what is being brought back."""
        return self._program if self.fence is None or self._side is None else [self._side]

    def marks(self) -> list[Event]:
        """Events for the program's work so far, where the current stream may not be the one that did it."""
        if len(self._program) == 1 and self._device.current_stream() == self._program[0]:
            return []
        return [stream.record() for stream in self._program]

    def join(self) -> None:
        """Order the program's streams among themselves, before one touches or reuses another's block."""
        if len(self._program) > 1:
            marks = self.marks()
            for stream in self._program:
                for mark in marks:
                    stream.wait_on(mark)

    def wait_for(self, event: Event) -> None:
        for stream in self._program:
            stream.wait_on(event)

    def wait_for_side(self) -> None:
        # A replay may still be reading weights that the optimizer is about to write.
        if self._last_fence is not None and self.fence is None:
            self.wait_for(self._last_fence.event())
            self._last_fence = None

    @contextlib.contextmanager
    def on_side(self) -> Iterator[None]:
        if not self.has_side or self.fence is not None:
            yield
            return
        if self._side is None:
            self._side = self._device.new_stream()
        self._start_side_after_program(self._side)
        fence = self.fence = self._last_fence = Fence(self._side)
        try:
            with self._device.use_stream(self._side):
                yield
        finally:
            self.fence = None
            fence.close()

    def _start_side_after_program(self, side: Stream) -> None:
        # The inputs have to be there, and backward may still be reading blocks that the side stream's pool
        # has got back.
        for stream in self._program:
            side.wait_on(stream.record())
