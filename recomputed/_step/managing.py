"""Takes what the user hands to `manage`, and gives it a manager on the device where the weights are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from recomputed import _compat
from recomputed._errors import warn_at_caller
from recomputed._state import exports, optimizers
from recomputed._state.hooks import Hooks
from recomputed._state.inventory import Managed
from recomputed._step import bypass
from recomputed._step.runtime import Runtime


class Managing:
    def __init__(self) -> None:
        self._managed = Managed()
        self._hooks = Hooks(self._managed)
        self._runtime: Runtime | None = None
        _all.add(self)

    def add(self, given: Iterable[object], runtime_for: Callable[[torch.device], Runtime | None]) -> None:
        """After an error, what was managed before still is, and nothing else."""
        managed, found = self._managed, _flatten(given)
        before = managed.modules.copy(), managed.optimizers.copy()
        try:
            for each in found:
                if isinstance(each, torch.nn.Module):
                    managed.modules[each] = None
                elif each not in managed.optimizers:
                    managed.optimizers[each] = _can_split(each)
            device = managed.device()
            runtime = None if device is None else runtime_for(device)
            if runtime is None:
                what = "no parameters" if device is None else f"parameters on {device}"
                raise ValueError(f"manage() was given {what}. Pass a model that is on the CPU or on CUDA.")
            if runtime.device.is_accelerator:
                exports.keep_shared(managed.weights(), runtime.device.torch_device)
                bypass.listen(self)
            self._displace_others()
            self._attach(runtime)
            assert runtime.state is not None
            runtime.state.take_stock()
        except BaseException:
            managed.modules, managed.optimizers = before
            raise
        self._hooks.renew()

    def begin_step(self, runtime: Runtime) -> None:
        if runtime is not self._runtime and runtime.device.torch_device == self._managed.device():
            self._attach(runtime)
        if runtime is self._runtime:
            self._hooks.renew()

    @property
    def is_listening(self) -> bool:
        return self._hooks.remove.alive

    def hear(self, way: bypass.Way, subject: object, package: str) -> None:
        runtime, storage = self._runtime, _compat.memory_of(subject) if way is bypass.Way.EXPORT else None
        if runtime and runtime.state and storage is not None and storage.device.type != "cpu":
            exports.keep_exported(storage)
            runtime.state.leave_in_place(storage)

    def _displace_others(self) -> None:
        """Two pagers would move one storage under each other, so the later call wins, as in a notebook."""
        weights = set(map(id, self._managed.weights()))
        for other in list(_all):
            if other is not self and any(id(weight) in weights for weight in other._managed.weights()):
                other._managed.modules.clear()
                other._managed.optimizers.clear()
                other._hooks.remove()
                runtime, other._runtime, other._hooks = other._runtime, None, Hooks(other._managed)
                if runtime is not None:
                    runtime.stop_managing(brings_back=False)

    def _attach(self, runtime: Runtime) -> None:
        if runtime is not self._runtime:
            if self._runtime is not None:
                self._runtime.stop_managing()
            self._hooks.manager, self._runtime = runtime.start_managing(self._managed), runtime

    def close(self) -> None:
        self._hooks.remove()
        bypass.forget_idle_listeners()


_all: weakref.WeakSet[Managing] = weakref.WeakSet()


def _flatten(given: Iterable[object]) -> list[torch.nn.Module | Optimizer]:
    found: list[torch.nn.Module | Optimizer] = []
    for each in given:
        if isinstance(each, list | tuple):
            found += _flatten(each)
        elif isinstance(each, Optimizer):
            found.append(optimizers.unwrapped(each))
        elif isinstance(each, torch.nn.Module):
            found.append(each)
        else:
            raise TypeError(
                f"manage() takes modules and optimizers, not a {type(each).__name__}. "
                "Call it as scheduler.manage(model, optimizer)."
            )
    return found


def _can_split(optimizer: Optimizer) -> bool:
    can_split = optimizers.can_split(optimizer)
    if not can_split:
        warn_at_caller(
            f"{type(optimizer).__name__} is not known to update each parameter on its own, so its step is "
            "not split. Its parameters, their gradients and its state stay on the device, and count against "
            "total. To have them moved, use an optimizer such as AdamW or SGD, without differentiable=True.",
            UserWarning,
        )
    return can_split
