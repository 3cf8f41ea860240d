"""The state around a region's forward that its replay has to find again."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

import torch

from recomputed import _torch
from recomputed._record.settings import Autocast, Settings

_COMMON = _torch.GENERAL_SETTINGS + _torch.HOST_SETTINGS + _torch.ATTENTION_SETTINGS
_ON_HOST = Settings(_COMMON)
_ON_ACCELERATOR = Settings(_COMMON + _torch.ACCELERATOR_SETTINGS)

_Source = tuple[Callable[[], Any], Callable[[Any], object]]


def initialized_accelerator() -> torch.device | None:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None:
        module = torch.get_device_module(accelerator)
        if hasattr(module, "is_initialized") and module.is_initialized():
            return torch.device(accelerator.type, module.current_device())
    return None


class Environment:
    def __init__(
        self, leaves: Iterable[object], *, preserve_rng_state: bool, outer: Environment | None
    ) -> None:
        leaves = list(leaves)
        self.accelerator = initialized_accelerator()
        devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)} | {self.accelerator}
        accelerators = [device for device in devices if device and device.type not in ("cpu", "meta")]
        self._autocast = Autocast.current({"cpu", *(device.type for device in accelerators)})
        self._settings = _ON_HOST if self.accelerator is None else _ON_ACCELERATOR
        self._setting_values = self._settings.read()
        self._function_modes = _torch.function_modes()
        # The modes that an outer region has added count its ops, and must not see these again.
        self._dispatch_modes: list[Any] = (
            outer._dispatch_modes if outer else [m for m in _torch.dispatch_modes() if _is_users(m)]
        )
        self._sources: list[_Source] = []
        if preserve_rng_state:
            generators = [torch.default_generator, *(g for g in leaves if isinstance(g, torch.Generator))]
            self._sources = [(random.getstate, random.setstate), *map(_device_source, accelerators)]
            self._sources += [(generator.get_state, generator.set_state) for generator in generators]
        self._random_states = [read() for read, _ in self._sources]

    def apply(self, undo: contextlib.ExitStack) -> None:
        modes, function_modes = _torch.dispatch_modes(), _torch.function_modes()
        undo.callback(_torch.set_dispatch_modes, modes)
        undo.callback(_torch.set_function_modes, function_modes)
        _torch.set_dispatch_modes(_merge([m for m in modes if _is_users(m)], self._dispatch_modes))
        _torch.set_function_modes(_merge(function_modes, self._function_modes))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(_torch.observed())
        undo.enter_context(torch.enable_grad())
        undo.enter_context(self._autocast.applied())
        undo.enter_context(self._settings.applied(self._setting_values))
        if self.accelerator is not None:
            undo.enter_context(torch.get_device_module(self.accelerator).device(self.accelerator))
        for read, write in self._sources:
            undo.callback(write, read())
        for (_, write), state in zip(self._sources, self._random_states, strict=True):
            write(state)


def _device_source(device: torch.device) -> _Source:
    module = torch.get_device_module(device)
    return functools.partial(module.get_rng_state, device), lambda state: module.set_rng_state(state, device)


def _is_users(mode: Any) -> bool:
    ours = isinstance(mode, _torch.DispatchMode) or _torch.is_selective_checkpoint_mode(mode)
    return not (ours or mode.is_infra_mode())


def _merge(active: list[Any], of_forward: list[Any]) -> list[Any]:
    """Modes around backward stay, as they see a replay under torch's checkpoint too."""
    return [mode for mode in of_forward if not any(mode is other for other in active)] + active
