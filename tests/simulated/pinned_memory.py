"""Pinned slabs, which both the copy streams and the disk thread use."""

from __future__ import annotations

import ctypes

import torch

from offload.extents import PAGE
from offload.request import Request
from tests.simulated.allocator import POISON
from tests.simulated.checker import History


class Slab:
    def __init__(self, nbytes: int) -> None:
        memory = torch.UntypedStorage(nbytes + PAGE)
        start = -memory.data_ptr() % PAGE
        self.storage = memory[start : start + nbytes]
        self.address = self.storage.data_ptr()
        self.nbytes = nbytes
        self.history = History()
        self.requests: list[Request] = []
        # Only its start: the rest of a large slab need never become resident.
        ctypes.memset(self.address, POISON, min(nbytes, 1 << 20))

    def unfinished_disk_work(self, writes: bool, start: int, end: int) -> list[str]:
        self.requests = [request for request in self.requests if not request.finished]
        return [
            f"the disk's {'read into' if request.is_read else 'write from'} it"
            for request in self.requests
            if (writes or request.is_read)
            and start < request.address - self.address + request.nbytes
            and request.address - self.address < end
        ]
