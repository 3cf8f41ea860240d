"""A region that always replays: it keeps its inputs, and none of the tensors that it saves."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from recomputed import _compat
from recomputed._checkpoint.call import Call, Receive
from recomputed._checkpoint.copies import copy_of
from recomputed._checkpoint.draws import DisturbedDraws
from recomputed._checkpoint.inputs import HeldInput, aliasing_error
from recomputed._checkpoint.originals import Original
from recomputed._checkpoint.sessions import Active, Session, activated, session_for_unpack
from recomputed._memory.packed import Packed, SavedObject, check_version
from recomputed._step.caller import current_caller


class Slot:
    """What autograd holds for a tensor saved in a region. The region lives for as long as any of these."""

    __slots__ = ("__weakref__", "is_programs_own", "region", "results", "saved", "source")

    def __init__(self, region: Region, tensor: torch.Tensor) -> None:
        self.region, self.source = region, SavedObject.of(tensor)
        self.results: dict[Session, Packed] = {}
        #: Whether the tensor needs no gradient, and a replay saves the same one as the forward.
        self.is_programs_own = False
        #: The tensor itself, while a scheduler has it.
        self.saved: Packed | None = None

    def unpack(self) -> torch.Tensor:
        self.region.call.note_unpacked()
        replacement = self.source.replacement
        return self.region.unpack(self) if replacement is None else replacement.unpack()


class _Replayed:
    """A result of a replay. Lighter than `Kept`, as no scheduler's hooks are around it."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._version = _compat.version_of(self._tensor)

    def unpack(self) -> torch.Tensor:
        tensor = self._tensor
        if _compat.version_of(tensor) != self._version:
            check_version(tensor, self._version, "nested" if tensor.is_nested else tuple(tensor.shape))
        return tensor


class Region:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.sessions: set[Session] = set()
        self._slots: list[weakref.ref[Slot]] = []
        self._inputs: Sequence[HeldInput] = ()
        self._keep: Callable[[torch.Tensor], Packed] = _Replayed
        self._replaying = threading.RLock()
        outer = _compat.owner_of(_compat.saved_tensor_hooks())
        #: A region around this one may replay for this one's inputs, and its selective cache ends with it.
        self._outer: Region | None = None
        if isinstance(outer, Region):
            self._outer = outer if outer.call.caches else outer._outer

    def run(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        hooks: _compat.Hooks | None,
    ) -> Any:
        inputs = self._inputs = [HeldInput(tensor, hooks) for tensor in tensors]
        result = self.call.run_forward(args, kwargs, self.pack)
        for held, tensor in zip(inputs, tensors, strict=True):
            held.end_forward(tensor)
        self.call.guards.add_inputs([held.tensor for held in inputs if held.tensor is not None])
        if any(held.written for held in inputs):
            self.call.obstacle = self.call.obstacle or aliasing_error(
                tensors, [held.written for held in inputs]
            )
        return result

    @_compat.never_compiled
    @_compat.not_users_hook
    def pack(self, tensor: torch.Tensor) -> Slot:
        self.call.note_saved(tensor)
        slot = Slot(self, tensor)
        self._slots.append(weakref.ref(slot))
        return slot

    def unpack(self, slot: Slot) -> torch.Tensor:
        active = session_for_unpack()
        if active is not None:
            return self._unpack(slot, active)
        session = Session()
        try:
            return self._unpack(slot, Active(session, retains=False))
        finally:
            session.clear()

    def _unpack(self, slot: Slot, active: Active) -> torch.Tensor:
        session = active.session
        if session not in self.sessions or session.open_contexts:
            session.join(self)
        if session not in slot.results:
            replay = functools.partial(self._replay_for, slot, active)
            caller = current_caller()
            replay() if caller is None else caller.call(replay)
        if not active.retains:
            return slot.results.pop(session).unpack()
        tensor = slot.results[session].unpack()
        # A custom node's kernels may overwrite what they are given, as Inductor's do.
        node = _compat.running_node()
        if slot.is_programs_own or node is None or not _compat.is_custom_node(node):
            return tensor
        return Original(tensor).stand_in(copy_of(tensor))

    def replay_into(self, session: Session) -> None:
        with self._replaying:
            if not any(session in slot.results for slot in self._live_slots()):
                self._replay(Active(session, retains=True))

    def forget(self, session: Session) -> None:
        for slot in self._live_slots():
            slot.results.pop(session, None)

    def _live_slots(self) -> list[Slot]:
        return [slot for reference in self._slots if (slot := reference()) is not None]

    def _replay_for(self, slot: Slot, active: Active) -> None:
        with self._replaying:
            if active.session not in slot.results:
                self._replay(active)

    def _replay(self, active: Active) -> None:
        session = active.session
        needed = {
            position: slot
            for position, reference in enumerate(self._slots)
            if (slot := reference()) is not None and session not in slot.results
        }
        if not needed:
            return
        results: dict[Slot, Packed] = {}

        def receive(position: int, tensor: torch.Tensor) -> None:
            if position in needed:
                slot = needed[position]
                slot.is_programs_own = not tensor.requires_grad and self.call.has_saved(position, tensor)
                results[slot] = self._keep(tensor)

        # The inputs may be the saved tensors of an outer region, which this session then replays too.
        with activated(active), torch.profiler.record_function("recomputed::replay region"):
            try:
                self._call_again(receive, max(needed), active)
            except DisturbedDraws:
                self.call.draws.must_be_private = True
                self._call_again(receive, max(needed), active)
        for slot, result in results.items():
            slot.results[session] = result

    def _call_again(self, receive: Receive, last_needed: int, active: Active) -> None:
        with torch.inference_mode(False), _compat.with_subclass_functions():
            inputs, writable = self._get_inputs()
        self.call.replay(inputs, writable, receive, last_needed, active)

    def _get_inputs(self) -> tuple[list[torch.Tensor], list[bool]]:
        writable = [held.written or not self.call.finished for held in self._inputs]
        return [held.get() for held in self._inputs], writable
