"""Carries one thread's autocast state to another time or thread."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from recomputed import _compat


class Autocast(NamedTuple):
    """One thread's autocast state."""

    devices: dict[str, tuple[bool, torch.dtype]]
    caches: bool

    @staticmethod
    def current(device_types: Iterable[str]) -> Autocast:
        devices = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in device_types
            if torch.amp.autocast_mode.is_autocast_available(kind)
        }
        return Autocast(devices, torch.is_autocast_cache_enabled())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """For a thread whose autocast is off.

        `torch.autocast` would empty the process's cache of cast weights on its way out, under a forward
        that is still using it. So these are set directly, and nothing is cached meanwhile.
        """
        # With autocast off nothing would be cached, and the flag can stay.
        with self._replace(caches=self.caches and not self._fills_cache)._written():
            yield

    @contextlib.contextmanager
    def applied_to_model(self) -> Iterator[None]:
        """Like `applied`, for a call that may reach compiled code.

        Dynamo compiles again when the cache's flag differs (torch 2.11 to 2.16). So once a process has
        compiled code, the cache stays on, and the outermost scope empties it, as `torch.autocast` does.
        """
        if not (self._fills_cache and _compat.has_compiled_code()):
            with self.applied():
                yield
            return
        torch.autocast_increment_nesting()
        try:
            with self._written():
                yield
        finally:
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()

    @property
    def _fills_cache(self) -> bool:
        return self.caches and any(enabled for enabled, _ in self.devices.values())

    @contextlib.contextmanager
    def _written(self) -> Iterator[None]:
        before = Autocast.current(self.devices)
        try:
            self._write()
            yield
        finally:
            before._write()

    def _write(self) -> None:
        torch.set_autocast_cache_enabled(self.caches)
        for kind, (enabled, dtype) in self.devices.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
