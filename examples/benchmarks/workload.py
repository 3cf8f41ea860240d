"""A model with a batch: the thing that every method is measured on."""

from __future__ import annotations

import ctypes
import hashlib
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    #: The repeated blocks, in forward order: what a user of checkpointing would wrap.
    layers: Sequence[nn.Module]
    loss_of: Callable[[Tensor], Tensor]
    batch: Tensor
    #: An input that takes the same code paths as `batch` and next to no memory.
    small_batch: Tensor

    @property
    def device(self) -> torch.device:
        return self.batch.device

    def forward(self) -> Tensor:
        return self.loss_of(self.batch)

    def warm_up(self) -> None:
        """Allocate the gradients and pay torch's one-off costs, so that no method is charged for them."""
        self.loss_of(self.small_batch).backward()
        # Imports the compiler's front end, as checkpointing, optimizers and dispatch modes do on first use.
        torch.compiler.disable(self.forward)
        # The small batch may be too small to start the thread pool.
        torch.ones(1 << 18).exp_()

    def reset(self) -> None:
        """Make the next step comparable with any other: zeroed gradients and the same dropout masks."""
        self.model.zero_grad(set_to_none=False)
        torch.manual_seed(0)

    def clock(self) -> float:
        """The time in seconds, once the device has finished the work queued so far."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()

    def timed(self, step: Callable[[], Tensor]) -> tuple[float, float]:
        """Reset, run `step`, and return its loss and its seconds."""
        self.reset()
        start = self.clock()
        loss = step()
        seconds = self.clock() - start
        return loss.item(), seconds

    def gradient_digest(self) -> str:
        """A hash of every bit of every gradient, which can be compared between processes."""
        digest = hashlib.sha256()
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                gradient = parameter.grad
                gradient = (
                    (gradient.to_local() if hasattr(gradient, "to_local") else gradient).cpu().contiguous()
                )
                digest.update(name.encode())
                # Read in place: NumPy is optional, and a copy would show in the peak.
                digest.update((ctypes.c_char * gradient.nbytes).from_address(gradient.data_ptr()))
        return digest.hexdigest()

    def saved_bytes(self) -> int:
        """What a plain forward saves for backward, weights aside. Holds none of it, so it need not fit."""
        state = self.model.state_dict().values()
        seen = weakref.WeakSet(tensor.untyped_storage() for tensor in state)
        sizes = []

        def count(tensor: Tensor) -> None:
            storage = tensor.untyped_storage()
            if storage not in seen:
                seen.add(storage)
                sizes.append(storage.nbytes())

        with torch.autograd.graph.saved_tensors_hooks(count, lambda packed: packed):
            self.forward()
        return sum(sizes)


#: Makes the same workload each time. It is sent to other processes, so it has to be picklable.
Build = Callable[[], Workload]
