"""The state around a region's forward that its replay has to find again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from recomputed import _compat
from recomputed._compat import settings
from recomputed._compat.autocast import Autocast
from recomputed._compat.settings import Settings

_COMMON = settings.GENERAL_SETTINGS + settings.HOST_SETTINGS + settings.ATTENTION_SETTINGS
_ON_HOST = Settings(_COMMON)
_ON_ACCELERATOR = Settings(_COMMON + settings.ACCELERATOR_SETTINGS)
_ORDER = Settings(settings.ATTENTION_ORDER)


def initialized_accelerator() -> torch.device | None:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None:
        module = torch.get_device_module(accelerator)
        if hasattr(module, "is_initialized") and module.is_initialized():
            return torch.device(accelerator.type, module.current_device())
    return None


class Environment:
    def __init__(self, leaves: Iterable[object], *, outer: Environment | None) -> None:
        self.accelerator = initialized_accelerator()
        devices = {leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)} | {self.accelerator}
        self.devices = [device for device in devices if device and device.type not in ("cpu", "meta")]
        self._autocast = Autocast.current({"cpu", *(device.type for device in self.devices)})
        self._settings = _ON_HOST if self.accelerator is None else _ON_ACCELERATOR
        self._setting_values = self._settings.read()
        self._order = _ORDER.read()
        self._function_modes = _compat.function_modes()
        self._has_subclass_functions = _compat.subclass_functions_enabled()
        # The modes that an outer region has added count its ops, and must not see these again.
        self._dispatch_modes: list[Any] = (
            outer._dispatch_modes if outer else [m for m in _compat.dispatch_modes() if _is_users(m)]
        )

    def end_forward(self) -> None:
        """The order that the forward has left is the one that its attention went by."""
        self._order = _ORDER.read()

    def apply(self, undo: contextlib.ExitStack) -> None:
        modes, function_modes = _compat.dispatch_modes(), _compat.function_modes()
        undo.callback(_compat.set_dispatch_modes, modes)
        undo.callback(_compat.set_function_modes, function_modes)
        _compat.set_dispatch_modes(_merge([m for m in modes if _is_users(m)], self._dispatch_modes))
        _compat.set_function_modes(_merge(function_modes, self._function_modes))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(_compat.observed())
        undo.enter_context(torch.enable_grad())
        if self._has_subclass_functions:
            undo.enter_context(_compat.with_subclass_functions())
        undo.enter_context(self._autocast.applied_to_model())
        undo.enter_context(self._settings.applied(self._setting_values))
        undo.enter_context(_ORDER.applied(self._order))
        if self.accelerator is not None:
            undo.enter_context(torch.get_device_module(self.accelerator).device(self.accelerator))


def _is_users(mode: Any) -> bool:
    ours = isinstance(mode, _compat.DispatchMode) or _compat.is_selective_checkpoint_mode(mode)
    return not (ours or mode.is_infra_mode())


def _merge(active: list[Any], of_forward: list[Any]) -> list[Any]:
    """Modes around backward stay, as they see a replay under torch's checkpoint too."""
    return [mode for mode in of_forward if not any(mode is other for other in active)] + active
