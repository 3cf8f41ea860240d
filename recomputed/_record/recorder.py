"""Runs each op of the forward, and gives its results a recipe where a replay would be exact."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch

from recomputed import _compat
from recomputed._graph.log import ValueInfo
from recomputed._graph.opaque import OpaqueCode
from recomputed._graph.rows import Context, Row
from recomputed._memory.values import Value
from recomputed._record.calling import heeding_lazy_bits
from recomputed._record.capture import Capture, NoRecipe
from recomputed._record.costs import estimate_opaque_seconds, estimate_seconds
from recomputed._record.ops import Op
from recomputed._record.probe import Looking, Probe
from recomputed._record.randomness import Draw, watch_draw
from recomputed._record.recipe import GENERAL, OpRecipe, settings_for, tensors_in
from recomputed._record.storages import Storages
from recomputed._record.traits import covers_storage

_GRAD, _OUTSIDE_FUNCTION, _DETERMINISTIC, _SWITCH, _TUNES, *_ = map(int, Context)
_RECORDED = _GRAD | _OUTSIDE_FUNCTION
_IN_PLAIN_FUNCTION, _IN_OPAQUE_FUNCTION = int(Context.IN_PLAIN_FUNCTION), int(Context.IN_OPAQUE_FUNCTION)
_IN_FUNCTION = _IN_PLAIN_FUNCTION | _IN_OPAQUE_FUNCTION
_AUTOCAST = int(Context.AUTOCAST)


class _Call:
    __slots__ = (
        *("args", "code", "context", "first_info", "is_recorded", "is_replayable", "kwargs", "op", "probe"),
        *("recipe", "returns", "tensors"),
    )

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], place: int) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        # A custom Function's forward may turn grad mode back on, but leaves forward mode off.
        self.context = (
            _GRAD * torch.is_grad_enabled()
            | _OUTSIDE_FUNCTION * _compat.forward_ad_enabled()
            | _DETERMINISTIC * _compat.repeats_bits()
            | _SWITCH * op.is_switched_on(args, kwargs)
            | _TUNES * _compat.tunes_convolutions()
            | place
        )
        if op.is_custom and _compat.callers_autocast(op.func):
            self.context |= _AUTOCAST
        self.is_recorded = self.context & _RECORDED == _RECORDED
        if place:
            self.is_recorded = place == _IN_PLAIN_FUNCTION and not op.is_view
        self.returns = self.is_recorded and not (op.reshapes or op.is_in_place)
        self.is_replayable = False
        #: For an op that writes its first argument, which gets its recipe before it runs.
        self.recipe: OpRecipe | None = None
        self.first_info: ValueInfo | None = None
        #: For a custom op that may be replayed, and while it is being examined.
        self.code: OpaqueCode | None = None
        self.probe: Probe | None = None


class Recorder:
    def __init__(self, storages: Storages, locked: Callable[..., Any]) -> None:
        """`locked(work, *args)` runs one event's work under the ledger's lock."""
        self._storages = storages
        self._find = storages.find_tensor
        self._device = storages.device
        self._settings = settings_for(storages.device)
        self._locked = locked
        self.visits: dict[int, int] = {}

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, region_probe = self._storages.function, self._storages.region_probe
        if function is None and region_probe is None:
            return self._run(op, args, kwargs)
        run = functools.partial(self._run, op, args, kwargs)
        if function is not None:
            # It has none yet if the step has left its script in the middle of the call.
            function.probe = function.probe or Probe(self._device, function.tensors)
            run = functools.partial(function.probe.run, op, args, kwargs, run)
        # A compiled graph allocates unseen, and its own probe allows for that.
        if region_probe is None or (function is not None and function.is_compiled):
            return run()
        return region_probe.run(op, args, kwargs, run)

    def _run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call(op, args, kwargs, self._storages.place)
        if call.is_recorded and op.is_replayable:
            call.is_replayable = self._is_replayable(call)
        is_logged = call.context & _RECORDED == _RECORDED or call.context & _IN_FUNCTION or op.is_collective
        if is_logged or any(map(self._find, call.tensors)):
            self._locked(self._before, call)
        try:
            result, draw, stopwatch = self._run_kernel(call, is_recorded=call.is_recorded)
        except BaseException:
            self._storages.log.close("an op raised")
            if call.recipe is not None:
                self._locked(self.disturb, args[:1])
            raise
        outputs = [args[0]] if call.recipe is not None else tensors_in(result)
        if call.returns:
            self._locked(self._after, call, outputs)
        # An op with no recipe takes time too, and the link can use that.
        info = call.first_info if call.recipe is None else call.recipe.info
        if info is not None:
            info.stopwatch = stopwatch
            if not info.seconds and op.is_foreign:
                info.seconds = estimate_opaque_seconds(self._device, call.tensors, info.nbytes)
            info.seconds = info.seconds or estimate_seconds(self._device, op.flops, args, outputs)
            if op.flops is not None and call.context & _GRAD:
                # A product has one more product for each of its factors that needs a gradient.
                info.backward_ratio = min(sum(t.requires_grad and t.dim() > 1 for t in call.tensors), 2.5)
        if call.recipe is not None and info is not None:
            call.recipe.draw = draw
            info.site = info.site or _call_site(op)
            info.visit = self.visits[info.site] = self.visits.get(info.site, 0) + 1
        return result

    def _is_replayable(self, call: _Call) -> bool:
        op, context = call.op, call.context
        if not op.repeats_bits(
            self._storages.torch_device, bool(context & _DETERMINISTIC), bool(context & _SWITCH)
        ):
            return False
        # A replay has autocast off, and a custom op's kernel would notice.
        if op.is_foreign and call.tensors and not context & _AUTOCAST:
            code = self._storages.codes.get(op, str(op))
            call.code = None if code.exclusion else code
            if code.exclusion:
                self._storages.forbid_replay(f"it calls {code}, and {code.exclusion}")
        return not op.is_foreign or call.code is not None

    def _examine(self, call: _Call) -> Any:
        """Run a custom op, and see whether it keeps to its schema."""
        assert call.code is not None and call.probe is not None
        generator = self._device.default_generator()
        state = generator.get_state()
        with Looking(call.probe).applied():
            kernel = heeding_lazy_bits(_compat.below_modes(call.op.func, call.tensors))
            result = kernel(*call.args, **call.kwargs)
        call.probe.finish()
        with _compat.unobserved():
            has_drawn = not (call.op.is_random or torch.equal(state, generator.get_state()))
        obstacle = call.probe.obstacle() or (
            has_drawn and "it draws random numbers, and has no tag to say so"
        )
        if obstacle or call.probe.written:
            self._storages.codes.exclude(call.code, obstacle or "it writes an argument, against its schema")
            call.is_replayable = False
            self._storages.forbid_replay(f"it calls {call.code}, and {call.code.exclusion}")
        return result

    def _run_kernel(self, call: _Call, *, is_recorded: bool) -> tuple[Any, Draw | None, Any]:
        op, storages = call.op, self._storages
        kernel = functools.partial(op.call, *call.args, **call.kwargs)
        if call.probe is not None:
            kernel = functools.partial(self._examine, call)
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
        if call.context & _IN_FUNCTION:
            self._note_strangers(call)
        if not call.is_recorded:
            # A Function written in C++ looks just like `no_grad`, so any argument may be written.
            self._note_writes(call, everything=op.is_collective or not call.context & _IN_FUNCTION)
            return
        storages.table.streams.note_current()
        if call.code is not None:
            self._before_custom_op(call, call.code)
        elif op.is_in_place and not op.reshapes:
            self._record_in_place(call)
        elif (op.written or op.is_foreign) and self._writes(call):
            self._note_writes(call, everything=op.is_foreign)
        if op.is_in_place or op.reshapes:
            storages.expect_version_bump(self._find(call.args[0]))

    def _before_custom_op(self, call: _Call, code: OpaqueCode) -> None:
        codes = self._storages.codes
        codes.is_relied_on = True
        for tensor in call.tensors:
            self._storages.expose(tensor, code)
        code.calls += 1
        if codes.is_due_for_examination(code):
            call.probe = Probe(self._device, call.tensors)
            call.probe.examine(follows_results=False)

    def _note_strangers(self, call: _Call) -> None:
        """A Function may reach activations that it was not given. Its kernels could write those unseen."""
        function = self._storages.function
        assert function is not None and function.probe is not None
        for tracked in filter(None, map(self._find, call.tensors)):
            if tracked.index < function.storages_before and tracked.storage() not in function.probe.given:
                if tracked.value.recipe is not None:
                    function.probe.forbid("it reads an activation that it was not given")
                    self._storages.disturb(tracked)
                elif self._storages.is_gathered(tracked.value):
                    function.probe.forbid("it reads sharded weights")

    def _writes(self, call: _Call) -> bool:
        return call.op.writes(bool(call.context & _SWITCH))

    def _record_in_place(self, call: _Call) -> None:
        storages, target = self._storages, call.args[0]
        tracked = storages.track(target) if call.is_replayable else None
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
        if call.code is not None and not call.is_replayable:
            self.disturb(call.tensors)
        if outputs and call.is_replayable:
            # A replay updates scratch statistics. With none at all, mixed dtypes would take another kernel.
            blank = [op.positions[name] for name in op.written] if self._writes(call) else []
            capture = self._capture(call, outputs, blank=[0] if op.ignores_first_bytes else blank)
        for position, output in enumerate(outputs):
            if not _compat.is_ordinary(output) or output.device != storages.torch_device:
                continue
            storage = output.untyped_storage()
            if storages.find(storage) is None and (capture is not None or _compat.base_of(output) is None):
                value = storages.new_value(op, storage.nbytes())
                value.info.opaque, call.first_info = call.code, call.first_info or value.info
                # What is padded or left unset is a seed, workspace or statistic, after the result proper.
                value.info.is_filled = op.fills_outputs or op.is_foreign or value.info is call.first_info
                storages.add(output, value)
                if capture is not None:
                    self._add_output(call, capture, value, position)

    def _capture(self, call: _Call, outputs: list[torch.Tensor], blank: Iterable[int]) -> Capture | None:
        try:
            return Capture(
                self._storages, call.args, call.kwargs, outputs, blank, reads_any_size=call.op.is_foreign
            )
        except NoRecipe:
            return None

    def _add_output(self, call: _Call, capture: Capture, value: Value, position: int) -> None:
        if call.recipe is None:
            settings = self._settings if call.op.has_backends else GENERAL
            call.recipe = OpRecipe(call.op, capture.args, capture.kwargs, capture.operands, settings)
            capture.log_operands()
            self._storages.add_recipe(call.recipe, call.op.index, value.info)
        self._storages.set_maker(value, call.recipe, position)
        self._storages.note_trunk(value, call.recipe)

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


def _call_site(op: Op) -> int:
    """The whole stack counts: its innermost frames are torch's, and the same for every `nn.Linear`."""
    # A replay that has matched with autocast off says nothing of the same place with autocast on.
    places: list[object] = [*_compat.callers_autocast(op.func)] if op.calls_ops else []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))
