"""Orders, paces and runs one spill file's requests on the service's loop.

Each wake-up of the service thread takes a core and the GIL from training. So callers only append to an
inbox and wake the loop when it is idle, one callback drains the queue, and neighbours in the file share
a system call. The heaps belong to the service thread alone, which is why nothing here takes a lock.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Iterator

from offload.rate import Rate
from offload.request import Request
from offload.service import on_service_thread
from offload.spill_file import MAX_RANGES, SpillFile
from offload.torch_private import profiler_label

_BATCH_BYTES = 16 << 20
_NEIGHBOURHOOD = 2 * MAX_RANGES  # The start of a heap holds about the first in line.
_TURN_SECONDS = 0.02  # Then other stores and coroutines get the loop.
_PACED_BATCH_SECONDS = 0.04  # A paced request may wait this long for those behind it to fall due.
_URGENT = -math.inf
_CANCELLED = "the transfer was cancelled"


class Lane:
    """The requests and the measurements of one direction."""

    def __init__(self) -> None:
        self.heap: list[tuple[float, int, Request]] = []
        self.paid_until = 0.0
        self.wall = Rate(1e-9)
        self.busy = Rate(5e-11)
        self.moved_bytes = 0

    def first(self) -> Request | None:
        while self.heap and self.heap[0][2].is_claimed:
            heapq.heappop(self.heap)
        return self.heap[0][2] if self.heap else None

    @property
    def is_urgent(self) -> bool:
        return self.first() is not None and self.heap[0][0] == _URGENT


class DiskQueue:
    """Owns `file`, and closes it on `close`."""

    def __init__(self, file: SpillFile, loop: asyncio.AbstractEventLoop, bandwidth: float | None) -> None:
        self.reads, self.writes = Lane(), Lane()
        #: The first I/O error since the owner last cleared this.
        self.failure: str | None = None
        self._file = file
        self._loop = loop
        self._bandwidth = bandwidth
        self._inbox: deque[tuple[float, int, Request]] = deque()
        self._tickets = itertools.count()
        self._awake = self._gathering = False
        self._timer: asyncio.TimerHandle | None = None
        #: The direction and the priority of the request that the timer is set for.
        self._timed: tuple[bool, float] | None = None
        self._closing = False
        self._closed = threading.Event()

    def submit(self, request: Request, priority: float = 0) -> None:
        self._inbox.append((priority, next(self._tickets), request))
        if self._closing:
            self.cancel(request)
        elif not (self._awake or self._gathering):
            self._wake_unless_paced()

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Wake the loop only at the end, or when someone waits, so that it finds the requests together."""
        before, self._gathering = self._gathering, True
        try:
            yield
        finally:
            self._gathering = before
            if self._inbox and not self._awake:
                self._wake_unless_paced()

    def hurry(self, request: Request) -> None:
        """Move `request` to the front. Its old place in the heap is skipped later."""
        if not request.is_claimed:
            self._inbox.append((_URGENT, next(self._tickets), request))
            self._wake()

    def wait(self, request: Request) -> None:
        if request.finished:
            return
        if on_service_thread():
            raise RuntimeError(
                "waiting for the disk on the transfer service's thread would hang: use `await`"
            )
        self.hurry(request)
        request.block()

    def cancel(self, request: Request) -> None:
        """Drop `request` unless it has started."""
        if not request.finished and request.claim(to_run=False):
            request.finish(_CANCELLED)
            if self._bandwidth is not None:
                self._wake()  # The loop may be asleep until this request's turn.

    def close(self) -> None:
        """Fail what is queued, wait for what is running, and close the file."""
        self._closing = True
        self._wake()
        self._closed.wait()

    def _wake(self) -> None:
        self._awake = True
        with contextlib.suppress(RuntimeError):  # The loop closes only after this queue has.
            self._loop.call_soon_threadsafe(self._drain)

    def _wake_unless_paced(self) -> None:
        """Requests that queue behind the one that the loop sleeps for are found when its timer fires."""
        timed = self._timed
        if timed is None or any(r.is_read != timed[0] or p < timed[1] for p, _, r in self._inbox.copy()):
            self._wake()

    def _drain(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = self._timed = None
        self._awake = True
        turn_ends = time.perf_counter() + _TURN_SECONDS
        while not self._closing:
            self._sort_inbox()
            request, due = self._choose()
            now = time.perf_counter()
            if request is None or due > now:
                self._awake = False
                if self._inbox:  # Its sender saw this thread awake, and did not wake it.
                    self._awake = True
                    continue
                if request is not None:
                    self._timer = self._loop.call_later(due - now + self._patience(request), self._drain)
                    heap = self._lane_of(request).heap
                    self._timed = (request.is_read, heap[0][0]) if heap and heap[0][2] is request else None
                return
            if now > turn_ends:
                self._loop.call_soon(self._drain)
                return
            self._run_from(request, due)
        self._shut_down()

    def _sort_inbox(self) -> None:
        while self._inbox:
            item = self._inbox.popleft()
            heapq.heappush(self._lane_of(item[2]).heap, item)

    def _lane_of(self, request: Request) -> Lane:
        return self.reads if request.is_read else self.writes

    def _choose(self) -> tuple[Request | None, float]:
        """The next request, and when pacing lets it start."""
        read, write = self.reads.first(), self.writes.first()
        if read is not None and (needed := self._write_to_wait_for(read)) is not None:
            read, write = None, needed
        if read is None or write is None:
            only = read or write
            return only, 0.0 if only is None else self._due(only)
        order = (write, read) if self.writes.is_urgent and not self.reads.is_urgent else (read, write)
        now = time.perf_counter()
        chosen = min(order, key=lambda request: max(now, self._due(request)))
        return chosen, self._due(chosen)

    def _write_to_wait_for(self, read: Request) -> Request | None:
        # Reads overtake writes, and this one would find whatever the file held before.
        return read.after if read.after is not None and not read.after.finished else None

    def _due(self, request: Request) -> float:
        # A request pays before it starts, so that the rate holds from the first byte on.
        if self._bandwidth is None or (request.after is not None and request.after.error is not None):
            return 0.0
        return max(self._lane_of(request).paid_until, request.queued_at) + request.nbytes / self._bandwidth

    def _patience(self, first: Request) -> float:
        if self._bandwidth is None or self._someone_waits:
            return 0.0
        heap = self._lane_of(first).heap[:MAX_RANGES]
        behind_bytes = sum(other.nbytes for _, _, other in heap if other is not first and _is_ready(other))
        return min(behind_bytes / self._bandwidth, _PACED_BATCH_SECONDS)

    @property
    def _someone_waits(self) -> bool:
        return any(lane.heap and lane.heap[0][0] == _URGENT for lane in (self.reads, self.writes))

    def _run_from(self, first: Request, due: float) -> None:
        if not first.claim(to_run=True):
            first.finish(_CANCELLED)
        elif first.after is not None and first.after.error is not None:
            first.finish(f"there is nothing to reload: {first.after.error}")
        else:
            lane = self._lane_of(first)
            lane.paid_until = due
            self._run(lane, self._with_neighbours(lane, first))

    def _with_neighbours(self, lane: Lane, first: Request) -> deque[Request]:
        batch, nbytes = deque([first]), first.span
        if self._someone_waits:
            return batch
        # Backward needs values in about the reverse order of the file, but not exactly.
        ready = [request for _, _, request in lane.heap[:_NEIGHBOURHOOD] if _is_ready(request)]
        by_start = {request.offset: request for request in ready}
        by_end = {request.offset + request.span: request for request in ready}
        now = time.perf_counter()
        while len(batch) < MAX_RANGES:
            follower = by_start.pop(batch[-1].offset + batch[-1].span, None)
            request = follower or by_end.pop(batch[0].offset, None)
            if request is None:
                break
            due = self._due(request)
            if nbytes + request.span <= _BATCH_BYTES and due <= now and request.claim(to_run=True):
                nbytes += request.span
                lane.paid_until = due
                (batch.append if follower else batch.appendleft)(request)
        return batch

    def _run(self, lane: Lane, batch: deque[Request]) -> None:
        is_read = lane is self.reads
        started_at, busy_before = time.perf_counter(), time.thread_time()
        ranges = []
        for request in batch:
            request.started_at = started_at
            ranges.append((request.address, request.nbytes))
        error = None
        try:
            with profiler_label("offload::disk_read" if is_read else "offload::disk_write"):
                (self._file.read if is_read else self._file.write)(batch[0].offset, ranges)
            for request in batch:
                if request.finish_up is not None:
                    request.finish_up()
        except BaseException as cause:  # Whatever it is, its place is with the waiters.
            error = f"could not {'read' if is_read else 'write'} the spill file: {cause}"
            self.failure = self.failure or error
        else:
            nbytes = sum(nbytes for _, nbytes in ranges)
            lane.moved_bytes += nbytes
            lane.wall.add(nbytes, time.perf_counter() - started_at)
            lane.busy.add(nbytes, time.thread_time() - busy_before)
        for request in batch:
            request.finish(error)

    def _shut_down(self) -> None:
        self._sort_inbox()
        for lane in (self.reads, self.writes):
            while (request := lane.first()) is not None:
                request.claim(to_run=False)
                request.finish("the store was closed")
        self._file.close()
        self._closed.set()


def _is_ready(request: Request) -> bool:
    write = request.after
    return not request.is_claimed and (write is None or (write.finished and write.error is None))
