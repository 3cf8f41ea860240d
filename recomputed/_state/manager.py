"""Tells the pager where the training loop is, and what room the rest of the loop needs there.

phase        AFTER_STEP         IN_BLOCK              BEFORE_STEP   IN_STEP
loop         zero_grad, eval    forward, backward     clipping      optimizer.step
stays free   the last block's   the monitor's margin  a little      a little
order        none               the last block's      none          the optimizer's
"""

from __future__ import annotations

import contextlib
import enum
import os
import threading
import weakref

import torch
from torch.optim import Optimizer

from offload import Device, OffloadError
from offload.homes import Homes, Place
from recomputed import _compat
from recomputed._budget.limit import Limit
from recomputed._errors import warn_at_caller
from recomputed._native.uses import Use, Uses
from recomputed._plan.share import StateBytes
from recomputed._state import shortage, signals, split_step, stepping
from recomputed._state.inventory import Inventory, Managed
from recomputed._state.order import Order
from recomputed._state.pager import Pager
from recomputed._state.sharing import Sharing
from recomputed._state.watcher import NEAR_BYTES, Watcher

# An op that gets more storages than this works through a list, as `_foreach_mul_` does.
_MOST_AT_ONCE = 8
# These are shares of the room that the rest of the process leaves.
_AHEAD_SHARE, _MARGIN_SHARE, _ACTIVATION_SHARE = 1 / 32, 1 / 12, 1 / 4
# How full closing may leave the device.
_CLOSING_SHARE = 0.9


class Phase(enum.Enum):
    AFTER_STEP = enum.auto()
    IN_BLOCK = enum.auto()
    BEFORE_STEP = enum.auto()
    IN_STEP = enum.auto()


class Manager:
    def __init__(self, managed: Managed, device: Device, homes: Homes, limit: Limit) -> None:
        self.homes, self._managed, self._device, self._limit = homes, managed, device, limit
        self._uses = Uses()
        self._inventory = Inventory(managed, device.torch_device, self._uses.watch)
        own = weakref.proxy(self)
        self._pager = Pager(
            device, homes, self._inventory, lambda: own._taken_bytes(), lambda: own._set_listening(True)
        )
        self.sharing = Sharing(self._pager)
        #: Whether any storage has a home.
        self.is_paging = False
        self._watcher = Watcher(self._pager)
        self._phase = Phase.AFTER_STEP
        #: By whether the block began with gradients, which it then adds to.
        self._orders = {False: Order(), True: Order()}
        #: The same for the running block, until its order has been learned.
        self._had_gradients: bool | None = None
        #: What the rest of the process leaves of `total` between steps, and what a block needs of that.
        self._room_bytes = self._block_bytes = 0
        self._fetched_before = self._sent_before = 0
        self._homed = StateBytes()
        self._has_warned = False
        #: Its ops get only what the step has asked for already.
        self._stepping_thread: int | None = None

    # For the report. Both are since the last block began.

    @property
    def homed_bytes(self) -> StateBytes:
        """The most of each kind that has lived in the tier."""
        return StateBytes(*map(max, self._homed, self._inventory.sizes(homed=True)))

    @property
    def sent_bytes(self) -> int:
        return self.homes.sent_bytes - self._sent_before

    # The loop

    def take_stock(self) -> None:
        """After the user has handed something over, or loaded it. Raises if the loop cannot fit."""
        pager = self._pager
        with pager.working() as can_work:
            if can_work:
                self._scan()
                pager.take_over()
                self._scan()
                self._reserve(self._inventory.sizes_to_come())
                self._settle()
                if self._device.used_bytes() > pager.total_bytes:
                    raise shortage.error(pager, self._inventory.sizes())

    def begin_block(self) -> None:
        with self._pager.working():
            self._scan()
            self.sharing.begin_block()
            self._had_gradients, self._homed = self._inventory.sizes().gradients > 0, StateBytes()
            self._fetched_before, self._sent_before = self.homes.fetched_bytes, self.homes.sent_bytes
            self._enter(Phase.IN_BLOCK, self._orders[self._had_gradients])

    def end_block(self) -> None:
        with self._pager.working() as can_work:
            if can_work and self._phase is Phase.IN_BLOCK:
                self._learn_order()
                has_optimizer = any(self._managed.optimizers.values())
                self._enter(Phase.BEFORE_STEP if has_optimizer else Phase.AFTER_STEP)
                if not has_optimizer:
                    self._pager.mover.count_step()
                self._check_tier()

    def before_saving(self) -> None:
        """A checkpoint must not get bytes that the disk has lost, or may yet lose."""
        with self._pager.working() as can_work:
            if can_work:
                self._check_tier(flushes=True)

    def leave_in_place(self, storage: torch.UntypedStorage) -> None:
        """It comes back first if there is room, and else stays in its home."""
        pager = self._pager
        with pager.working():
            if (entry := self._inventory.by_address.get(_compat.address_of(storage))) is not None:
                pager.mover.land()
                pager.use([entry])
                pager.mover.bring_back(entry)
                self._inventory.remove([entry])

    def adopt_gradient(self, weight: torch.Tensor) -> None:
        pager = self._pager
        with pager.working() as can_work:
            if can_work and self._inventory.of_gradient(weight) and self._phase is not Phase.IN_BLOCK:
                # The next gradient needs room too, and no monitor may be watching.
                pager.shed(self._inventory.largest_bytes - pager.free_bytes)

    def step(self, optimizer: Optimizer) -> None:
        """The lock is not held while the optimizer runs: a collective's thread may come to need it."""
        if self.homes.pid != os.getpid():
            split_step.step_whole(optimizer)
            return
        with signals.put_off():
            self._step(optimizer)
        self._warn_of_failure()

    def _step(self, optimizer: Optimizer) -> None:
        pager, was_in_block = self._pager, self._phase is Phase.IN_BLOCK
        try:
            self._stepping_thread = threading.get_ident()
            with pager.working():
                parts = self._begin_step(optimizer)
            if parts is None:
                split_step.step_whole(optimizer)
            else:
                stepping.step_in_parts(pager, optimizer, parts)
            with pager.working():
                self._inventory.scan()
                pager.mover.count_step()
                self._enter(Phase.AFTER_STEP)
                self._settle()
                self._check_tier()
        finally:
            self._stepping_thread = None
            with pager.working():
                self._enter(Phase.IN_BLOCK if was_in_block else Phase.AFTER_STEP)

    def _begin_step(self, optimizer: Optimizer) -> list[split_step.Part] | None:
        """`None` if the whole step has room."""
        self._learn_order()
        self._enter(Phase.IN_STEP)
        self._scan()
        parts = split_step.split(optimizer, self._device.torch_device, self._pager.ahead_bytes)
        if not stepping.needs_parts(self._pager, parts):
            return None
        sizes, new_bytes = self._inventory.sizes(), sum(part.new_bytes for part in parts)
        self._reserve(sizes._replace(optimizer=sizes.optimizer + new_bytes))
        return parts

    def close(self, *, brings_back: bool) -> None:
        pager = self._pager
        with pager.working() as can_work:
            if not can_work:
                return
            pager.mover.land()
            self._set_listening(False)
            spare_bytes = _CLOSING_SHARE * self._device.capacity_bytes() - self._device.used_bytes()
            for entry in sorted(self._inventory.entries(), key=lambda entry: -entry.kind):
                spare_bytes -= entry.nbytes * (entry.place is Place.AWAY)
                if (spare_bytes >= 0 and brings_back) or entry.place is Place.HERE:
                    pager.mover.bring_back(entry)
            self._inventory.remove(self._inventory.entries())
            self.homes.release_unused()
        self._watcher.close()

    def _enter(self, phase: Phase, order: Order | None = None) -> None:
        self._pager.follow(order or Order())
        self._phase, self._homed = phase, self.homed_bytes
        self._set_listening(bool(self.homes.all))
        # An op on all gradients holds them as a collective would, so the question is settled before it.
        for entry in self._inventory.entries():
            self._pager.mover.is_idle(entry)

    def _learn_order(self) -> None:
        pager, had_gradients, self._had_gradients = self._pager, self._had_gradients, None
        if pager.keys and had_gradients is not None:
            self._orders[had_gradients] = Order(pager.keys, pager.need_bytes)
            self._block_bytes = max(pager.need_bytes) - (pager.total_bytes - self._room_bytes)
            self.sharing.traffic_bytes = self.homes.fetched_bytes - self._fetched_before

    def _scan(self) -> None:
        pager = self._pager
        pager.mover.land()
        self.homes.recount()
        lost = self._inventory.scan()
        for entry in lost:
            pager.mover.bring_back(entry)
        self._inventory.remove(lost)
        self._check_tier()
        self._warn_of_failure()
        pager.total_bytes, pager.mover.failure = self._limit.total_bytes(), None
        if self.homes.sweeping_bytes:
            pager.sweep()  # After a fork, the old file lasts until all have left it.
        pager.clean()
        self._room_bytes = max(pager.total_bytes - pager.rest_bytes, 0)
        # A power of two, so that the optimizer's parts are the same from step to step.
        pager.ahead_bytes = 1 << int(self._room_bytes * _AHEAD_SHARE).bit_length() >> 1

    def _check_tier(self, *, flushes: bool = False) -> None:
        try:
            self.homes.check(flushes=flushes)
        except OffloadError as error:
            for entry in self._inventory.entries():
                self._pager.mover.bring_back(entry)
            raise OffloadError(
                f"{error}. What the system still had cached is back in RAM, but weights or optimizer state "
                "may be out of date. Resume from the last checkpoint, with another disk_dir."
            ) from None

    def _reserve(self, sizes: StateBytes) -> None:
        """Claim the tier's space before anything moves, or raise."""
        pager, largest_bytes = self._pager, self._inventory.largest_bytes
        excess_bytes = sum(sizes) - self._room_bytes
        if excess_bytes > self.homes.capacity_bytes or self._room_bytes < pager.least_bytes:
            raise shortage.error(pager, sizes)
        # Activations can be recomputed, so they get the tier only as far as the state is unlikely to need it.
        likely_bytes = excess_bytes + int(self._room_bytes * _ACTIVATION_SHARE) + largest_bytes
        self.homes.claim(min(likely_bytes, sum(sizes)))
        try:
            self.homes.reserve(excess_bytes)
        except OffloadError as error:
            pager.mover.failure, self._has_warned = str(error), True
            raise shortage.error(pager, sizes) from None

    def _settle(self) -> None:
        self._pager.clean()
        self._pager.shed(-self._pager.free_bytes)
        self._pager.mover.land()

    def _taken_bytes(self) -> int:
        if self._phase is Phase.IN_BLOCK and (monitor := self._limit.monitor) is not None:
            return self._device.used_bytes() + monitor.margin_bytes + (self.sharing.extra.nbytes or 0)
        margin_bytes = min(int(self._room_bytes * _MARGIN_SHARE), NEAR_BYTES)
        if self._phase is Phase.AFTER_STEP:
            # An evaluation may come next, and nothing says how much it needs. The gradients are about to go.
            margin_bytes = max(margin_bytes, self._block_bytes - self._pager.gradient_bytes_here())
        return self._device.used_bytes() + margin_bytes

    def _warn_of_failure(self) -> None:
        has_warned, self._has_warned = self._has_warned, self._pager.mover.failure is not None
        if self._has_warned and not has_warned:
            warn_at_caller(
                f"{self.sharing.advice()} Nothing is lost, but the loop may be slower, or pass total."
            )

    # Uses

    def _set_listening(self, is_listening: bool) -> None:
        if is_listening != self.is_paging:
            self._uses.set_listening(self, is_listening)
            self.is_paging = self._pager.mover.hears_uses = is_listening
        is_announced = self._phase in (Phase.IN_STEP, Phase.IN_BLOCK)
        self._watcher.set(is_listening and not (self.homes.copies or is_announced))

    def hear(self, use: Use, addresses: list[int], first_count: int) -> bool:
        if threading.get_ident() == self._stepping_thread:
            return True
        pager, found = self._pager, list(map(self._inventory.by_address.get, addresses))
        entries = list(dict.fromkeys(filter(None, found)))
        with pager.working() as can_work:
            if not (can_work and entries):
                return bool(entries) and use.is_kernel
            for entry in entries:
                entry.may_be_busy |= use.is_collective
            if not use.is_kernel:
                pager.mover.expose_gradients(entries)
            is_list = len(entries) > _MOST_AT_ONCE
            if is_list and not self.homes.copies:
                # On a CPU such an op mostly calls another for each tensor.
                self._watcher.set(True)
                return False
            written = list(filter(None, found[:first_count])) if use.writes else ()
            if self._phase is Phase.IN_BLOCK:
                pager.use(entries, written, is_list=is_list)
                return use.is_kernel
            pager.clean()
            with pager.sparing_small_results() if is_list else contextlib.nullcontext():
                pager.use(entries, written, is_list=is_list)
            # The program's own code is next, and may use them in ways that are not heard of.
            pager.mover.land()
            return use.is_kernel
