"""An accelerator that takes the CPU device's place, so that production code meets it through CPU tensors."""

from __future__ import annotations

import contextlib
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from offload.device import Accelerator
from recomputed import _compat
from recomputed._native import lists, uses

# The engine's own kernels have to reach the device's mode.
_KEYS_FOR_REPLAYS = (
    _compat.UNOBSERVED_KEYS[0] | _compat._MODE_KEYS,
    _compat.UNOBSERVED_KEYS[1] - _compat._MODE_KEYS,
)


class _Attribution(TorchDispatchMode):
    def __init__(self, device: StandIn) -> None:
        super().__init__()
        self._device = device

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def kernel(*args: Any, **kwargs: Any) -> Any:
            return self._device.run_kernel(func, args, kwargs)

        # On a real device, ops on lists are taken just before their kernels.
        return (
            lists.run(func, kernel, args, kwargs or {})
            if lists.is_taken(func)
            else kernel(*args, **(kwargs or {}))
        )


class StandIn(Accelerator):
    """Inside its `with` block it stands for the CPU device, and every op goes to `run_kernel`."""

    torch_device = torch.device("cpu")

    def __init__(self) -> None:
        self._thread = threading.local()
        self.default_stream = self.new_stream()

    def __enter__(self) -> Self:
        set_modes = _compat.set_dispatch_modes

        def set_modes_above_the_device(modes: Sequence[Any]) -> None:
            set_modes(sorted(modes, key=lambda mode: not isinstance(mode, _Attribution)))

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(_compat, "set_dispatch_modes", set_modes_above_the_device))
            stack.enter_context(mock.patch.object(_compat, "UNOBSERVED_KEYS", _KEYS_FOR_REPLAYS))
            stack.enter_context(mock.patch("offload.devices._CPU", self))
            stack.enter_context(mock.patch("offload.cuda.devices_in_use", lambda: [self]))
            stack.enter_context(
                mock.patch(
                    "recomputed._step.runtime.memory_swap", lambda: partial(self.swap, uses.memory_swap())
                )
            )
            stack.enter_context(_Attribution(self))
            self._installed = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._installed.close()

    @abstractmethod
    def run_kernel(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def swap(
        self, exchange: Callable[..., None], one: torch.UntypedStorage, other: torch.UntypedStorage
    ) -> None:
        """Call `exchange` on the two, and have the books follow their memory."""

    def with_attribution(self, modes: list[Any]) -> list[Any]:
        return (
            modes if any(isinstance(mode, _Attribution) for mode in modes) else [_Attribution(self), *modes]
        )

    def set_stream(self, stream: Any) -> None:
        self._thread.stream = stream

    def current_stream(self) -> Any:
        return getattr(self._thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        previous = self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(previous)

    def default_generator(self) -> torch.Generator:
        return torch.default_generator

    def trim(self) -> None:
        pass
