"""Notices when what a region has read is written with no new version, before the region replays.

A tensor gets a checksum only once the program has a way to write it so: at the end of the forward if it has
an alias by then, and else when the program takes one (`_step/bypass.py`).
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._memory.geometry import Geometry
from recomputed._step import bypass
from recomputed._step.bypass import Way

#: Those of the regions whose forwards are running.
running: contextvars.ContextVar[tuple[Guards, ...]] = contextvars.ContextVar("guards", default=())
# A vector is added up as so many columns. That divides no usual width.
_COLUMNS = 56
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Guard(NamedTuple):
    shape: torch.Size
    checksum: torch.Tensor


class Guards:
    """For one call of a region."""

    def __init__(self) -> None:
        #: Whether its forward has reached past a weight's version counter, as code does that swaps weights.
        self.touches_weights = False
        #: Whether a replay may still come.
        self.is_wanted: Callable[[], bool] = _always
        self.tensors: list[weakref.ref[torch.Tensor]] = []
        self._guards: dict[int, _Guard] = {}
        self._spent_in: int | None = None
        bypass.listen(_index)
        _index.add(self)

    def end_forward(self, read: list[torch.Tensor], aliased: list[torch.Tensor]) -> None:
        self._add(read, aliased)
        _index.pending.append(weakref.ref(self))

    def add_inputs(self, inputs: list[torch.Tensor]) -> None:
        """Call it right after `end_forward`. Memory that NumPy has cannot be resized."""
        storages = zip(inputs, map(_compat.memory_of, inputs), strict=True)
        self._add(
            inputs,
            [tensor for tensor, storage in storages if storage is not None and not storage.resizable()],
        )

    def _add(self, read: list[torch.Tensor], aliased: list[torch.Tensor]) -> None:
        start = len(self.tensors)
        self.tensors += map(weakref.ref, (*aliased, *read))
        for position in range(start, start + len(aliased)):
            self.guard(position)

    def guard(self, position: int) -> None:
        if position not in self._guards and self._spent_in != _compat.backward_id() and self.is_wanted():
            guard = _guard_of(self.tensors[position]())
            if guard is not None:
                self._guards[position] = guard

    def check(self) -> None:
        """Call it before a replay."""
        is_last = _compat.backward_id() != -1 and not _compat.backward_keeps_graph()
        self._spent_in = _compat.backward_id() if is_last else None
        for position, before in list(self._guards.items()):
            now = _guard_of(self.tensors[position]())
            # A sharded weight has another shape, or no memory, until a hook in the replay gathers it.
            if now is not None and now.shape == before.shape and _differ(before.checksum, now.checksum):
                raise CheckpointError(
                    f"A tensor of shape {tuple(now.shape)} has been modified since a checkpoint region read "
                    "it, so the region's replay would differ. A fused optimizer, .data, NumPy or a pointer "
                    "has written it with no new version. Update it after the last backward."
                )


def _always() -> bool:
    return True


def _guard_of(tensor: torch.Tensor | None) -> _Guard | None:
    storage = None if tensor is None else _compat.memory_of(tensor)
    if tensor is None or storage is None:
        return None
    with _compat.no_function_modes(), torch.inference_mode(False), _compat.unobserved():
        view = Geometry.of(tensor)
        if not view.nbytes or view.byte_range()[1] > storage.nbytes():
            return None
        return _Guard(tensor.shape, _checksum(view.on(storage)))


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sums of its bits along each axis, so that it changes when elements change places."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    bits = torch.atleast_1d(real.view(_INTEGERS[real.dtype.itemsize]))
    if bits.dim() == 1:
        whole = len(bits) // _COLUMNS * _COLUMNS
        return torch.cat(
            [bits[:whole].unflatten(0, (whole // _COLUMNS, _COLUMNS)).sum(0, dtype=bits.dtype), bits[whole:]]
        )
    return torch.cat(
        [
            bits.sum([*range(bits.dim() - 1)], dtype=bits.dtype),
            bits.sum([*range(1, bits.dim())], dtype=bits.dtype),
        ]
    )


def _differ(before: torch.Tensor, now: torch.Tensor) -> bool:
    with _compat.no_function_modes(), _compat.unobserved():
        return not torch.equal(before, now.to(before.device))


class _Index:
    """Finds the regions that have read a storage. It does no work until the program takes an alias."""

    def __init__(self) -> None:
        # No reference here has a callback, which would run inside backward and could swallow a Ctrl-C.
        self._alive: list[weakref.ref[Guards]] = []
        self._prune_at = 64
        self.pending: list[weakref.ref[Guards]] = []
        self._readers: dict[int, list[tuple[weakref.ref[Guards], int]]] = {}

    def add(self, guards: Guards) -> None:
        if len(self._alive) >= self._prune_at:
            self._alive = [each for each in self._alive if each() is not None]
            self._prune_at = 2 * len(self._alive) + 64
            self._readers, self.pending = {}, [each for each in self._alive if getattr(each(), "tensors", ())]
        self._alive.append(weakref.ref(guards))

    @property
    def is_listening(self) -> bool:
        return any(reference() is not None for reference in reversed(self._alive))

    def hear(self, way: Way, subject: Any, package: str) -> None:
        if inside := running.get():
            for guards in inside if isinstance(subject, torch.nn.Parameter) else ():
                guards.touches_weights = True
        elif (storage := _compat.memory_of(subject)) is not None:
            self._take_in_pending()
            for reference, position in self._readers.get(id(storage), ()):
                if (reader := reference()) is not None:
                    reader.guard(position)

    def _take_in_pending(self) -> None:
        pending, self.pending = self.pending, []
        for reference in pending:
            for position, tensor in enumerate(getattr(reference(), "tensors", ())):
                storage = _compat.memory_of(tensor())
                if storage is not None:
                    self._readers.setdefault(id(storage), []).append((reference, position))


_index = _Index()
