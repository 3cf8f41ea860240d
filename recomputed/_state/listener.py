"""Brings state in as the program's own ops use it, and takes on what they make that is state too.

It knows ops, and nothing of optimizers or of loading. So both work for code that it has never seen.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from recomputed import _compat
from recomputed._compat import patches
from recomputed._memory.aliases import is_extension_loaded
from recomputed._native import lists, pool, uses
from recomputed._native.lists import ListCall
from recomputed._native.uses import Found, OnResults, Use
from recomputed._state import deferred, loading, signals
from recomputed._state.deferred import Deferred
from recomputed._state.inventory import Entry, Key, Kind
from recomputed._state.pager import Pager
from recomputed._state.watcher import Watcher

# An op that gets more storages than this works through a list, as `_foreach_norm` does.
_MOST_AT_ONCE = 8
# The third part of the key of a weight's cast, and of a part of its gradient.
_CAST, _PART = -1, -2
# These take a frozen weight's pointer to read it, or to find tied weights.
_READERS = ("torch", "safetensors", "huggingface_hub", "transformers", "accelerate", "peft", "bitsandbytes")


class _Making(NamedTuple):
    """Code whose results are state, such as an optimizer's step."""

    thread: int
    kind: Kind
    #: Whether it is known to reach tensors through torch's ops alone.
    uses_only_ops: bool


class Listener:
    def __init__(self, pager: Pager, owner: object) -> None:
        """The pager cannot work without its `owner`."""
        self._owner = weakref.ref(owner)
        self._pager, self._watcher, self.deferred = pager, Watcher(pager), Deferred(pager)
        pager.unfinished = self.deferred.tasks
        self.in_block = self.wants_reads = False
        self._making: _Making | None = None
        weakref.finalize(self, uses.refresh).atexit = False

    @property
    def is_making(self) -> bool:
        return self._making is not None

    def refresh(self, *, is_paging: bool = False) -> None:
        """Listen for what matters now. With nothing away, that is what loads or converts weights."""
        pager, making = self._pager, self._making
        self.wants_reads = pager.mover.hears_uses = is_paging or bool(pager.homes.all or self.deferred.tasks)
        uses.set_listening(self, self.wants_reads or making is not None or not self.in_block)
        lists.set_taking(self, self.wants_reads or making is not None)
        # Without it, the program would go on with weights that are never updated.
        if self.deferred.tasks:
            _unfinished[self] = self._owner()
        else:
            _unfinished.pop(self, None)
        is_announced = self.in_block or (making is not None and making.uses_only_ops)
        self._watcher.set(self.wants_reads and not (pager.homes.copies or is_announced))

    def look_for_unheard_code(self) -> None:
        """A C++ extension or a compiled graph can reach a tensor with no op, and with no pointer taken."""
        pager = self._pager
        if pager.homes.copies and not (_compat.has_compiled_code() or is_extension_loaded()):
            pager.mover.hears_writes = True
            _trusting.add(self)
            for patch in _new_code:
                patch.acquire(_trusting)
        else:
            self.stop_trusting()

    def stop_trusting(self) -> None:
        self.finish()
        self._pager.mover.stop_trusting()
        _trusting.discard(self)
        for patch in () if _trusting else _new_code:
            patch.release(_trusting)

    def finish(self) -> None:
        """Run all that has been put off."""
        with self._pager.working() as can_work:
            if can_work and self.deferred.tasks:
                self.deferred.finish()
                self._pager.mover.land()
            if can_work:
                _unfinished.pop(self, None)

    def close(self) -> None:
        self.stop_trusting()
        uses.set_listening(self, False)
        lists.set_taking(self, False)
        self._pager.mover.hears_uses = self.wants_reads = False
        self._watcher.close()

    @contextlib.contextmanager
    def making(self, kind: Kind, *, uses_only_ops: bool = False) -> Iterator[None]:
        """Meanwhile, the large results of this thread's ops are state of that kind."""
        pager, before = self._pager, self._making
        with contextlib.ExitStack() as stack:
            stack.callback(self._stop_making, before)
            self._making = _Making(threading.get_ident(), kind, uses_only_ops)
            self.refresh()
            stack.enter_context(uses.hearing_all())
            if not pager.device.is_accelerator:
                # This cap refuses nothing. Its pool also spares the temporaries their page faults.
                stack.enter_context(pool.asking(self._make_room))
                stack.enter_context(pager.device.capped(pager.total_bytes))
            yield

    def _stop_making(self, before: _Making | None) -> None:
        try:
            if self.deferred.has_strangers or not self._pager.mover.hears_writes:
                self.finish()
        finally:
            self._making = before
            self.refresh()

    def _make_room(self, nbytes: int, cap_bytes: int, is_own_work: bool) -> None:
        pager = self._pager
        with pager.working() as can_work:
            if can_work:
                pager.clean()
                pager.shed(pager.device.used_bytes() + nbytes - cap_bytes)

    def relieve(self) -> bool:
        with self._pager.working() as can_work:
            return can_work and self._pager.shed_for_retry()

    def _own_making(self) -> _Making | None:
        making = self._making
        return making if making is not None and making.thread == threading.get_ident() else None

    # Ops

    def hear(self, use: Use, found: Found, made_bytes: int) -> tuple[bool, OnResults | None]:
        pager, making = self._pager, self._own_making()
        found = [] if use.is_shape_only else found
        if not found and making is None:
            return use.is_shape_only, None
        with pager.working() as can_work:
            if not can_work:
                return use.is_kernel, None
            self.deferred.finish(address for address, _ in found)
            by_address = pager.inventory.by_address
            entries = list(
                dict.fromkeys(by_address[address] for address, _ in found if address in by_address)
            )
            written = [by_address[each] for each, at in found if at in use.written and each in by_address]
            if not entries and making is None:
                return False, None
            for entry in entries:
                entry.may_be_busy |= use.is_collective
            if not use.is_kernel:
                pager.mover.expose_gradients(entries)
            if not self._use(entries, written, made_bytes * self._takes_room(use, making), making):
                return False, None
            pager.mover.forget_pointers()
            for entry in () if use.is_kernel else entries:
                # Another library's op may not declare what it writes.
                entry.is_unchanged &= entry.is_frozen
                if use.is_collective and entry.kind is not Kind.GRADIENT and pager.homes.copies:
                    pager.mover.in_collectives.add(entry)
            # Autocast goes on to call the op on a cast of the weight.
            covers = use.is_kernel and not torch.is_autocast_enabled(pager.device.torch_device.type)
            return covers, self._on_results(use, entries, making)

    def _takes_room(self, use: Use, making: _Making | None) -> bool:
        """Whether room has to be made beforehand for one more tensor. In a block the monitor sees to that."""
        is_outside, is_on_host = not self.in_block, not self._pager.homes.copies
        if use.name == "aten::copy_":
            return is_outside and is_on_host  # Its source may be mapped from a file, and become resident now.
        if making is not None:
            return not (use.written or is_on_host)  # The CPU's pool asks for what it really needs.
        return is_outside and use.name == "aten::_to_copy"

    def _use(
        self, entries: list[Entry], written: list[Entry], made_bytes: int, making: _Making | None
    ) -> bool:
        """Return false if that is left to the ops that this one calls."""
        pager, is_list = self._pager, len(entries) > _MOST_AT_ONCE
        if is_list and not pager.homes.copies:
            # On a CPU such an op mostly calls another for each tensor.
            self._watcher.set(self.wants_reads)
            return False
        if is_list:
            pager.use_in_place(entries, set(written))
        elif making is not None or made_bytes:
            pager.use_for_update(entries, written, [made_bytes] if made_bytes else [])
        else:
            if not self.in_block:
                pager.clean()
            pager.use(entries, written)
        self._land_for_program(making)
        return True

    def _land_for_program(self, making: _Making | None) -> None:
        """Its own code is next. Unless that is a model's, it may write state and not be heard of."""
        if not (
            self._pager.mover.hears_writes or (self.in_block if making is None else making.uses_only_ops)
        ):
            self._pager.mover.land()

    def _on_results(self, use: Use, entries: list[Entry], making: _Making | None) -> OnResults | None:
        if making is not None:
            return functools.partial(self._adopt, making.kind, None)
        first = entries[0]
        if use.name == "aten::add" and first.key[2] == _PART:
            return functools.partial(self._adopt, Kind.GRADIENT, first.key)
        # Autocast keeps a cast until the end of the forward. Outside a block, the model is being converted.
        is_cast = use.name == "aten::_to_copy" and first.kind is Kind.WEIGHT
        if is_cast and (not self.in_block or (_compat.caches_casts() and not first.is_frozen)):
            return functools.partial(self._adopt, Kind.WEIGHT, (Kind.WEIGHT, first.key[1], _CAST))
        return (lambda _, sources: loading.release(sources)) if use.name == "aten::copy_" else None

    def _adopt(
        self, kind: Kind, key: Key | None, results: list[torch.UntypedStorage], sources: list[torch.Tensor]
    ) -> None:
        with self._pager.working() as can_work:
            if not self._pager.homes.copies:
                loading.release(sources)
            for storage in results if can_work else ():
                if (entry := self._pager.adopt(storage, kind, key)) is not None:
                    # Other nodes may get the same tensor, and write it in ways that are not heard of.
                    entry.is_exposed = kind is Kind.GRADIENT and not self._pager.mover.hears_writes
            if can_work:
                self._land_for_program(self._own_making())

    def adopt_part(self, gradient: torch.Tensor, weight: torch.Tensor) -> None:
        """Of a gradient, which autograd holds until the other parts have come."""
        if (storage := _compat.memory_of(gradient)) is not None:
            self._adopt(Kind.GRADIENT, (Kind.GRADIENT, id(weight), _PART), [storage], [])

    def hear_of_read(self, storage: torch.UntypedStorage) -> None:
        self.hear(Use("a read"), [(_compat.address_of(storage), 0)], 0)

    def hear_of_pointer(self, storage: torch.UntypedStorage, package: str) -> None:
        pager, address = self._pager, _compat.address_of(storage)
        if address not in pager.inventory.by_address and address not in self.deferred.tasks:
            return
        with pager.working() as can_work:
            if can_work:
                self.deferred.finish([address])
                if (entry := pager.inventory.by_address.get(address)) is not None:
                    pager.mover.hold_for_pointer(entry)
                    entry.is_unchanged &= entry.is_frozen and package in _READERS

    # Ops on lists

    def take(self, call: ListCall) -> Any:
        pager, making = self._pager, self._own_making()
        by_address, tasks = pager.inventory.by_address, self.deferred.tasks
        storages = ((_compat.storage_of(tensor), writes) for tensor, writes in deferred.tensors_of(call))
        found = [(_compat.address_of(storage), writes) for storage, writes in storages if storage is not None]
        if not any(address in by_address or address in tasks for address, _ in found):
            return NotImplemented
        with signals.put_off(), pager.working() as can_work:
            if can_work and deferred.can_be_split(call):
                is_safe = pager.mover.hears_writes and (
                    making is not None or any(writes for _, writes in found)
                )
                is_own = making is not None and making.uses_only_ops
                try:
                    self.refresh(is_paging=True)
                    result = self.deferred.split(call, puts_off=is_safe or is_own, trusts_strangers=is_own)
                finally:
                    self.refresh()
                self._land_for_program(making)
                return result
            if can_work:
                self.deferred.finish(address for address, _ in found)
                entries = {by_address[address]: None for address, _ in found if address in by_address}
                written = [by_address[each] for each, writes in found if writes and each in by_address]
                self._use(list(entries), written, 0, making)
        return call.kernel(*call.args, **call.kwargs)


#: Those that have put something off, with their owners, and those that rely on there being no code that is
#: not heard of.
_unfinished: dict[Listener, object] = {}
_trusting: weakref.WeakSet[Listener] = weakref.WeakSet()


def _before_new_code(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for listener in list(_trusting):
        listener.stop_trusting()
    return function(*args, **kwargs)


_new_code = patches.before_compiling(_before_new_code), patches.around_extension_import(_before_new_code)
