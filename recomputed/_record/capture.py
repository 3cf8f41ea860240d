"""Turns an op's arguments into what its recipe keeps: views of values, in place of tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from recomputed import _compat
from recomputed._graph.rows import RECOMPUTE, Row, Source
from recomputed._memory.geometry import Geometry
from recomputed._memory.values import ABSENT, SHARED, TrackedStorage, Value
from recomputed._record.recipe import Blank, Operand
from recomputed._record.storages import Storages
from recomputed._record.traits import SMALL_BYTES, is_clonable

# A recipe reads an outside tensor if that is small, or not much larger than what the recipe makes: it may
# come to be copied, or held.
_COPY_RATIO = 2
# A copy is safe from writes that torch cannot see, so a step's first bytes of inputs get one at once.
_EAGER_BYTES = 16 * 1024
# With no plan yet, and half of the room left, a residual stream is held only at this interval.
_ROOMY_TRUNK = 8


class NoRecipe(Exception):
    pass


class Capture:
    def __init__(
        self,
        storages: Storages,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outputs: list[torch.Tensor],
        blank: Iterable[int],
        *,
        reads_any_size: bool = False,
    ) -> None:
        """`blank` are the positions of the arguments whose bytes do not matter."""
        if not all(map(_compat.is_ordinary, outputs)):
            raise NoRecipe
        self._storages, self._outputs, self._reads_any_size = storages, outputs, reads_any_size
        #: For each tensor, in order.
        self._sources: list[tuple[Value | None, Source]] = []
        self.args = [self._freeze(arg, is_blank=i in blank) for i, arg in enumerate(args)]
        self.kwargs = {name: self._freeze(arg) for name, arg in kwargs.items()} if kwargs else kwargs
        self.operands = tuple([value for value, _ in self._sources if value is not None])

    def log_operands(self) -> None:
        for t, (value, source) in enumerate(self._sources):
            self._storages.log.add(Row.OPERAND, t, -1 if value is None else value.index, source)

    def _freeze(self, arg: Any, *, is_blank: bool = False) -> Any:
        if type(arg) is list and arg and type(arg[0]) is not int:
            return [self._freeze(item) for item in arg]
        if not isinstance(arg, torch.Tensor):
            return arg
        if not _compat.is_ordinary(arg):
            raise NoRecipe
        if arg.device != self._storages.torch_device:
            if is_blank or not is_clonable(arg, self._storages.device):
                raise NoRecipe
            self._sources.append((None, Source.CLONE))
            return arg.clone()
        if is_blank:
            self._sources.append((None, Source.BLANK))
            return Blank(Geometry.of(arg))
        value, geometry = self._operand(arg)
        self._sources.append((value, Source.VALUE))
        return geometry

    def _operand(self, tensor: torch.Tensor) -> tuple[Value, Geometry]:
        storages = self._storages
        tracked = storages.track(tensor)
        assert tracked is not None
        value = tracked.value if tracked.weights is None else storages.weight(tracked, tensor)
        if value is None:
            raise NoRecipe
        if value.recipe is None and value.state <= SHARED:
            return self._unrecorded_operand(tracked, tensor)
        if value.uses and value.info.on_trunk and value.state is ABSENT and tensor.requires_grad:
            # A residual stream that autograd does not save. Rebuilding it would go back to the first layer.
            value.info.held_from = storages.table.stats.clock
            action, ledger = storages.advice.action_for(value.info), storages.ledger
            has_room = ledger.room_bytes > ledger.table.used_bytes
            if action is not RECOMPUTE and (
                action or not has_room or value.info.trunk_length >= _ROOMY_TRUNK
            ):
                storages.hold_in_place(tracked, tensor)
        storages.table.add_uses(value)
        return value, Geometry.of(tensor)

    def _unrecorded_operand(self, tracked: TrackedStorage, tensor: torch.Tensor) -> Operand:
        storages, value, geometry = self._storages, tracked.value, Geometry.of(tensor)
        operand = storages.reuse_snapshot(tracked, geometry)
        if operand is not None:
            return operand
        is_activation = tensor.requires_grad and not _compat.base_or_self(tensor).is_leaf
        if (
            is_activation
            and not value.is_lent
            and storages.regions
            and storages.regions[-1].recipe is not None
        ):
            # Holding it would defeat the region, which can make whatever is made from it.
            raise NoRecipe
        start, stop, is_whole = storages.span_of(tracked, geometry)
        most_bytes = max(SMALL_BYTES, _COPY_RATIO * sum(output.nbytes for output in self._outputs))
        if stop - start > most_bytes and not (is_activation or self._reads_any_size):
            raise NoRecipe
        # NumPy may write its own memory at any time.
        if tensor.untyped_storage().resizable() and (
            is_activation or not self._copies_now(value, stop - start)
        ):
            storages.lend(tracked, tensor)
            if is_whole:
                storages.table.add_uses(value)
                return Operand(value, geometry)
            operand = storages.snapshot(tracked, tensor, is_put_off=True)
        else:
            operand = storages.snapshot(tracked, tensor) if stop - start <= most_bytes else None
        if operand is None:
            raise NoRecipe
        return operand

    def _copies_now(self, value: Value, nbytes: int) -> bool:
        pattern = self._storages.advice.pattern
        if pattern is not None:
            # A step with other sizes has to make the same values, or the plan would not serve it.
            return not pattern.infos[value.info.index].was_lent and nbytes <= SMALL_BYTES
        return self._storages.copied_bytes + nbytes <= _EAGER_BYTES
