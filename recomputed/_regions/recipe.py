"""A region as the ledger sees it: one recipe that makes many values."""

from __future__ import annotations

import weakref

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _torch
from recomputed._ledger.values import Bench, Recipe, Value, copy_bytes
from recomputed._record.recipe import Operand
from recomputed._regions.call import Call
from recomputed._step.saved import Kept

_TIE_BREAK = 1e-9


class RegionRecipe(Recipe):
    is_region = True
    sets_global_random_state = True

    def __init__(self, call: Call, operands: list[Operand | Kept]) -> None:
        self._call = call
        self._operands = operands
        self.inputs = tuple(dict.fromkeys(o.value for o in operands if isinstance(o, Operand)))
        self.nbytes = sum(value.nbytes for value in self.inputs)
        self.saved_bytes = 0
        #: Set when the region turns out to hold a collective.
        self.is_withdrawn = False
        #: For each position among the saved tensors, the cell's value that has this recipe.
        self.outputs: dict[int, weakref.ref[Value]] = {}
        #: The position that a replay has to reach before that value has had its last write.
        self.complete_at: dict[int, int] = {}
        #: For the positions that are copies of an inner region's inputs, the first byte that was copied.
        self.copied_from: dict[int, int] = {}

    def seconds_for(self, value: Value) -> float:
        # Dropped together, its tensors share one replay. Once backward is here, each would cost another.
        share = 1 if self._call.is_due else value.nbytes / max(self.saved_bytes, 1)
        # Equal regions must go one after another, oldest first, and not as rounding errors interleave them.
        return self.note.seconds * share * (1 + self.note.index * _TIE_BREAK)

    def replay(self, bench: Bench) -> None:
        if self.is_withdrawn:
            raise CheckpointError(
                "A dropped tensor needs a replay of a region that holds a collective, which the other ranks "
                "would not join. Move the collective or the inner regions out of it, or raise the budget."
            )
        self._call.is_due = True
        wanted = {
            position: value
            for position, reference in self.outputs.items()
            if (value := reference()) is not None and value.recipe is self and bench.wants(value)
        }
        delivered: set[Value] = set()

        def receive(position: int, tensor: torch.Tensor) -> None:
            value = wanted.get(position)
            if value is not None and value not in delivered and bench.wants(value):
                delivered.add(value)
                with _torch.unobserved():
                    storage, start = tensor.untyped_storage(), self.copied_from.get(position)
                    if start is not None:
                        storage = copy_bytes(bench.device, storage, start, start + value.nbytes)
                    bench.deliver(value, storage)

        # Only the first position of each is needed, as a later one is the same storage again.
        first = {value: position for position, value in reversed(wanted.items())}
        last_needed = max((self.complete_at[position] for position in first.values()), default=0)
        self._call.replay(self._copy_inputs(bench), [True] * len(self._operands), receive, last_needed, None)

    def _copy_inputs(self, bench: Bench) -> list[torch.Tensor]:
        # The function may write them, and may save them, which makes them other values' storages.
        with torch.inference_mode(False), _torch.unobserved():
            storages = {value: bench.take(value) for value in self.inputs}
            return [
                operand.unpack("An input of a checkpoint region")
                if isinstance(operand, Kept)
                else operand.geometry.on(storages[operand.value])
                for operand in self._operands
            ]
