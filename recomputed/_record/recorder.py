"""Runs each op of the forward, and gives its results a recipe where a replay would be exact."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import torch

from recomputed import _torch
from recomputed._ledger.values import ABSENT, PARAMETER, SHARED, Cell, Geometry, Value
from recomputed._plan.trace import Action
from recomputed._record.costs import estimate_seconds
from recomputed._record.functions import function_arguments
from recomputed._record.ops import Op
from recomputed._record.randomness import Draw, watch_draw
from recomputed._record.recipe import Blank, Operand, OpRecipe, tensors_in
from recomputed._record.settings import Settings
from recomputed._record.tape import Tape

# An outside tensor is copied for a recipe if it is small, or not much larger than what the recipe makes.
_SMALL_BYTES = 64 * 1024
_COPY_RATIO = 2
# An unrecorded activation that is read this often, such as an encoder's output, will be in the program's
# hands for long, and recipes cannot rely on it meanwhile. It is copied.
_LONG_LIVED_USES = 4

_NOT_TENSORS = {int, float, bool, list, type(None)}
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)

_GENERAL = Settings(_torch.GENERAL_SETTINGS)
_ON_HOST = Settings(_torch.GENERAL_SETTINGS + _torch.HOST_SETTINGS)
_ON_ACCELERATOR = Settings(_torch.GENERAL_SETTINGS + _torch.ACCELERATOR_SETTINGS)


class _NoRecipe(Exception):
    pass


class Recorder:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._device = tape.device
        self._backends = _ON_HOST if tape.torch_device.type == "cpu" else _ON_ACCELERATOR
        self._function_number = -1

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A custom Function's forward may turn grad mode back on, but leaves forward mode off.
        if not (torch.is_grad_enabled() and _torch.forward_ad_enabled()):
            return self._run_unrecorded(op, args, kwargs)
        if self._device.is_accelerator:
            self._tape.books.streams.note_current()
        if op.reshapes:
            self._expect_version_bump(args[0])
            return op.call(*args, **kwargs)
        if not op.is_replayable or (op.is_atomic and not self._is_deterministic(op, args, kwargs)):
            self._note_writes(op, args, kwargs, everything=op.is_foreign)
            result = self.call(op, args, kwargs)
            self._add_outputs(op, None, tensors_in(result))
            return result
        if op.is_in_place:
            return self._run_in_place(op, args, kwargs)

        replay_args = args
        if op.is_batch_norm and op.argument("training", args, kwargs):
            self._note_writes(op, args, kwargs, everything=False)
            statistics = [op.positions[name] for name in op.written]
            # A replay updates scratch statistics. With none at all, mixed dtypes would take another kernel.
            replay_args = tuple(
                Blank(Geometry.of(arg)) if i in statistics and arg is not None else arg
                for i, arg in enumerate(args)
            )
        result, draw, stopwatch = self._call_watched(op, args, kwargs)
        outputs = [result] if type(result) is torch.Tensor else tensors_in(result)
        if outputs:
            recipe = self._capture(op, replay_args, kwargs, outputs)
            if self._add_outputs(op, recipe, outputs) and recipe is not None:
                self._finish(recipe, draw, stopwatch, args, outputs)
        return result

    def note_saved_by_function(self, tensor: torch.Tensor) -> None:
        """For a Function that runs no op, this is the only sign of it."""
        self._note_function()
        self._disturb([tensor], parameters=False)

    def _note_function(self) -> None:
        number = _torch.next_node_number()
        if number != self._function_number:
            self._function_number = number
            self._disturb(function_arguments(), parameters=False)

    def _run_unrecorded(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = self._tape
        if not _torch.forward_ad_enabled() and not torch.is_inference_mode_enabled():
            self._note_function()
        elif op.is_view:
            return op.call(*args, **kwargs)
        # A Function written in C++ looks just like `no_grad`, so any argument may be written.
        if tape.cells or op.is_collective:
            self._note_writes(op, args, kwargs, everything=True)
        return self.call(op, args, kwargs)

    def _run_in_place(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape, target = self._tape, args[0]
        cell = tape.cell_of(target) if _torch.is_ordinary(target) else None
        recipe = None
        if cell is not None and cell.value.state is not PARAMETER:
            blank = op.overwrites_first and _covers(target, cell.value.nbytes)
            if blank or (cell.value.recipe is not None and not cell.value.recipe.is_region):
                recipe = self._capture(op, args, kwargs, [target], blank_first=blank)
        if recipe is None or cell is None:
            self._note_writes(op, args, kwargs, everything=False)
            self._expect_version_bump(target)
            return self.call(op, args, kwargs)

        value = Value.of(tape.new_note(op, cell.value.nbytes), recipe)
        recipe.nbytes, recipe.outputs = value.nbytes, (weakref.ref(value),)
        tape.attach(recipe, value.note)
        value.note.maker = value.note.index
        value.on_trunk = _extends_trunk(recipe)
        tape.supersede(cell, value)
        try:
            result, draw, stopwatch = self._call_watched(op, args, kwargs)
        except BaseException:
            tape.disturb(cell)
            raise
        cell.version += 1
        self._finish(recipe, draw, stopwatch, args, [target])
        return result

    def call(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the op with no record of it, evicting if the device runs out of memory."""
        while True:
            try:
                return self.call_once(op, args, kwargs)
            except torch.OutOfMemoryError:
                if not self.relieve(op):
                    raise

    def call_once(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.is_random and self._device.is_accelerator:
            return self._call_drawing(op, args, kwargs)[0]
        return op.call(*args, **kwargs)

    def _call_watched(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Draw | None, Any]:
        while True:
            stopwatch = self._device.start_stopwatch() if self._tape.follower.timing else None
            try:
                if op.is_random and op.draws(args, kwargs):
                    result, draw = self._call_drawing(op, args, kwargs)
                else:
                    result, draw = op.call(*args, **kwargs), None
            except torch.OutOfMemoryError:
                if not self.relieve(op):
                    raise
            else:
                if stopwatch is not None:
                    stopwatch.stop()
                return result, draw, stopwatch

    def _call_drawing(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Draw]:
        generator = op.argument("generator", args, kwargs) or self._device.default_generator()
        return watch_draw(generator, functools.partial(op.call, *args, **kwargs))

    def relieve(self, op: Op) -> bool:
        """Evict, so that the op can be tried again. One with side effects may have got half way."""
        repeatable = not op.is_foreign and (op.is_in_place or not op.written)
        return repeatable and self._tape.runtime.run(self._tape.ledger.relieve)

    def _is_deterministic(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if torch.are_deterministic_algorithms_enabled():
            return True
        return self._tape.torch_device.type == "cpu" and not op.argument("accumulate", args, kwargs)

    # Writes

    def _note_writes(
        self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], *, everything: bool
    ) -> None:
        self._tape.lockstep_events += op.is_collective
        for name in op.written:
            self._disturb(tensors_in(op.argument(name, args, kwargs)), parameters=True)
        if everything:
            self._disturb(tensors_in((*args, *kwargs.values())), parameters=False)

    def _disturb(self, tensors: list[torch.Tensor], *, parameters: bool) -> None:
        for tensor in tensors:
            storage = _torch.storage_of(tensor)
            if storage is None:
                storage = _storage_of_values(tensor)
            cell = None if storage is None else self._tape.find(storage)
            if cell is not None and (parameters or cell.value.state is not PARAMETER):
                self._tape.disturb(cell)

    def _expect_version_bump(self, tensor: torch.Tensor) -> None:
        storage = _torch.storage_of(tensor)
        cell = None if storage is None else self._tape.find(storage)
        if cell is not None and cell.value.state is not PARAMETER:
            cell.version += 1

    # Recipes

    def _capture(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outputs: list[torch.Tensor],
        *,
        blank_first: bool = False,
    ) -> OpRecipe | None:
        operands: list[Value] = []
        try:
            if not (op.stays_ordinary or all(map(_torch.is_ordinary, outputs))):
                raise _NoRecipe
            if (blank_first or op.ignores_first_bytes) and _torch.is_ordinary(args[0]):
                if args[0].device != self._tape.torch_device:
                    raise _NoRecipe
                frozen = [Blank(Geometry.of(args[0])), *self._freeze(args[1:], operands, outputs)]
            else:
                frozen = self._freeze(args, operands, outputs)
            if kwargs:
                kwargs = dict(zip(kwargs, self._freeze(kwargs.values(), operands, outputs), strict=True))
        except _NoRecipe:
            return None
        return OpRecipe(op, frozen, kwargs, tuple(operands), self._backends if op.has_backends else _GENERAL)

    def _freeze(self, args: Any, operands: list[Value], outputs: list[torch.Tensor]) -> list[Any]:
        """`args` as `OpRecipe` keeps them. The values that they view are added to `operands`."""
        frozen = []
        for arg in args:
            kind = type(arg)
            if kind is torch.Tensor or (kind not in _NOT_TENSORS and isinstance(arg, torch.Tensor)):
                arg = self._freeze_tensor(arg, operands, outputs)
            elif kind is list and arg and type(arg[0]) is not int:
                arg = self._freeze(arg, operands, outputs)
            frozen.append(arg)
        return frozen

    def _freeze_tensor(
        self, tensor: torch.Tensor, operands: list[Value], outputs: list[torch.Tensor]
    ) -> Geometry | torch.Tensor:
        if not _torch.is_ordinary(tensor):
            raise _NoRecipe
        tape = self._tape
        cell = tape.cell_of(tensor)
        if cell is None:
            if tensor.nbytes > _SMALL_BYTES or not tensor.is_cpu:
                raise _NoRecipe
            with _torch.unobserved():
                if self._device.is_accelerator and tensor.is_pinned():
                    raise _NoRecipe  # A non-blocking copy may still be filling it.
                return tensor.clone()
        value, geometry = cell.value, Geometry.of(tensor)
        if value.state is PARAMETER:
            if cell.gathered:
                raise _NoRecipe
            value.uses += 1
        elif value.recipe is None and value.state <= SHARED:
            value, geometry = self._unrecorded_operand(cell, tensor, geometry, outputs)
        else:
            if value.uses and value.on_trunk and value.state is ABSENT and tensor.requires_grad:
                self._offer_as_anchor(cell, tensor)
            value.uses += 1
        operands.append(value)
        return geometry

    def _unrecorded_operand(
        self, cell: Cell, tensor: torch.Tensor, geometry: Geometry, outputs: list[torch.Tensor]
    ) -> Operand:
        tape, value = self._tape, cell.value
        operand = tape.reuse_snapshot(cell, geometry)
        if operand is not None:
            return operand
        is_activation = tensor.requires_grad and not _torch.base_or_self(tensor).is_leaf
        if is_activation and tape.region is not None:
            # Holding it would defeat the region, which can make whatever is made from it.
            raise _NoRecipe
        if is_activation and value.uses < _LONG_LIVED_USES and tensor.untyped_storage().resizable():
            value.uses += 1
            tape.hold_in_place(cell, tensor)
            return Operand(value, geometry)
        most_bytes = max(_SMALL_BYTES, _COPY_RATIO * sum(output.nbytes for output in outputs))
        operand = tape.snapshot(cell, geometry, most_bytes)
        if operand is None:
            raise _NoRecipe
        return operand

    def _offer_as_anchor(self, cell: Cell, tensor: torch.Tensor) -> None:
        """Hold a residual stream that autograd does not save: rebuilding it goes back to layer one."""
        tape = self._tape
        cell.value.note.held_from = tape.books.tally.clock
        if tape.planned_action(cell.value) is not Action.RECOMPUTE:
            tape.hold_in_place(cell, tensor)

    def _add_outputs(self, op: Op, recipe: OpRecipe | None, outputs: list[torch.Tensor]) -> bool:
        tape = self._tape
        made: list[weakref.ref[Value] | None] = [None] * len(outputs)
        nbytes = 0
        for position, output in enumerate(outputs):
            if (recipe is None and not _torch.is_ordinary(output)) or output.device != tape.torch_device:
                continue
            storage = output.untyped_storage()
            if tape.find(storage) is not None or (recipe is None and _torch.base_of(output) is not None):
                continue
            size = storage.nbytes()
            value = Value(tape.new_note(op, size), size, recipe)
            tape.cells[id(storage)] = Cell(storage, value, _torch.version_of(output))
            if recipe is not None:
                if not any(made):
                    tape.attach(recipe, value.note)
                value.note.maker = recipe.note.index
                value.on_trunk = _extends_trunk(recipe)
                made[position] = weakref.ref(value)
                nbytes += size
        if recipe is not None:
            recipe.outputs, recipe.nbytes = made, nbytes
        return any(made)

    def _finish(
        self,
        recipe: OpRecipe,
        draw: Draw | None,
        stopwatch: Any,
        args: tuple[Any, ...],
        outputs: list[torch.Tensor],
    ) -> None:
        note = recipe.note
        if draw is not None:
            recipe.set_draw(draw)
        if stopwatch is not None:
            note.stopwatch = stopwatch
        if not note.seconds:
            note.seconds = estimate_seconds(self._device, recipe.op.flops, args, outputs)
        caller = sys._getframe(3 + recipe.op.is_in_place)
        recipe.code, recipe.offset = caller.f_code, caller.f_lasti


def _extends_trunk(recipe: OpRecipe) -> bool:
    for parent in recipe.inputs:
        if (parent.on_trunk or parent.uses > 1) and not parent.saves and parent.state is not PARAMETER:
            return True
    return False


def _storage_of_values(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """A sparse tensor may share its values with the dense tensor that it was made from."""
    if tensor.layout not in _SPARSE_LAYOUTS:
        return None
    values = torch.ops.aten._values if tensor.is_sparse else torch.ops.aten.values
    with _torch.unobserved():
        return _torch.storage_of(values(tensor))


def _covers(tensor: torch.Tensor, nbytes: int) -> bool:
    """Whether `tensor` has each byte of its storage exactly once."""
    if tensor.nbytes != nbytes or tensor.storage_offset():
        return False
    expected = 1
    for step, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and step != expected:
            return False
        expected *= length
    return True
