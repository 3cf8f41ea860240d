"""Settings that change what an op returns: read at the forward, put back for a replay."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from recomputed._torch import Setting


class Settings:
    def __init__(self, settings: Sequence[Setting]) -> None:
        self._getters = [getter for getter, _ in settings]
        self._setters = [setter for _, setter in settings]
        self._last: list[Any] = []

    def read(self) -> list[Any]:
        """The result is shared among the recipes that saw the same values."""
        values = list(map(operator.call, self._getters))
        last = self._last
        if values == last:
            return last
        self._last = values
        return values

    @contextlib.contextmanager
    def applied(self, values: list[Any]) -> Iterator[None]:
        before = self.read()
        try:
            self._write(values)
            yield
        finally:
            self._write(before)

    def _write(self, values: list[Any]) -> None:
        # Each is read just before it is written, because one setter can change several.
        for getter, setter, value in zip(self._getters, self._setters, values, strict=True):
            if getter() != value:
                setter(value)


class Autocast(NamedTuple):
    """One thread's autocast state."""

    devices: dict[str, tuple[bool, torch.dtype]]
    caches: bool

    @staticmethod
    def current(device_types: Iterable[str]) -> Autocast:
        devices = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in device_types
            if torch.amp.is_autocast_available(kind)
        }
        return Autocast(devices, torch.is_autocast_cache_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """For a thread whose autocast is off.

        `torch.autocast` would empty the process's cache of cast weights on its way out, under a forward
        that is still using it. So these are set directly, and nothing is cached meanwhile.
        """
        before = Autocast.current(self.devices)
        try:
            # With autocast off nothing would be cached, and Dynamo recompiles when the flag changes.
            self._replace(caches=self.caches and not any(on for on, _ in self.devices.values()))._write()
            yield
        finally:
            before._write()

    def _write(self) -> None:
        torch.set_autocast_cache_enabled(self.caches)
        for kind, (enabled, dtype) in self.devices.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
