"""The CPU as a device whose allocator holds a cap. `pool.h` is the allocator."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from offload import Device
from offload.cpu import CpuDevice
from offload.pages import Mapper
from recomputed import _compat
from recomputed._native import build

#: Given an allocation's size, the cap, and whether the allocation is part of a replay or an eviction.
MakeRoom = Callable[[int, int, bool], None]

# Left free for what does not go through the pool: small tensors, Python's objects, and BLAS's own buffers.
# The heap may grow by a huge page at once, however small the process is.
_RESERVE_SHARE, _LEAST_RESERVE_BYTES, _MOST_RESERVE_BYTES = 1 / 128, 4 << 20, 64 << 20

_caps: list[int] = []
_listeners: list[MakeRoom] = []


class PooledCpu(CpuDevice):
    enforces_cap = True

    def __init__(self, extension: Any) -> None:
        super().__init__()
        self._extension = extension
        extension.set_cap(0, _make_room)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        # A storage made from Python takes torch's default allocator, whichever one is installed.
        return self._extension.allocate(nbytes)  # type: ignore[no-any-return]

    def used_bytes(self) -> int:
        return super().used_bytes() - int(self._extension.cached_bytes())

    def make_way(self, nbytes: int) -> None:
        self._extension.make_way(nbytes)

    def take_sampled_peak(self) -> int:
        return int(self._extension.take_peak())

    @contextlib.contextmanager
    def capped(self, nbytes: int) -> Iterator[None]:
        reserve_bytes = min(max(int(nbytes * _RESERVE_SHARE), _LEAST_RESERVE_BYTES), _MOST_RESERVE_BYTES)
        nbytes = max(nbytes - reserve_bytes, 1)  # 0 would be no cap.
        try:
            with _listed(_caps, nbytes):
                self._extension.set_cap(min(_caps), _make_room)
                yield
        finally:
            self._extension.set_cap(min(_caps, default=0), _make_room)


def with_pool(device: Device) -> Device:
    """`device` itself, unless it is the CPU and the pool can be had."""
    return _pooled(build.load()) if type(device) is CpuDevice and sys.platform == "linux" else device


_pooled = functools.cache(PooledCpu)


def mapper() -> Mapper:
    """What puts a file behind the CPU's memory. See `mapper.h`. Off Linux there is none."""
    return cast("Mapper", build.load().Mapper.instance() if sys.platform == "linux" else None)


def asking(make_room: MakeRoom) -> contextlib.AbstractContextManager[None]:
    """Call `make_room` before an allocation that would pass the cap, on any thread. It raises to refuse."""
    return _listed(_listeners, make_room)


@contextlib.contextmanager
def _listed(items: list[Any], item: object) -> Iterator[None]:
    items.append(item)
    try:
        yield
    finally:
        # A forked child starts with none.
        with contextlib.suppress(ValueError):
            items.remove(item)


@_compat.never_compiled
def _make_room(nbytes: int, is_own_work: bool) -> None:
    for listener in _listeners.copy():
        listener(nbytes, min(_caps, default=sys.maxsize), is_own_work)


def _forget_in_child() -> None:
    _caps.clear()
    _listeners.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
