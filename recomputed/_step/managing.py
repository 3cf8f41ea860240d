"""Takes what the user hands to `manage`, and gives it a manager on the device where the weights are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer

from recomputed import _compat
from recomputed._budget import optimizers
from recomputed._state import exports, relocation
from recomputed._state.hooks import Hooks
from recomputed._state.inventory import Managed
from recomputed._step import bypass
from recomputed._step.retrying import retry_unrecorded_ops
from recomputed._step.runtime import Runtime


class Managing:
    def __init__(self) -> None:
        self._managed = Managed()
        self._hooks = Hooks(self._managed)
        self._runtime: Runtime | None = None
        _all.add(self)

    def add(
        self,
        given: Iterable[object],
        target: torch.device | None,
        runtime_for: Callable[[torch.device], Runtime | None],
    ) -> None:
        """After an error, what was managed before still is, and nothing else."""
        managed, new = self._managed, _collect(given)
        before = managed.modules.copy(), managed.optimizers.copy()
        try:
            managed.modules.update(new.modules)
            managed.optimizers.update(new.optimizers)
            device = managed.device() and (target or managed.device())
            if target is not None or device == torch.device("meta"):
                _check_weights(new)
            runtime = None if device is None else runtime_for(device)
            if runtime is None:
                what = "no parameters" if device is None else f"parameters on {device}"
                raise ValueError(f"manage() was given {what}. Pass a model that is on the CPU or on CUDA.")
            if runtime.device.is_accelerator:
                exports.keep_shared(managed.weights(), runtime.device.torch_device)
                retry_unrecorded_ops()
            bypass.listen(self)
            self._displace_others()
            self._attach(runtime)
            assert runtime.state is not None
            if target is None:
                runtime.state.take_stock()
            else:
                relocation.move(new, list(managed.optimizers), target, runtime.state)
        except BaseException:
            managed.modules, managed.optimizers = before
            raise
        self._hooks.renew()

    @property
    def device(self) -> torch.device | None:
        return None if self._runtime is None else self._runtime.device.torch_device

    def begin_step(self, runtime: Runtime) -> None:
        if runtime is not self._runtime and runtime.device.torch_device == self._managed.device():
            self._attach(runtime)
        if runtime is self._runtime:
            self._hooks.renew()

    @property
    def is_listening(self) -> bool:
        return self._hooks.remove.alive

    def hear(self, way: bypass.Way, subject: object, package: str) -> None:
        state = self._runtime and self._runtime.state
        if not state or way is bypass.Way.ALIAS or (storage := _compat.memory_of(subject)) is None:
            return
        if way is bypass.Way.SAVING:
            state.listener.hear_of_read(storage)
        elif way in (bypass.Way.POINTER, bypass.Way.EXPORT) and state.homes.copies:
            state.listener.hear_of_pointer(storage, package)
            if way is bypass.Way.EXPORT and storage.device.type != "cpu":
                exports.keep_exported(storage)
                state.sharing.give_up(storage)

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
            # No pointer is heard of once this is gone.
            weakref.finalize(self, self._hooks.manager.leave_at_rest).atexit = False

    def close(self) -> None:
        self._hooks.remove()
        bypass.forget_idle_listeners()


_all: weakref.WeakSet[Managing] = weakref.WeakSet()


def _collect(given: Iterable[object], found: Managed | None = None) -> Managed:
    found = found or Managed()
    for each in given:
        if isinstance(each, list | tuple):
            _collect(each, found)
        elif isinstance(each, Optimizer):
            found.optimizers[optimizers.unwrapped(each)] = None
        elif isinstance(each, torch.nn.Module):
            found.modules[each] = None
        else:
            raise TypeError(
                f"manage() takes modules and optimizers, not a {type(each).__name__}. "
                'Call it as scheduler.manage(model, optimizer), with device="cuda" to move them there.'
            )
    return found


def checked_device(given: torch.device | str | int) -> torch.device:
    """With its index."""
    try:
        device = torch.device(given.strip().lower() if isinstance(given, str) else given)
        if device.type in ("cpu", "cuda"):
            return torch.empty(0, device=device).device
        cause = "the scheduler runs on the CPU and on CUDA"
    except (RuntimeError, AssertionError, TypeError) as error:  # Which one depends on how torch was built.
        cause = str(error).splitlines()[0].rstrip(".")
    raise ValueError(
        f'manage() cannot use device={given!r}: {cause}. Pass "cpu", "cuda" or one such as "cuda:1".'
    )


def _check_weights(managed: Managed) -> None:
    if any(weight.is_meta for weight in managed.weights()):
        raise ValueError(
            'manage() was given parameters on meta. Call model.to_empty(device="cpu") first, which takes no '
            "memory yet, and make the optimizer after that. Load the weights once manage() has returned."
        )
