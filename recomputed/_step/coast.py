"""Holds the saved tensors of a step that has room to spare, almost as plain autograd would.

It counts them, and checks each against the route of the last recorded step. At the first that does not
follow it, or when room runs short, the step hands them all to the ledger and records from there on.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from recomputed import _torch
from recomputed._ledger.values import SHARED, Note
from recomputed._plan.headroom import Route
from recomputed._record.tape import is_parameter
from recomputed._step.saved import Kept, Packed, Saved, check_version, is_borrowed

if TYPE_CHECKING:
    from recomputed._step.step import Step


class _Hold:
    """The saved views of one storage. Each is a tensor, then the ledger's, or `None` once it is given up."""

    __slots__ = ("__weakref__", "views")

    def __init__(self) -> None:
        self.views: list[torch.Tensor | Packed | None] = []


class Loose:
    """What autograd holds for a tensor that was saved while the step coasted."""

    __slots__ = ("_hold", "_position", "_step", "_version")

    def __init__(self, step: Step, hold: _Hold, tensor: torch.Tensor) -> None:
        self._step, self._hold, self._position = step, hold, len(hold.views)
        self._version = _torch.version_of(tensor)
        with _torch.unobserved():
            hold.views.append(tensor.detach())

    def unpack(self) -> torch.Tensor:
        step = self._step
        step.begin_unpack()
        step.check_coast()
        view = self._hold.views[self._position]
        assert view is not None
        tensor = view if type(view) is torch.Tensor else view.unpack()  # type: ignore[union-attr]
        counter = view.witness if type(view) is Saved else tensor
        if _torch.version_of(counter) != self._version:
            check_version(counter, self._version, tuple(tensor.shape))
        return tensor


class Coast:
    def __init__(self, step: Step, route: Route) -> None:
        self._tally, self._monitor = step.tally, step.ledger.monitor
        self._store = step.runtime.store
        self._route = route
        self._allowed_bytes = route.allowance_bytes(step.limit_bytes, self._store.capacity_bytes)
        #: How much larger than on the route a storage may be.
        self._slack = self._allowed_bytes / max(route.saved_bytes, 1)
        self._first_node = 0
        self._largest_bytes = 0
        self._saved_bytes = self._kept_bytes = 0
        # In the order of the route.
        self._holds: list[weakref.ref[_Hold]] = []
        self._sizes: list[int] = []
        self._handed_over: set[Note] = set()
        #: By `id` of the storage. While its hold lives, so does the storage.
        self._by_storage: dict[int, weakref.ref[_Hold]] = {}
        #: By `id` of the weak reference.
        self._positions: dict[int, int] = {}
        # Its `append` is the callback: Python code there would swallow a Ctrl-C that came during a kernel.
        self._released: list[weakref.ref[_Hold]] = []

    @staticmethod
    def begin(step: Step) -> Coast | None:
        books = step.books
        if books.held or books.shared or books.in_tier:
            return None
        route = step.runtime.headroom.route(step.limit_bytes, books.store.capacity_bytes)
        return None if route is None else Coast(step, route)

    def pack(self, step: Step, tensor: torch.Tensor) -> Packed:
        runtime = step.runtime
        runtime.activity += 1
        if runtime.listeners.failures:
            runtime.listeners.raise_failure()
        if self.has_room():
            if not _torch.is_ordinary(tensor) or tensor.device != step.tape.torch_device:
                return Kept(tensor)
            if is_parameter(tensor):
                return Kept(tensor, views_a_weight=_torch.base_or_self(tensor).is_leaf)
            if is_borrowed(tensor):
                return Kept(tensor)
            storage = tensor.untyped_storage()
            reference = self._by_storage.get(id(storage))
            hold = (None if reference is None else reference()) or self._new_hold(storage)
            if hold is not None:
                return Loose(step, hold, tensor)
        step.stop_coasting()
        return step.pack(tensor)

    def _new_hold(self, storage: torch.UntypedStorage) -> _Hold | None:
        """`None` if the step has left the route."""
        position, nbytes, node = len(self._sizes), storage.nbytes(), _torch.next_node_number()
        if position == len(self._route.saves):
            return None
        expected = self._route.saves[position]
        if not position:
            self._first_node = node - expected.node
        if (
            node - self._first_node != expected.node
            or nbytes > self._slack * expected.note.nbytes
            or self._saved_bytes + nbytes > self._allowed_bytes
        ):
            return None
        hold = _Hold()
        reference = weakref.ref(hold, self._released.append)
        self._sizes.append(nbytes)
        self._holds.append(reference)
        self._positions[id(reference)] = position
        self._by_storage[id(storage)] = reference
        self._largest_bytes = max(self._largest_bytes, nbytes)
        self._count(position, nbytes)
        return hold

    def has_room(self) -> bool:
        """Whether the rest of the process has left enough."""
        if self._released:
            self.count_released()
        monitor = self._monitor
        if monitor is None or not monitor.look(0, self._largest_bytes):
            return True
        limit_bytes = monitor.room_bytes + self._saved_bytes
        return self._saved_bytes <= self._route.allowance_bytes(limit_bytes, self._store.capacity_bytes)

    def count_released(self) -> None:
        while self._released:
            try:
                position = self._positions[id(self._released.pop())]
            except IndexError:  # Another thread has taken the last.
                return
            self._count(position, -self._sizes[position])

    def _count(self, position: int, change: int) -> None:
        self._saved_bytes += change
        if self._route.saves[position].note.fate is not None:
            self._kept_bytes += change
            self._tally.peak_bytes = max(self._tally.peak_bytes, self._kept_bytes)
            self._tally.mark_level(self._kept_bytes)

    @property
    def is_empty(self) -> bool:
        return next(self._live(), None) is None

    def hand_over(self, step: Step) -> None:
        for position, hold in self._live():
            expected = self._route.saves[position].note
            self._handed_over.add(expected)
            for i in range(len(hold.views)):
                view = hold.views[i]
                if type(view) is torch.Tensor:
                    view = hold.views[i] = step.pack(view)
                    if type(view) is Saved:
                        value = view.cell.value
                        value.note.module = expected.module
                        if (
                            expected.is_weight_copy
                            and value.state is SHARED
                            and not value.note.is_weight_copy
                        ):
                            step.ledger.count_weight_copy(value)

    def give_up(self) -> None:
        for _, hold in self._live():
            hold.views = [None] * len(hold.views)

    def _live(self) -> Iterator[tuple[int, _Hold]]:
        return ((i, hold) for i, reference in enumerate(self._holds) if (hold := reference()) is not None)

    def notes(self) -> list[Note]:
        """For the report: this step's sizes, under the route's names. The ledger has notes of its own."""
        sizes = {save.note: nbytes for save, nbytes in zip(self._route.saves, self._sizes, strict=False)}
        return [dataclasses.replace(n, nbytes=sizes[n]) for n in sizes if n not in self._handed_over]

    def predicted_peak_bytes(self) -> int:
        on_route = sum(save.note.nbytes for save in self._route.saves[: len(self._sizes)])
        return self._route.peak_bytes * (sum(self._sizes) or 1) // (on_route or 1)
