"""How many bytes of activations may be held now, given the budget and all that takes from it."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from offload import Device
from recomputed._budget.budget import MemoryBudget
from recomputed._budget.census import Census
from recomputed._budget.lesson import Lesson
from recomputed._budget.monitor import Monitor
from recomputed._budget.outlook import Outlook
from recomputed._budget.sizes import format_bytes, resolve
from recomputed._budget.state import FixedState
from recomputed._plan.trace import MOST_CACHED_SHARE

_log = logging.getLogger("recomputed")

UNLIMITED = sys.maxsize // 4
_GAP_SHARE = 0.05


class Limit:
    def __init__(self, device: Device, budget: MemoryBudget, published: Any) -> None:
        """The engine reads the figures from `published` (`_native/engine/limits.h`)."""
        self._device, self._budget, self._published = device, budget, published
        self.outlook: Outlook = published.outlook
        where = self.torch_device = device.torch_device
        # In Python, torch builds a hundred statistics to give one.
        read = functools.partial(published.allocated_bytes, where) if where.type == "cuda" else None
        self.monitor = None if budget.total is None else Monitor(device, self.outlook, read)
        self.activation_bytes = UNLIMITED
        #: What eviction aims for. Under `total` it leaves a margin, which a step may use rather than fail.
        self.aim_bytes = UNLIMITED
        self.census = Census(device.torch_device)
        #: What was left after the device last ran out of memory.
        self._known_fit = Lesson()
        #: The same, for the rest of this step.
        self._step_fit_bytes = UNLIMITED
        #: What activations may have of the room that they share with managed state.
        self._share_bytes = UNLIMITED
        self._has_logged = self._has_logged_gaps = False

    def begin_step(self, held_bytes: int, least_bytes: Callable[[], int] | None, *, was_short: bool) -> None:
        """`least_bytes` tells how little the last step could have held. It is `None` if that has failed."""
        budget = self._budget
        # Under `total`, the headroom looks after what an accelerator's step has got over by itself.
        has_headroom = self.monitor is not None and self._device.is_accelerator and least_bytes is not None
        if self._step_fit_bytes < self._lasting_fit_bytes and not has_headroom:
            self._known_fit.learn(self._step_fit_bytes)
        self._step_fit_bytes = UNLIMITED
        self._known_fit.count_step()
        if budget.activations is not None:
            self.activation_bytes = min(resolve(budget.activations, self._device.capacity_bytes), UNLIMITED)
        self._published.begin_step(self.activation_bytes, int(self.activation_bytes * MOST_CACHED_SHARE))
        self.outlook = self._published.outlook
        if self.monitor is not None:
            self.monitor.begin_step(
                self.total_bytes(), held_bytes, self.outlook, least_bytes, was_short=was_short
            )
        self._update()

    def total_bytes(self) -> int:
        assert self._budget.total is not None
        return resolve(self._budget.total, self._device.capacity_bytes)

    def share_with_state(self, share_bytes: int | None) -> None:
        self._share_bytes = UNLIMITED if share_bytes is None else share_bytes
        self._update()

    @property
    def drifts(self) -> bool:
        """Whether the next step's limit is likely to differ a little."""
        return self.aim_bytes != self._budget.activations

    @property
    def ceiling_bytes(self) -> int:
        """Past this the step fails."""
        if self.monitor is None:
            return self.activation_bytes
        return min(self.activation_bytes, self.monitor.total_bytes - self.monitor.other_bytes)

    def warn_of_cache(self) -> None:
        if not self._has_logged:
            self._has_logged = True
            _log.warning(
                "Autocast's cache holds weight copies of more than the %s that activations allows for them, "
                "and the rest comes on top. Pass cache_enabled=False to torch.autocast, or set total.",
                format_bytes(int(self.activation_bytes * MOST_CACHED_SHARE)),
            )

    @property
    def known_fit_bytes(self) -> int:
        return min(self._step_fit_bytes, self._lasting_fit_bytes)

    @property
    def _lasting_fit_bytes(self) -> int:
        return UNLIMITED if self._known_fit.nbytes is None else self._known_fit.nbytes

    def lower_to(self, nbytes: int) -> None:
        self._step_fit_bytes = nbytes
        self._update()

    # Only `total` gives these anything to do.

    def look(self, held_bytes: int, tick: int) -> None:
        if self.monitor is not None:
            self.monitor.look(held_bytes, tick)
            self._update()
            self._published.note_look(tick, *self.monitor.next_look())
            self.make_way(min(held_bytes, self.aim_bytes))

    def make_way(self, held_bytes: int) -> None:
        """The ledger is about to hold that much, for which managed state may have to leave."""
        if self.monitor is not None and (spare_bytes := self.monitor.movable.spare_bytes) > 0:
            excess_bytes = held_bytes + spare_bytes - self.monitor.room_bytes
            if excess_bytes > 0:
                self.monitor.movable.shed(min(excess_bytes, spare_bytes))

    def take_from_state(self, storage: torch.UntypedStorage) -> None:
        assert self.monitor is not None
        self.monitor.movable.give_up(storage)

    def enter_backward(self, held_bytes: int, tick: int, *, was_short: bool) -> None:
        self.outlook.enter_backward(tick)
        if was_short:
            self.trim(held_bytes)
        self.look(held_bytes, tick)
        if was_short and not self._has_logged_gaps and (advice := self.about_gaps()):
            self._has_logged_gaps = True
            _log.warning(advice)

    def end_backward(self, tick: int) -> None:
        self.outlook.end_backward(tick)
        if self.monitor is not None and self.monitor.headroom is not None:
            self.monitor.headroom.count_flushes()

    def about_gaps(self) -> str:
        """Advice, if fragmentation takes a notable part of `total`."""
        nbytes = 0 if self.monitor is None else self._device.stranded_bytes()
        if self.monitor is None or nbytes <= _GAP_SHARE * self.monitor.total_bytes:
            return ""
        return (
            f"{format_bytes(nbytes)} of total is lost to gaps in the allocator's segments. Set the "
            "environment variable PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to have that room for "
            "activations."
        )

    def trim(self, held_bytes: int, *, force: bool = False) -> None:
        if self.monitor is not None:
            self.monitor.trim(held_bytes, force=force)
            self._update()

    def _update(self) -> None:
        monitor, self.aim_bytes = self.monitor, min(self.activation_bytes, self.known_fit_bytes)
        if monitor is not None:
            self.aim_bytes = min(self.aim_bytes, monitor.aim_bytes, self._share_bytes)
        is_shared = monitor is not None and not isinstance(monitor.movable, FixedState)
        room_bytes = monitor and monitor.room_bytes
        ceiling_bytes = self.ceiling_bytes
        highest_bytes = max(ceiling_bytes, min(self.activation_bytes, monitor.free_bytes if monitor else 0))
        self._published.update(
            self.aim_bytes, ceiling_bytes, highest_bytes, self.known_fit_bytes, room_bytes, is_shared
        )
