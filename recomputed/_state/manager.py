"""Tells the pager where the training loop is, and what room the rest of the loop needs there.

phase        AFTER_STEP         IN_BLOCK               BEFORE_STEP
loop         zero_grad, eval    forward, backward      clipping, optimizer.step
stays free   the last block's   the monitor's margin   a little
order        the last gap's     the last block's       the last gap's

A *gap* lasts from the end of one block to the start of the next. Wherever an optimizer steps or state is
loaded, only a little stays free.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from offload import Device, OffloadError
from offload.homes import Homes, Place
from recomputed import _compat
from recomputed._budget import optimizers
from recomputed._budget.limit import Limit
from recomputed._errors import warn_at_caller
from recomputed._native import uses
from recomputed._plan.share import StateBytes
from recomputed._state import loading, partial_gradients, shortage, signals
from recomputed._state.inventory import Inventory, Kind, Managed, bytes_of
from recomputed._state.listener import Listener
from recomputed._state.order import Order
from recomputed._state.pager import Pager
from recomputed._state.sharing import Sharing
from recomputed._state.watcher import NEAR_BYTES

# These are shares of the room that the rest of the process leaves.
_AHEAD_SHARE, _MARGIN_SHARE, _ACTIVATION_SHARE = 1 / 32, 1 / 12, 1 / 4
_SMALL_SHARE = 1 / 8192
# How full closing may leave the device.
_CLOSING_SHARE = 0.9
# A step is left alone if there is room for so many copies of its parameters, or twice that while it has no
# state.
_ROOMY_COPIES = 4


class Phase(enum.Enum):
    AFTER_STEP = enum.auto()
    IN_BLOCK = enum.auto()
    BEFORE_STEP = enum.auto()


class Manager:
    def __init__(self, managed: Managed, device: Device, homes: Homes, limit: Limit) -> None:
        self.homes, self._managed, self._device, self._limit = homes, managed, device, limit
        self._inventory = Inventory(managed, device.torch_device, uses.watch)
        own = weakref.proxy(self)
        self._pager = Pager(
            device, homes, self._inventory, lambda: own._taken_bytes(), lambda: own._start_paging()
        )
        self.listener, self.sharing = Listener(self._pager, self), Sharing(self._pager)
        self._phase = Phase.AFTER_STEP
        #: For each kind of block, and under `None` for a gap.
        self._orders: dict[object, Order] = {}
        #: For the running block: whether it began with gradients, which it then adds to, and with an update.
        self._kind_of_block: object = None
        #: What the rest of the process leaves of `total` between steps, and what a block needs of that.
        self._room_bytes = self._block_bytes = 0
        self._fetched_before = 0
        self._homed = StateBytes()
        self._has_warned = self._is_stepping = self._has_had_backward = False
        #: By `id`, the optimizers that have stepped since everything was last looked at.
        self._stepped: set[int] = set()

    @property
    def is_paging(self) -> bool:
        return self.listener.wants_reads

    # For the report. Both are since the last block began.

    @property
    def homed_bytes(self) -> StateBytes:
        """The most of each kind that has lived in the tier."""
        return StateBytes(*map(max, self._homed, self._inventory.sizes(homed=True)))

    # Loading and saving

    def take_stock(self, coming: Inventory | None = None) -> None:
        """After the user has handed something over, or loaded it. Raises if the loop cannot fit.

        `coming` is what is about to be moved to the device.
        """
        pager = self._pager
        with pager.working() as can_work:
            if can_work:
                self._scan()
                pager.take_over()
                self._scan()
                self._reserve(coming)
                self._settle()
                self.listener.refresh()
                if self._device.used_bytes() + pager.absent_bytes > pager.total_bytes:
                    raise shortage.error(pager, self._inventory.sizes())
        self.listener.look_for_unheard_code()

    @contextlib.contextmanager
    def loading(self, kind: Kind) -> Iterator[None]:
        """Around code that puts state on the device. Each tensor makes room for the next."""
        with self.listener.making(kind):
            yield
        self.take_stock()

    def load(self, optimizer: Optimizer, load: Callable[[], Any]) -> Any:
        with self.loading(Kind.OPTIMIZER):
            result = load()
            loading.detach_from_file(self._pager, optimizer)
        return result

    def before_saving(self) -> None:
        """A checkpoint must not get bytes that the disk has lost, or may yet lose."""
        with self._pager.working() as can_work:
            if can_work:
                self._check_tier(flushes=True)

    # Blocks

    def begin_block(self) -> None:
        pager = self._pager
        self.listener.look_for_unheard_code()
        with pager.working():
            if pager.keys and self._phase is Phase.AFTER_STEP:
                self._orders[None] = Order(pager.keys)
            if self._stepped or not self._managed.optimizers:
                pager.mover.count_step()
            self._scan()
            loading.bring_in(pager)
            self.sharing.begin_block(has_update=bool(self.listener.deferred.tasks))
            self._kind_of_block = self._inventory.sizes().gradients > 0, bool(self.listener.deferred.tasks)
            self._homed, self._has_had_backward = StateBytes(), False
            self._fetched_before = self.homes.fetched_bytes
            self._enter(Phase.IN_BLOCK)

    def end_block(self) -> None:
        pager = self._pager
        with pager.working() as can_work:
            if can_work and self._phase is Phase.IN_BLOCK:
                if pager.keys and (self._has_had_backward or self._kind_of_block not in self._orders):
                    self._orders[self._kind_of_block] = Order(pager.keys, pager.need_bytes)
                    self._block_bytes = max(pager.need_bytes) - (pager.total_bytes - self._room_bytes)
                    self.sharing.traffic_bytes = self.homes.fetched_bytes - self._fetched_before
                is_due = self._managed.optimizers and not self._stepped
                self._enter(Phase.BEFORE_STEP if is_due else Phase.AFTER_STEP)
                self._check_tier()

    def in_backward(self, roots: Iterable[object]) -> contextlib.AbstractContextManager[None]:
        """Around a backward from these tensors."""
        self._has_had_backward = True
        self.listener.finish()
        with self._pager.working():
            self._pager.mover.let_go()  # On a GPU, another thread runs it.
            if not self.is_paging and self._pager.free_bytes > 2 * self._inventory.nbytes:
                return contextlib.nullcontext()
        return partial_gradients.heard_of(roots, self.listener.adopt_part)

    def adopt_gradient(self, weight: torch.Tensor) -> None:
        pager = self._pager
        with pager.working() as can_work:
            if can_work and self._inventory.of_gradient(weight) and self._phase is not Phase.IN_BLOCK:
                # The next gradient needs room too, and no monitor may be watching.
                pager.shed(self._inventory.largest_bytes - pager.free_bytes)

    # The optimizer's step

    def step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """The lock is not held while the optimizer runs: a collective's thread may come to need it."""
        if self.homes.pid != os.getpid() or self._is_stepping:
            return step(optimizer, *args, **kwargs)
        with contextlib.ExitStack() as stack:

            def outside(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
                stack.close()
                loss = closure(*args, **kwargs)
                stack.enter_context(self._stepping(optimizer))
                return loss

            if args and callable(args[0]):
                args = functools.partial(outside, args[0]), *args[1:]
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = functools.partial(outside, kwargs["closure"])
            stack.enter_context(self._stepping(optimizer))
            result = step(optimizer, *args, **kwargs)
        self._warn_of_failure()
        return result

    @contextlib.contextmanager
    def _stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """Its work is in proportion to this optimizer's parameters, since each parameter may have one."""
        pager, weights = (
            self._pager,
            [weight for group in optimizer.param_groups for weight in group["params"]],
        )
        try:
            with signals.put_off():
                self._is_stepping = True
                self._begin_step(optimizer)
                with self._listening_to(optimizer, weights):
                    yield
                with pager.working():
                    for weight in weights:
                        self._inventory.of_state(optimizer, weight)
                    pager.mover.let_go()
                    pager.mover.in_collectives.clear()
                    self._settle()
                    self._check_tier()
        finally:
            self._is_stepping = False

    def _listening_to(
        self, optimizer: Optimizer, weights: list[torch.Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        nbytes = sum(bytes_of(each, self._device.torch_device) for each in weights if each.grad is not None)
        copies = _ROOMY_COPIES * (1 if optimizer.state else 2)
        if not self.is_paging and copies * nbytes <= self._pager.free_bytes:
            return contextlib.nullcontext()
        uses_only_ops = optimizers.is_torchs_own(optimizer) and not _compat.dynamo_callback()
        return self.listener.making(Kind.OPTIMIZER, uses_only_ops=uses_only_ops)

    def _begin_step(self, optimizer: Optimizer) -> None:
        is_first = self._phase is Phase.BEFORE_STEP or id(optimizer) in self._stepped
        if is_first and self._phase is not Phase.IN_BLOCK:
            self.listener.look_for_unheard_code()
            with self._pager.working():
                self._scan()
                self._reserve()
                loading.bring_in(self._pager)
                self._phase = Phase.AFTER_STEP
        with self._pager.working():
            self._pager.mover.land()  # Its kernels may be no ops.
            if not self._stepped:
                self._homed = self.homed_bytes
        self._stepped.add(id(optimizer))

    def leave_at_rest(self) -> None:
        """Its scheduler has been dropped. A move that never ended would keep its storage alive."""
        self.listener.stop_trusting()
        with self._pager.working() as can_work:
            if can_work:
                self._pager.mover.land()

    def close(self, *, brings_back: bool) -> None:
        pager = self._pager
        self.listener.finish()
        with pager.working() as can_work:
            if not can_work:
                return
            pager.mover.land()
            spare_bytes = _CLOSING_SHARE * self._device.capacity_bytes() - self._device.used_bytes()
            for entry in sorted(self._inventory.entries(), key=lambda entry: -entry.kind):
                spare_bytes -= entry.nbytes * (entry.place is Place.AWAY)
                if (spare_bytes >= 0 and brings_back) or entry.place is Place.HERE:
                    pager.mover.bring_back(entry)
            self._inventory.remove(self._inventory.entries())
            self.homes.release_unused()
        self.listener.close()

    def _start_paging(self) -> None:
        if not self.is_paging:
            self.listener.refresh(is_paging=True)

    def _enter(self, phase: Phase) -> None:
        self.listener.in_block = in_block = phase is Phase.IN_BLOCK
        self._pager.follow(self._orders.get(self._kind_of_block if in_block else None) or Order())
        self._phase, self._homed = phase, self.homed_bytes
        self.listener.refresh()
        # An op on all gradients holds them as a collective would, so the question is settled before it.
        for entry in self._inventory.entries():
            self._pager.mover.is_idle(entry)

    def _scan(self) -> None:
        pager = self._pager
        self._stepped.clear()
        pager.mover.land()
        self.homes.recount()
        lost = self._inventory.scan(self.listener.deferred.tasks)
        for entry in lost:
            pager.mover.bring_back(entry)
        self._inventory.remove(lost)
        self._check_tier()
        self._warn_of_failure()
        pager.total_bytes, pager.mover.failure = self._limit.total_bytes(), None
        pager.absent = loading.find_absent(pager)
        pager.absent_bytes = sum(pager.absent.values())
        if self.homes.sweeping_bytes:
            pager.sweep()  # After a fork, the old file lasts until all have left it.
        pager.clean()
        self._room_bytes = max(pager.total_bytes - pager.rest_bytes, 0)
        pager.ahead_bytes = int(self._room_bytes * _AHEAD_SHARE)
        pager.mover.small_bytes = min(
            int(self._room_bytes * _SMALL_SHARE), self._inventory.largest_bytes // 2
        )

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

    def _reserve(self, coming: Inventory | None = None) -> None:
        """Claim the tier's space before anything moves, or raise."""
        pager, inventories = self._pager, list(filter(None, (self._inventory, coming)))
        sizes = StateBytes(*map(sum, zip(*(each.sizes_to_come() for each in inventories), strict=True)))
        largest_bytes, excess_bytes = (
            max(each.largest_bytes for each in inventories),
            sum(sizes) - self._room_bytes,
        )
        least_bytes = max(pager.least_bytes, largest_bytes)
        if excess_bytes > self.homes.capacity_bytes or self._room_bytes < least_bytes:
            raise shortage.error(pager, sizes, least_bytes)
        # Activations can be recomputed, so they get the tier only as far as the state is unlikely to need it.
        likely_bytes = excess_bytes + int(self._room_bytes * _ACTIVATION_SHARE) + largest_bytes
        self.homes.claim(min(likely_bytes, sum(sizes)))
        try:
            self.homes.reserve(excess_bytes)
        except OffloadError as error:
            pager.mover.failure, self._has_warned = str(error), True
            raise shortage.error(pager, sizes) from None

    def _settle(self) -> None:
        pager = self._pager
        loading.bring_in(pager)
        pager.clean()
        pager.shed(-pager.free_bytes)
        pager.mover.land()

    def _taken_bytes(self) -> int:
        is_making = self._is_stepping or self.listener.is_making
        if self._phase is Phase.IN_BLOCK and not is_making and (monitor := self._limit.monitor) is not None:
            return self._device.used_bytes() + monitor.margin_bytes + (self.sharing.extra.nbytes or 0)
        margin_bytes = min(int(self._room_bytes * _MARGIN_SHARE), NEAR_BYTES)
        if self._phase is Phase.AFTER_STEP and not is_making:
            # An evaluation may be running, and nothing says how much it needs.
            margin_bytes = max(margin_bytes, self._block_bytes)
        return self._device.used_bytes() + margin_bytes

    def _warn_of_failure(self) -> None:
        has_warned, self._has_warned = self._has_warned, self._pager.mover.failure is not None
        if self._has_warned and not has_warned:
            warn_at_caller(
                f"{self.sharing.advice()} Nothing is lost, but the loop may be slower, or pass total."
            )
