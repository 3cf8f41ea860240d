"""Trains the demo's model in one of the three ways."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import time
from typing import NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from offload.host_memory import peak_resident_bytes, resident_bytes
from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed._demo.decoder import DecoderSize, build_with_batch
from recomputed._demo.devices import deterministic_kernels

WAYS = ("plain", "checkpointed", "scheduled")
STEPS = 4
_LEARNING_RATE = 0.5


class Outcome(NamedTuple):
    #: Above the idle model.
    peak_bytes: int
    #: Of every bit of every step's gradients.
    digest: str
    report: Report


class Run:
    def __init__(self, way: str, size: DecoderSize, device: torch.device, budget: MemoryBudget) -> None:
        self.model, self.tokens = build_with_batch(size, device)
        self.scheduler = RecomputeScheduler(budget)
        self._scope = self.scheduler if way == "scheduled" else contextlib.nullcontext()
        self._optimizer = torch.optim.SGD(self.model.parameters(), _LEARNING_RATE)
        for block in self.model.blocks if way == "checkpointed" else ():
            vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
        # This pays the one-off costs, such as imports and the gradients' memory.
        self.model(self.tokens[:1, :9]).backward()

    def step(self) -> tuple[float, float]:
        """The loss, and the seconds."""
        self._optimizer.zero_grad(set_to_none=False)
        start = time.perf_counter()
        with self._scope:
            loss = self.model(self.tokens)
            loss.backward()
        self._optimizer.step()
        return loss.item(), time.perf_counter() - start


def train(way: str, size: DecoderSize, device: torch.device, budget: MemoryBudget) -> Outcome:
    """It prints the losses. The peak is the process's, so give it a new one."""
    digest, is_cpu = hashlib.sha256(), device.type == "cpu"
    with deterministic_kernels(device):
        run = Run(way, size, device, budget)
        idle_bytes = resident_bytes() if is_cpu else torch.cuda.memory_allocated(device)
        for _ in range(STEPS):
            print(f" {run.step()[0]:.4f}", end="", flush=True)
            for gradient in (
                weight.grad.cpu() for weight in run.model.parameters() if weight.grad is not None
            ):
                # Read in place, since NumPy is optional.
                digest.update((ctypes.c_char * gradient.nbytes).from_address(gradient.data_ptr()))
    peak_bytes = peak_resident_bytes() if is_cpu else torch.cuda.max_memory_allocated(device)
    with contextlib.closing(run.scheduler):
        return Outcome(peak_bytes - idle_bytes, digest.hexdigest(), run.scheduler.report())
