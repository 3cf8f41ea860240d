"""Finds what the optimizer's step needs, for a step that leaves it out."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import NamedTuple

from torch.optim import Optimizer

from offload import Device
from offload.device import Accelerator
from recomputed._budget import optimizers
from recomputed._budget.census import Census
from recomputed._estimate.preserve import Preserved
from recomputed._estimate.ranks import Ranks


class Update(NamedTuple):
    #: How high the process gets in it.
    peak_bytes: int = 0
    #: The state that it would keep, if it was too large to be tried.
    absent_bytes: int = 0


def measure_update(device: Device, census: Census, state: Preserved, ranks: Ranks, safe_bytes: int) -> Update:
    """It runs the optimizers, and leaves their state in place, unless they are unlikely to fit."""
    idle = [each for each in census.optimizers_among(state.optimizers) if not state.has_stepped(each)]
    if not idle:
        return Update()
    device.empty_cache() if isinstance(device, Accelerator) else device.trim()
    state_bytes, temporary_bytes = optimizers.bytes_to_come(idle, device.torch_device)
    guessed_bytes = (
        device.used_bytes() - state.extra_bytes(device.torch_device) + state_bytes + temporary_bytes
    )
    # The weights are copied to the host first, and so is any state that there is. That about doubles a CPU's.
    is_too_large = guessed_bytes * (1 if device.is_accelerator else 2) > safe_bytes
    if any(ranks.gather(is_too_large or _need_closure(idle))):
        return Update(guessed_bytes, state_bytes)
    with device.capped(safe_bytes), state.watching():
        device.take_sampled_peak()
        for optimizer in idle:
            optimizer.step()
        peak_bytes = max(device.take_sampled_peak(), device.used_bytes())
    return Update(peak_bytes - state.extra_bytes(device.torch_device))


def _need_closure(given: Iterable[Optimizer]) -> bool:
    closures = (inspect.signature(optimizer.step).parameters.get("closure") for optimizer in given)
    return any(closure is not None and closure.default is closure.empty for closure in closures)
