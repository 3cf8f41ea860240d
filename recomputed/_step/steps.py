"""A scheduler's steps, one after another, on whichever device each turns out to use."""

from __future__ import annotations

import torch

import offload
from recomputed._budget.budget import MemoryBudget
from recomputed._native.pool import with_pool
from recomputed._step.listeners import Listeners
from recomputed._step.runtime import Runtime
from recomputed._step.saved import Policy
from recomputed._step.step import Step


class Steps:
    def __init__(
        self, budget: MemoryBudget, policy: Policy | None, *, side_stream: bool, lookahead: int = 128
    ) -> None:
        """`lookahead` is how many entries of the queue an unpack looks at."""
        self.listeners = Listeners()
        self.last: Step | None = None
        self._budget = budget
        self._policy = policy
        self._side_stream = side_stream
        self._lookahead = lookahead
        self._latest: dict[offload.Device, Step] = {}
        self._runtimes: dict[offload.Device, Runtime] = {}

    def begin(self, torch_device: torch.device) -> Step | None:
        """`None` for a kind of device that is not supported."""
        device = offload.device_for(torch_device)
        if device is None:
            return None
        runtime = self._runtimes.get(device)
        if runtime is None or runtime.is_inherited:
            capped = device if self._budget.total is None else with_pool(device)
            runtime = self._runtimes[device] = Runtime(
                capped, self._budget, self.listeners, self._side_stream
            )
        previous = self._latest.pop(device, None)
        if previous is not None and previous.is_valid:
            previous.pass_on()
        self.last = self._latest[device] = Step(runtime, self._policy, self._lookahead)
        return self.last

    def close(self) -> None:
        for runtime in self._runtimes.values():
            runtime.close()
        self.listeners.close()
