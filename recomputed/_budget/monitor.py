"""Turns `total` into room for activations, by watching what the rest of the process uses.

    total = other + what the ledger holds + margin

`other` is measured at packs and unpacks. The margin covers what ops allocate between two such looks.
"""

from __future__ import annotations

import time

from offload import Device
from recomputed._budget.sizes import format_apart, format_bytes
from recomputed._errors import BudgetError

# An allocation that matters takes longer than this, and a look costs about a hundredth of it.
_LOOK_EVERY_SECONDS = 3e-4
# A page becomes resident only when it is touched, and no host touches this many bytes a second. So with
# gigabytes to spare, looks can be further apart. An accelerator hands out any amount at once.
_HOST_GROWTH_BOUND = 1e12
# A backward op holds its incoming gradient, its result and a temporary.
_TEMPORARIES = 3


class Monitor:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.total_bytes = 0
        self.other_bytes = 0
        #: What the ledger should aim for in this step, leaving room for what is known to come.
        self.target_bytes = 0
        self._other_at_start = 0
        self._other_after_trim = 0
        self._largest_bytes = 0
        self._growth_bytes: int | None = None
        self._step_growth_bytes: int | None = None
        self._next_look_at = 0.0

    def begin_step(self, total_bytes: int, held_bytes: int, *, was_short: bool) -> None:
        self.total_bytes = total_bytes
        if self._step_growth_bytes is not None:
            self._growth_bytes = max(self._step_growth_bytes, int(0.9 * (self._growth_bytes or 0)))
        self._step_growth_bytes = None
        self._measure(held_bytes)
        if was_short or self._growth_bytes is None or self.other_bytes > total_bytes / 2:
            self.trim(held_bytes)
        self._other_at_start = self.other_bytes
        if self._growth_bytes is None:
            # Gradients and temporaries have not been seen yet.
            self.target_bytes = max(0, total_bytes - self.other_bytes) // 2
        else:
            self.target_bytes = max(0, self.room_bytes - self._growth_bytes)

    @property
    def room_bytes(self) -> int:
        """What the ledger may hold now."""
        return self.total_bytes - self.other_bytes - self._margin_bytes

    @property
    def _margin_bytes(self) -> int:
        wanted = _TEMPORARIES * self._largest_bytes + self.total_bytes // 100
        return max(0, min(wanted, (self.total_bytes - self._other_at_start) // 2))

    def look(self, held_bytes: int, largest_bytes: int) -> bool:
        """Return whether `room_bytes` may have changed."""
        if largest_bytes > self._largest_bytes:
            self._largest_bytes = largest_bytes
        elif time.perf_counter() < self._next_look_at:
            return False
        self._measure(held_bytes)
        return True

    def trim(self, held_bytes: int, *, force: bool = False) -> None:
        """Have freed memory returned, if enough may have piled up to be worth the page faults to come."""
        if force or self.other_bytes - self._other_after_trim > self._margin_bytes // 4:
            self._device.trim()
            self._measure(held_bytes)
            self._other_after_trim = self.other_bytes

    def note_growth(self) -> None:
        """Remember, for the next step, what the rest needs while the ledger is at its fullest."""
        growth = self.other_bytes - self._other_at_start
        self._step_growth_bytes = max(self._step_growth_bytes or 0, growth)

    def error(self, place: str, activation_bytes: int) -> BudgetError:
        needed = self.other_bytes + activation_bytes
        need, limit = format_apart(needed, self.total_bytes)
        return BudgetError(
            f"{place} needs {need} at once, but total={limit}. "
            f"Of that, {format_bytes(self.other_bytes)} is outside the scheduler's control (weights, "
            "gradients, optimizer state, temporaries, tensors that the program holds). "
            "Raise total, shrink the batch, or add a tier with host= or disk=.",
            needed,
        )

    def _measure(self, held_bytes: int) -> None:
        used_bytes = self._device.used_bytes()
        self.other_bytes = max(0, used_bytes - held_bytes)
        self._other_after_trim = min(self._other_after_trim, self.other_bytes)
        seconds = _LOOK_EVERY_SECONDS
        if not self._device.is_accelerator:
            seconds = max(seconds, (self.total_bytes - used_bytes) / _HOST_GROWTH_BOUND)
        self._next_look_at = time.perf_counter() + seconds
