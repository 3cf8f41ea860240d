"""A region as the ledger sees it: one recipe that makes many values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence, Sized
from typing import Protocol

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._graph.opaque import OpaqueCode
from recomputed._graph.rows import Row
from recomputed._memory.geometry import copy_bytes
from recomputed._memory.packed import Kept
from recomputed._memory.values import Recipe, Value, Workspace
from recomputed._record.recipe import Operand

_TIE_BREAK = 1e-9

Receive = Callable[[int, torch.Tensor], None]


class RegionCall(Protocol):
    """A call of the user's function. A position counts the tensors that it saves."""

    #: Whether backward has reached it, or it has been replayed for that.
    is_due: bool
    #: Set if no one has asked for the region. What it makes again is then checked.
    code: OpaqueCode | None

    @property
    def seen(self) -> Sized: ...

    def replay(
        self,
        inputs: list[torch.Tensor],
        writable: Sequence[bool],
        receive: Receive,
        last_needed: int,
        session: None,
    ) -> None: ...


def call_again(
    call: RegionCall, inputs: list[torch.Tensor | Kept], receive: Receive, last_needed: int
) -> None:
    """Empties `inputs`."""
    call.is_due = True
    tensors = [i.unpack("An input of a checkpoint region") if isinstance(i, Kept) else i for i in inputs]
    inputs.clear()
    call.replay(tensors, [True] * len(tensors), receive, last_needed, None)


class RegionRecipe(Recipe):
    is_region = is_opaque = True

    def __init__(self, call: RegionCall, operands: list[Operand | Kept]) -> None:
        super().__init__()
        self._call = call
        self.operands = operands
        self.inputs = tuple(dict.fromkeys(o.value for o in operands if isinstance(o, Operand)))
        self.nbytes = sum(value.nbytes for value in self.inputs)
        self._saved_bytes = 0
        #: Set when the region turns out to hold a collective.
        self.is_withdrawn = False
        #: For each output's position, the position that a replay has to reach for its last write.
        self.complete_at: dict[int, int] = {}
        #: For the positions that are copies of an inner region's inputs, the first byte that was copied.
        self.copied_from: dict[int, int] = {}

    @property
    def sets_global_random_state(self) -> bool:
        return True

    def add_output(self, value: Value, position: int, complete_at: int) -> None:
        self._saved_bytes += 0 if position in self._outputs else value.nbytes
        self._outputs[position], self.complete_at[position] = weakref.ref(value), complete_at

    def is_comparable(self, value: Value) -> bool:
        return self._call.code is not None

    def values(self) -> dict[int, Value]:
        """By position, those that still have this recipe."""
        alive = ((position, reference()) for position, reference in self._outputs.items())
        return {position: value for position, value in alive if value is not None and value.recipe is self}

    def seconds_for(self, value: Value) -> float:
        # Dropped together, its tensors share one replay. Once backward is here, each would cost another.
        share = 1 if self._call.is_due else value.nbytes / max(self._saved_bytes, 1)
        # Equal regions must go one after another, oldest first, and not as rounding errors interleave them.
        return self.info.seconds * share * (1 + self.info.index * _TIE_BREAK)

    def replay(self, workspace: Workspace) -> None:
        if self.is_withdrawn and (code := self._call.code) is not None:
            raise CheckpointError(
                f"A dropped tensor needs {code} to be called again, but {code.exclusion}. It is no longer "
                "recomputed, so zero the gradients and run the step again."
            )
        if self.is_withdrawn:
            raise CheckpointError(
                "A dropped tensor needs a replay of a region that holds a collective, which the other ranks "
                "would not join. Move the collective or the inner regions out of it, or raise the budget."
            )
        wanted = {position: value for position, value in self.values().items() if workspace.wants(value)}
        delivered: set[Value] = set()

        def receive(position: int, tensor: torch.Tensor) -> None:
            value = wanted.get(position)
            if value is not None and value not in delivered and workspace.wants(value):
                delivered.add(value)
                with _compat.unobserved():
                    storage, start = tensor.untyped_storage(), self.copied_from.get(position)
                    if start is not None:
                        storage = copy_bytes(workspace.device, storage, start, start + value.nbytes)
                    workspace.log(Row.RECEIVE, position)
                    workspace.deliver(value, storage, 0)

        # Only the first position of each is needed, as a later one is the same storage again.
        first = {value: position for position, value in reversed(wanted.items())}
        last_needed = max((self.complete_at[position] for position in first.values()), default=0)
        inputs = self._copy_inputs(workspace)
        workspace.log(Row.REPLAY, self.index, last_needed)
        call_again(self._call, inputs, receive, last_needed)
        workspace.log(Row.RESUME)

    def _copy_inputs(self, workspace: Workspace) -> list[torch.Tensor | Kept]:
        # The function may write them, and may save them, which makes them other values' storages.
        with torch.inference_mode(False), _compat.unobserved():
            storages = {value: workspace.take(value) for value in self.inputs}
            return [o if isinstance(o, Kept) else o.geometry.on(storages[o.value]) for o in self.operands]
