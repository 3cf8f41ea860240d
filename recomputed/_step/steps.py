"""A scheduler's steps, one after another, on whichever device each turns out to use."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterable

import torch

import offload
from offload.devices import initialized_devices
from recomputed._budget.budget import MemoryBudget
from recomputed._budget.limit import UNLIMITED
from recomputed._memory.policies import Policy
from recomputed._native.pool import with_pool
from recomputed._step.listeners import Listeners
from recomputed._step.managing import Managing
from recomputed._step.runtime import Runtime
from recomputed._step.step import Step


class Steps:
    def __init__(self, budget: MemoryBudget, policy: Policy | None, *, side_stream: bool) -> None:
        self.listeners = Listeners()
        self.last: Step | None = None
        self._budget = budget
        self._policy = policy
        self._side_stream = side_stream
        #: By device, and by whether `total` binds there.
        self._latest: dict[tuple[offload.Device, bool], Step] = {}
        self._runtimes: dict[tuple[offload.Device, bool], Runtime] = {}
        #: A live view.
        self.runtimes = self._runtimes.values()
        self.before_step: Callable[[Runtime], None] = lambda runtime: None
        #: Whether a step that does not fit runs on to its end. See `_native/engine/ledger.h`.
        self.is_rehearsal = False
        self._ends_on_host = False
        self._managing: Managing | None = None

    @functools.cached_property
    def _host_budget(self) -> MemoryBudget:
        if self._budget.total is None:
            return self._budget
        with warnings.catch_warnings(action="ignore"):  # It has warned of its slips already.
            return dataclasses.replace(
                self._budget, total=None, activations=self._budget.activations or UNLIMITED
            )

    def manage(self, given: Iterable[object], device: torch.device | None) -> None:
        self._managing = self._managing or Managing()
        self._managing.add(given, device, self._runtime_for_weights)

    @property
    def managed_device(self) -> torch.device | None:
        return None if self._managing is None else self._managing.device

    def _runtime_for_weights(self, torch_device: torch.device) -> Runtime | None:
        device = offload.device_for(torch_device)
        self._ends_on_host = device is not None and not device.is_accelerator
        return None if device is None else self._runtime(device, self._budget)

    def _runtime(self, device: offload.Device, budget: MemoryBudget) -> Runtime:
        key = device, budget is self._budget
        runtime = self._runtimes.get(key)
        if runtime is None or runtime.engine.is_inherited:
            capped = device if budget.total is None else with_pool(device)
            runtime = self._runtimes[key] = Runtime(capped, budget, self.listeners, self._side_stream)
            if self.is_rehearsal:
                runtime.engine.rehearse()
        return runtime

    def begin(self, torch_device: torch.device) -> Step | None:
        """`None` for a kind of device that is not supported."""
        device = offload.device_for(torch_device)
        if device is None:
            return None
        budget = self._budget
        if not device.is_accelerator and not self._ends_on_host and initialized_devices():
            # The step is likely to move to the GPU, which is what `total` is meant for.
            budget = self._host_budget
        self._ends_on_host = not device.is_accelerator
        key, runtime = (device, budget is self._budget), self._runtime(device, budget)
        if self._managing is not None and budget is self._budget:
            self._managing.begin_step(runtime)
        previous = self._latest.pop(key, None)
        if previous is not None and previous.is_valid:
            previous.pass_on()
        runtime.recover()
        self.before_step(runtime)
        self.last = self._latest[key] = Step(runtime, self._policy, previous)
        return self.last

    def close(self) -> None:
        if self._managing is not None:
            self._managing.close()
        for runtime in self._runtimes.values():
            runtime.close()
        self.listeners.close()
