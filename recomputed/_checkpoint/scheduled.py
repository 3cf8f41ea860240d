"""A region under a scheduler. Its saved tensors go to the step, which replays it only if it has to."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._checkpoint.call import Call
from recomputed._checkpoint.copies import copy_of
from recomputed._checkpoint.inputs import aliasing_error
from recomputed._checkpoint.region import Region, Slot
from recomputed._checkpoint.sessions import Session, explicit_session
from recomputed._memory.lineage import missing_ancestry
from recomputed._memory.packed import Kept, Packed
from recomputed._memory.restore import restore_ahead
from recomputed._memory.values import ABSENT, HELD, Value
from recomputed._record.announcements import take_announcement
from recomputed._step.identity import Constant
from recomputed._step.saved import Taken
from recomputed._step.step import Step

_SESSION = "a region was used in a session"


def _clear_all(caches: list[dict[Any, Any]]) -> None:
    for cache in caches:
        cache.clear()


def _has_saves(reference: weakref.ref[Step]) -> bool:
    step = reference()
    return step is not None and step.has_saves


class ScheduledRegion(Region):
    feeds_ledger = True

    def __init__(self, call: Call, step: Step) -> None:
        super().__init__(call)
        call.keeps_inner_inputs = False
        self._step = step
        call.guards.is_wanted = functools.partial(_has_saves, weakref.ref(step))
        #: Set when it has to replay like a region on its own.
        self._saved_inputs: list[Taken | Kept] | None = None
        self._restored: dict[Session, list[weakref.ref[Value]]] = {}

    def run(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        hooks: _compat.Hooks | None,
    ) -> Any:
        step, guards = self._step, [Kept(tensor) for tensor in tensors]
        around, position = hooks and getattr(hooks[0], "__self__", None), -1
        if isinstance(around, ScheduledRegion):
            # A replay of the outer region passes this point again.
            position = len(around._slots)
            for tensor in tensors:
                Region.pack(around, tensor)
        step.enter_region(self.call, tensors, guards, position)
        try:
            result = self.call.run_forward(args, kwargs, self.pack)
        except BaseException:
            _clear_all(self.call.caches)
            if step.is_valid and not step.runtime.is_interrupted:
                step.exit_region(None)
            raise
        written = [guard.is_stale for guard in guards]
        if any(written):
            self.call.obstacle = self.call.obstacle or aliasing_error(tensors, written)
        self._saved_inputs = step.exit_region(guards)
        if self._saved_inputs is not None:
            self._keep = step.pack
            for slot in self._live_slots():
                slot.saved = None
        if self.call.caches:
            self._finalizer = step.runtime.when_freed(_clear_all, self.call.caches)
        return result

    @_compat.never_compiled
    @_compat.not_users_hook
    def pack(self, tensor: torch.Tensor) -> Packed:  # type: ignore[override]
        take_announcement(tensor)
        slot = super().pack(tensor)
        slot.saved = self._step.pack(tensor, None, len(self._slots) - 1)
        packed: Packed = slot
        return packed if tensor.requires_grad else Constant(tensor, packed)

    def unpack(self, slot: Slot) -> torch.Tensor:
        if slot.saved is None:
            return super().unpack(slot)
        if self.call.failure is not None:
            raise CheckpointError(*self.call.failure)
        self.call.is_due = True
        active = explicit_session()
        if active is not None and active.session.id is not None:
            active.session.join(self)
            if active.session not in self._restored:
                absent = self._step.run_unscripted(_SESSION, self._absent_values)
                self._restored[active.session] = list(map(weakref.ref, absent))
        return slot.saved.unpack()

    def _absent_values(self) -> list[Value]:
        """In the order in which backward is likely to need them."""
        saved = [getattr(slot.saved, "successor", None) for slot in reversed(self._live_slots())]
        return [each.tracked.value for each in saved if each and each.tracked.value.state is ABSENT]

    def _get_inputs(self) -> tuple[list[torch.Tensor], list[bool]]:
        assert self._saved_inputs is not None
        inputs = [s.unpack() if isinstance(s, Kept) else copy_of(s.unpack()) for s in self._saved_inputs]
        return inputs, [True] * len(inputs)

    def replay_into(self, session: Session) -> None:
        if self._saved_inputs is not None:
            super().replay_into(session)
        elif self._step.is_valid:
            self._step.run_unscripted(_SESSION, self._restore, self._restored.setdefault(session, []))

    def _restore(self, restored: list[weakref.ref[Value]]) -> None:
        ledger = self._step.ledger
        self._step.storages.end_forward()
        absent = self._absent_values()
        restored += map(weakref.ref, absent)
        for value in absent:
            if value.state is ABSENT and value.saves and value.nbytes <= ledger.room_bytes:
                restore_ahead(ledger, value)

    def forget(self, session: Session) -> None:
        super().forget(session)
        restored = self._restored.pop(session, None)
        if restored and self._step.is_valid:
            self._step.run_unscripted(_SESSION, self._evict, restored)

    def _evict(self, restored: list[weakref.ref[Value]]) -> None:
        for value in filter(None, (reference() for reference in reversed(restored))):
            if value.state is HELD and (value.parcel is not None or missing_ancestry(value) is not None):
                self._step.table.drop(value)
