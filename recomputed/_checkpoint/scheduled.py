"""A region under a scheduler. Its saved tensors go to the step, which replays it only if it has to."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._checkpoint.call import Call, Receive
from recomputed._checkpoint.copies import copy_of
from recomputed._checkpoint.inputs import aliasing_error
from recomputed._checkpoint.region import Region, Slot
from recomputed._checkpoint.sessions import Active, Session, explicit_session
from recomputed._memory.packed import Kept, Packed
from recomputed._record.announcements import take_announcement
from recomputed._step.identity import Constant
from recomputed._step.step import Saved, Step


def _clear_all(caches: list[dict[Any, Any]]) -> None:
    for cache in caches:
        cache.clear()


def _has_saves(reference: weakref.ref[Step]) -> bool:
    step = reference()
    return step is not None and bool(step.native.has_saves)


class ScheduledRegion(Region):
    feeds_ledger = True

    def __init__(self, call: Call, step: Step) -> None:
        super().__init__(call)
        call.keeps_inner_inputs = False
        self.step = step
        call.guards.is_wanted = functools.partial(_has_saves, weakref.ref(step))
        #: Set when it has to replay like a region on its own.
        self._saved_inputs: list[Saved | Kept] | None = None
        #: The engine's values that each session has brought back.
        self._restored: dict[Session, list[object]] = {}

    def run(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        hooks: _compat.Hooks | None,
    ) -> Any:
        step, guards = self.step, [Kept(tensor) for tensor in tensors]
        around, position = _compat.owner_of(hooks), -1
        if isinstance(around, ScheduledRegion):
            # A replay of the outer region passes this point again.
            position = len(around._slots)
            for tensor in tensors:
                Region.pack(around, tensor)
        step.native.enter_region(self.call, tensors, guards, position)
        try:
            result = self.call.run_forward(args, kwargs, self.pack)
        except BaseException:
            _clear_all(self.call.caches)
            if step.is_usable:
                step.native.exit_region(True)
            raise
        written = [guard.is_stale for guard in guards]
        if any(written):
            self.call.obstacle = self.call.obstacle or aliasing_error(tensors, written)
        if (copies := step.native.exit_region(False)) is not None:
            # An input has no copy if it is a weight, or if there was no room.
            self._saved_inputs = [
                copy or (kept if kept.is_stale else step.pack(kept.tensor))
                for copy, kept in zip(copies, guards, strict=True)
            ]
            self._keep = step.pack
            for slot in self._live_slots():
                slot.saved = None
        if self.call.caches:
            self._finalizer = step.runtime.when_freed(functools.partial(_clear_all, self.call.caches))
        return result

    @_compat.never_compiled
    @_compat.not_users_hook
    def pack(self, tensor: torch.Tensor) -> Packed:  # type: ignore[override]
        take_announcement(tensor)
        slot = super().pack(tensor)
        slot.saved = self.step.pack(tensor, None, len(self._slots) - 1)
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
                self._restored[active.session] = [
                    each for each in self.saved_values() or () if each.is_absent
                ]
        return slot.saved.unpack()

    def saved_values(self) -> list[Any] | None:
        """The engine's, in the order of need. `None` if it has to replay like a region on its own."""
        if self._saved_inputs is not None:
            return None
        return list(self.step.native.saved_values([slot.saved for slot in reversed(self._live_slots())]))

    def _call_again(self, receive: Receive, last_needed: int, active: Active) -> None:
        replay = functools.partial(super()._call_again, receive, last_needed, active)
        self.step.native.replay_region(_compat.backward_id() == -1, replay)

    def _get_inputs(self) -> tuple[list[torch.Tensor], list[bool]]:
        assert self._saved_inputs is not None
        inputs = [s.unpack() if isinstance(s, Kept) else copy_of(s.unpack()) for s in self._saved_inputs]
        return inputs, [True] * len(inputs)

    def replay_into(self, session: Session) -> None:
        if (values := self.saved_values()) is None:
            super().replay_into(session)
        else:
            self._restored.setdefault(session, []).extend(self.step.restore(values))

    def forget(self, session: Session) -> None:
        super().forget(session)
        self.step.evict(self._restored.pop(session, []))
