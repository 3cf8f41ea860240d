"""Brings chunks from disk to an accelerator, through pinned staging buffers.

    disk thread      read ──►│
    a caller                 │ sees it, and issues ──►│
    inbound stream                                    │ copy ──►│ the buffer is free again

The buffers are set apart from the host tier, so that a reload can finish however full that is.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import torch

from offload.device import Event
from offload.disk_tier import DiskTier
from offload.host_tier import Chunk
from offload.link import Link
from offload.pinned import Arena, Block
from offload.request import Request


@dataclass(eq=False, slots=True)
class Job:
    """The progress of one transfer on an accelerator."""

    #: Follows every copy issued so far.
    event: Event | None = None
    error: str | None = None
    started_at: float | None = None
    priority: float = 0
    #: For chunks that have yet to come from disk: where they go, those not asked for, and how many are.
    target: torch.UntypedStorage | None = None
    unread: deque[Chunk] = field(default_factory=deque)
    reading: int = 0

    @property
    def is_issued(self) -> bool:
        """Whether `event` is final."""
        return self.error is not None or not (self.unread or self.reading)


@dataclass(eq=False, slots=True)
class _Read:
    job: Job
    chunk: Chunk
    block: Block
    request: Request


class ReadBack:
    def __init__(self, staging: Arena, disk: DiskTier, inbound: Link) -> None:
        self._staging = staging
        self._disk = disk
        self._inbound = inbound
        self._jobs: list[Job] = []  # Those with unread chunks, the most pressing first.
        self._reads: list[_Read] = []
        self._copying: deque[tuple[Block, Event]] = deque()

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        self._jobs.sort(key=lambda job: job.priority)

    def advance(self) -> None:
        """Start whatever can start. Never blocks."""
        for read in [read for read in self._reads if self._is_read_over(read.request)]:
            self._reads.remove(read)
            self._issue_copy(read)
        while self._copying and self._is_copy_over(self._copying[0][1]):
            self._staging.give_back(self._copying.popleft()[0])
        while self._jobs:
            job = self._jobs[0]
            if not job.unread:
                del self._jobs[0]
            elif (block := self._staging.take(job.unread[0].span)) is not None:
                self._start_read(job, block)
            else:
                break

    def finish_issuing(self, job: Job) -> None:
        """Block until the last copy of `job` is on the inbound stream."""
        if job in self._jobs:
            self._jobs.remove(job)
            self._jobs.insert(0, job)
        self.advance()
        while not job.is_issued:
            own = [read for read in self._reads if read.job is job]
            if own or not self._copying:
                self._disk.queue.wait((own or self._reads)[0].request)
            else:
                self._wait_for_copy(self._copying[0][1])
                self._staging.give_back(self._copying.popleft()[0])
            self.advance()

    def stop(self, job: Job, reason: str) -> None:
        """Issue nothing more for `job`. Reads that are running end in their staging buffers."""
        if job.is_issued:
            return
        job.error, job.target = reason, None
        job.unread.clear()
        for read in self._reads:
            if read.job is job:
                self._disk.queue.cancel(read.request)

    def close(self) -> None:
        for job in [*self._jobs, *(read.job for read in self._reads)]:
            self.stop(job, "the store was closed")
        self._jobs.clear()
        self._reads.clear()
        self._copying.clear()

    def _start_read(self, job: Job, block: Block) -> None:
        chunk = job.unread[0]
        assert chunk.write is not None
        request = Request(
            is_read=True,
            offset=chunk.write.offset,
            address=block.address,
            nbytes=block.nbytes,
            memory=block.slab,
        )
        self._disk.queue.submit(request, job.priority)
        self._reads.append(_Read(job, chunk, block, request))
        job.reading += 1
        job.unread.popleft()
        job.started_at = job.started_at or request.queued_at

    def _issue_copy(self, read: _Read) -> None:
        job, chunk, block = read.job, read.chunk, read.block
        if read.request.error is not None:
            self.stop(job, read.request.error)
        try:
            if job.target is None:
                self._staging.give_back(block)
            else:
                job.event = self._inbound.start_copy(
                    job.target, chunk.start, block.slab, block.offset, chunk.nbytes
                )
                self._copying.append((block, job.event))
        except BaseException:
            # This chunk is lost to the job, and the copy may or may not be on the stream.
            job.event = self._inbound.last_copy = self._inbound.stream.record()
            self._copying.append((block, job.event))
            self.stop(job, "the reload was interrupted")
            raise
        finally:
            job.reading -= 1
            if job.is_issued:
                job.target = None

    def _is_read_over(self, request: Request) -> bool:
        # No stream can wait for the disk, so the copy must not be issued sooner.
        return request.finished

    def _is_copy_over(self, event: Event) -> bool:
        # The next read would overwrite bytes that have yet to reach the device.
        return event.query()

    def _wait_for_copy(self, event: Event) -> None:
        event.synchronize()
