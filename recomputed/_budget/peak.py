"""Measures how high the process gets, and says so when that is past `total`."""

from __future__ import annotations

import functools
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from offload import Device
from offload.device import Accelerator
from recomputed._budget.census import Census
from recomputed._budget.optimizer_room import prepare_cache
from recomputed._budget.sizes import format_apart
from recomputed._errors import warn_at_caller

_OUTSIDE = (
    "The scheduler cannot act there. Call scheduler.manage(model, optimizer) so that it can, raise total to "
    "{peak}, or have that code use less: an optimizer takes the least with fused=True, or else foreach=False."
)
_MANAGED = (
    "manage() could not make room for what that code allocates or reads at once. Raise total to {peak}, give "
    "the budget a larger tier, or have that code use less: an optimizer takes the least with fused=True, and "
    "torch.load with mmap=True."
)
_INSIDE = (
    "The scheduler could not see that allocation coming, as happens with memory that is not a tensor's, "
    "and in a backward after the block. Raise total to {peak}, or shrink the batch."
)


class PeakWatch:
    def __init__(self, device: Device, census: Census) -> None:
        self._device, self._census = device, census
        self.total_bytes: int | None = None
        #: The highest so far in the running step, or in the last.
        self.step_bytes = 0
        #: Whether an optimizer has stepped since that began, which ends a loop. And the highest in that loop.
        self.has_updated, self._loop_bytes = False, 0
        self.is_managed = False
        self._mark_bytes = device.high_water_bytes()
        self._in_block = False
        self._warned: set[str] = set()
        _watches.add(self)
        _hear_of_optimizer_steps()

    def close(self) -> None:
        _watches.discard(self)
        if not _watches:
            for handle in _hear_of_optimizer_steps():
                handle.remove()
            _hear_of_optimizer_steps.cache_clear()

    def begin_step(self, total_bytes: int | None) -> None:
        self.check_outside("between two steps, as it may in optimizer.step()")
        self._loop_bytes = 0 if self.has_updated else max(self._loop_bytes, self.step_bytes)
        self.total_bytes, self.step_bytes, self._in_block, self.has_updated = total_bytes, 0, True, False

    @property
    def reported_bytes(self) -> int:
        return max(self.step_bytes, self._loop_bytes * self.has_updated)

    def sample(self) -> None:
        self.step_bytes = max(self.step_bytes, self._device.take_sampled_peak())

    def end_backward(self) -> None:
        if not self._in_block:
            self.end_block(has_failed=False)

    def end_block(self, *, has_failed: bool) -> None:
        self.step_bytes = max(self.step_bytes, self._take())
        self._in_block = False
        if not has_failed:
            self._check(self.step_bytes, "during a step", _INSIDE)

    def check_outside(self, place: str) -> None:
        if not self._in_block:
            peak_bytes = self._take()
            self.step_bytes = max(self.step_bytes, peak_bytes * (self.is_managed or self.has_updated))
            self._check(peak_bytes, place, _MANAGED if self.is_managed else _OUTSIDE)

    def before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        device = self._device
        if self.total_bytes is not None and isinstance(device, Accelerator) and not self.is_managed:
            is_first = optimizer not in self._census.optimizers
            prepare_cache(device, optimizer, self.total_bytes, is_first=is_first)

    def after_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._census.optimizers.add(optimizer)
        self.has_updated = True
        self.check_outside("outside the scheduler's block, in or before optimizer.step()")

    def _take(self) -> int:
        """The highest since the last call. The high-water mark is the user's to reset, so it is only read."""
        before, self._mark_bytes = self._mark_bytes, self._device.high_water_bytes()
        return max(self._device.take_sampled_peak(), self._mark_bytes * (self._mark_bytes != before))

    def _check(self, peak_bytes: int, place: str, remedy: str) -> None:
        if self.total_bytes is not None and peak_bytes > self.total_bytes and remedy not in self._warned:
            self._warned.add(remedy)
            peak, total = format_apart(peak_bytes, self.total_bytes)
            message = f"The process reached {peak} {place}, which is past total={total}. "
            warn_at_caller(message + remedy.format(peak=peak))


_watches: weakref.WeakSet[PeakWatch] = weakref.WeakSet()


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for watch in list(_watches):
            watch.before_optimizer_step(optimizer)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for watch in list(_watches):
            watch.after_optimizer_step(optimizer)


@functools.cache
def _hear_of_optimizer_steps() -> tuple[RemovableHandle, RemovableHandle]:
    """A watch that is just dropped leaves this in place: a finalizer may run while torch walks the hooks."""
    return register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step)
