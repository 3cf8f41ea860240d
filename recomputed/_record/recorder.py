"""Runs each op of the forward, and gives its results a recipe where a replay would be exact."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from recomputed import _compat
from recomputed._graph.rows import Context, Row
from recomputed._memory.values import Value
from recomputed._record.capture import Capture, NoRecipe
from recomputed._record.costs import estimate_seconds
from recomputed._record.ops import Op
from recomputed._record.randomness import Draw, watch_draw
from recomputed._record.recipe import GENERAL, OpRecipe, settings_for, tensors_in
from recomputed._record.storages import Storages
from recomputed._record.traits import covers_storage

_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_GRAD, _OUTSIDE_FUNCTION, _DETERMINISTIC, _SWITCH, *_ = map(int, Context)
_RECORDED = _GRAD | _OUTSIDE_FUNCTION


class _Call:
    __slots__ = ("args", "context", "kwargs", "op", "recipe", "returns", "tensors")

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        # A custom Function's forward may turn grad mode back on, but leaves forward mode off.
        self.context = (
            _GRAD * torch.is_grad_enabled()
            | _OUTSIDE_FUNCTION * _compat.forward_ad_enabled()
            | _DETERMINISTIC * _compat.repeats_bits()
            | _SWITCH * op.is_switched_on(args, kwargs)
        )
        self.returns = self.context & _RECORDED == _RECORDED and not (op.reshapes or op.is_in_place)
        #: For an op that writes its first argument, which gets its recipe before it runs.
        self.recipe: OpRecipe | None = None


class Recorder:
    def __init__(self, storages: Storages, locked: Callable[..., Any]) -> None:
        """`locked(work, *args)` runs one event's work under the ledger's lock."""
        self._storages = storages
        self._device = storages.device
        self._settings = settings_for(storages.device)
        self._locked = locked
        self.visits: dict[int, int] = {}

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call(op, args, kwargs)
        is_recorded = call.context & _RECORDED == _RECORDED
        if is_recorded or op.is_collective or any(map(self._find, call.tensors)):
            self._locked(self._before, call)
        try:
            result, draw, stopwatch = self._run_kernel(call, is_recorded=is_recorded)
        except BaseException:
            self._storages.log.close("an op raised")
            if call.recipe is not None:
                self._locked(self.disturb, args[:1])
            raise
        outputs = [args[0]] if call.recipe is not None else tensors_in(result)
        if call.returns:
            self._locked(self._after, call, outputs)
        if call.recipe is not None:
            call.recipe.draw = draw
            info = call.recipe.info
            info.stopwatch = stopwatch
            info.seconds = info.seconds or estimate_seconds(self._device, op.flops, args, outputs)
            info.site = info.site or _call_site()
            info.visit = self.visits[info.site] = self.visits.get(info.site, 0) + 1
        return result

    def _run_kernel(self, call: _Call, *, is_recorded: bool) -> tuple[Any, Draw | None, Any]:
        op, storages = call.op, self._storages
        kernel = functools.partial(op.call, *call.args, **call.kwargs)
        # An accelerator that runs out of memory may have drawn already, and the draw has to be undone.
        draws = op.is_random and (op.switch is None or call.context & _SWITCH)
        draws = draws and (is_recorded or self._device.is_accelerator)

        def attempt() -> tuple[Any, Draw | None, Any]:
            stopwatch = self._device.start_stopwatch() if is_recorded and storages.advice.timing else None
            if draws:
                given = op.argument("generator", call.args, call.kwargs)
                result, draw = watch_draw(given or self._device.default_generator(), kernel)
            else:
                result, draw = kernel(), None
            if stopwatch is not None:
                stopwatch.stop()
            return result, draw, stopwatch

        return storages.ledger.retrying(attempt, self._locked) if op.is_repeatable else attempt()

    def _before(self, call: _Call) -> None:
        op, storages = call.op, self._storages
        storages.log_event(
            Row.CALL,
            op.index,
            call.context,
            call.tensors,
            returns=call.returns,
            overwrites=op.overwrites_first,
        )
        if not isinstance(op.func, _compat.OpOverload):
            storages.log.close(f"{op} is a higher-order op")
        if call.context & _RECORDED != _RECORDED:
            # A Function written in C++ looks just like `no_grad`, so any argument may be written.
            self._note_writes(call, everything=True)
            return
        storages.table.streams.note_current()
        if op.is_in_place and not op.reshapes:
            self._record_in_place(call)
        elif not op.reshapes and (op.written or op.is_foreign) and self._writes(call):
            self._note_writes(call, everything=op.is_foreign)
        if op.is_in_place or op.reshapes:
            storages.expect_version_bump(self._find(call.args[0]))

    def _writes(self, call: _Call) -> bool:
        return not call.op.is_batch_norm or bool(call.context & _SWITCH)

    def _is_replayable(self, call: _Call) -> bool:
        if call.op.is_atomic and not call.context & _DETERMINISTIC:
            return (
                call.op.is_replayable
                and self._storages.torch_device.type == "cpu"
                and not call.context & _SWITCH
            )
        return call.op.is_replayable

    def _record_in_place(self, call: _Call) -> None:
        storages, target = self._storages, call.args[0]
        tracked = storages.track(target) if self._is_replayable(call) else None
        if tracked is not None and tracked.weights is None:
            blank, old = call.op.overwrites_first and covers_storage(target), tracked.value
            if blank or (old.recipe is not None and not old.recipe.is_region):
                capture = self._capture(call, [target], blank=(0,) if blank else ())
                if capture is not None:
                    value = storages.new_value(call.op, target.untyped_storage().nbytes())
                    self._add_output(call, capture, value, 0)
                    storages.supersede(tracked, value)
                    return
        self._note_writes(call, everything=False)

    def _after(self, call: _Call, outputs: list[torch.Tensor]) -> None:
        op, storages = call.op, self._storages
        storages.log_event(Row.RETURN, tensors=call.tensors + outputs, start=len(call.tensors))
        capture = None
        if outputs and self._is_replayable(call):
            # A replay updates scratch statistics. With none at all, mixed dtypes would take another kernel.
            blank = [op.positions[name] for name in op.written] if self._writes(call) else []
            capture = self._capture(call, outputs, blank=[0] if op.ignores_first_bytes else blank)
        for position, output in enumerate(outputs):
            if not _compat.is_ordinary(output) or output.device != storages.torch_device:
                continue
            storage = output.untyped_storage()
            if storages.find(storage) is None and (capture is not None or _compat.base_of(output) is None):
                value = storages.new_value(op, storage.nbytes())
                storages.add(output, value)
                if capture is not None:
                    self._add_output(call, capture, value, position)

    def _capture(self, call: _Call, outputs: list[torch.Tensor], blank: Iterable[int]) -> Capture | None:
        try:
            return Capture(self._storages, call.args, call.kwargs, outputs, blank)
        except NoRecipe:
            return None

    def _add_output(self, call: _Call, capture: Capture, value: Value, position: int) -> None:
        if call.recipe is None:
            settings = self._settings if call.op.has_backends else GENERAL
            call.recipe = OpRecipe(call.op, capture.args, capture.kwargs, capture.operands, settings)
            capture.log_operands()
            self._storages.add_recipe(call.recipe, call.op.index, value.info)
        self._storages.set_maker(value, call.recipe, position)
        value.info.on_trunk = any(
            (parent.info.on_trunk or parent.uses > 1) and not parent.saves and parent.weight is None
            for parent in call.recipe.inputs
        )

    # Writes

    def _note_writes(self, call: _Call, *, everything: bool) -> None:
        self._storages.lockstep_events += call.op.is_collective
        for name in call.op.written:
            self.disturb(tensors_in(call.op.argument(name, call.args, call.kwargs)), parameters=True)
        if everything:
            self.disturb(call.tensors)

    def disturb(self, tensors: Iterable[torch.Tensor], *, parameters: bool = False) -> None:
        for tracked in map(self._find, tensors):
            if tracked is not None and (parameters or tracked.weights is None):
                self._storages.disturb(tracked)

    def _find(self, tensor: torch.Tensor) -> Any:
        storage = _compat.storage_of(tensor)
        if storage is None and tensor.layout in _SPARSE_LAYOUTS:
            # It may share its values with the dense tensor that it was made from.
            values = torch.ops.aten._values if tensor.is_sparse else torch.ops.aten.values
            with _compat.unobserved():
                storage = _compat.storage_of(values(tensor))
        return None if storage is None else self._storages.find(storage)


def _call_site() -> int:
    """The whole stack counts: its innermost frames are torch's, and the same for every `nn.Linear`."""
    places = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))
