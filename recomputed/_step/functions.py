"""Stands around the `forward` of every custom Function that runs inside a block."""

from __future__ import annotations

import contextlib
from typing import Any

from recomputed import _compat
from recomputed._record.function_call import FunctionCall
from recomputed._record.pointers import watching_pointers
from recomputed._step import exclusions
from recomputed._step.block import Block
from recomputed._step.step import Step


class RunningFunction:
    """Not a context manager, since Dynamo has to be kept out of it, and must not be kept out of `forward`."""

    @_compat.never_compiled
    def __init__(
        self, block: Block, function: type, forward: Any, args: tuple[Any, ...], kwargs: Any
    ) -> None:
        self._block, self._call = block, FunctionCall(function, forward, args, kwargs)
        self._undo = contextlib.ExitStack()

    @_compat.never_compiled
    def enter(self, *, is_recorded: bool) -> None:
        block, call, function = self._block, self._call, self._call.function
        if block.step is None and is_recorded:
            first = next((t for t in call.tensors if t.requires_grad and _compat.is_ordinary(t)), None)
            if first is not None:
                block.step_for(first)
        step = self._step = block.step
        if step is None:
            return
        native, runtime = step.native, step.runtime
        code = runtime.codes.get(function, "a compiled graph" if call.is_compiled else function.__name__)
        if code.exclusion or issubclass(function, tuple(exclusions.functions)):
            block.note_exclusion(code.name, code.exclusion)
        elif native.in_function:
            return
        elif is_recorded and native.in_ordinary_code:
            if call.is_compiled:
                code.has_kernels = code.is_compiled = True
            call.prepare(runtime.device, code)
            self._undo.callback(_forget, step, call)
            is_trusted = _compat.is_torchs_own(function) and not code.has_kernels
            # `to_local` is such a Function, and reads the shard inside its argument.
            given = list(map(_compat.shard_of, call.tensors)) if is_trusted else call.tensors
            call.probe = native.enter_function(call, given, is_trusted)
            block.function = call
            self._undo.callback(setattr, block, "function", None)
            if not is_trusted and runtime.codes.is_due_for_examination(code):
                call.examine()
                if not code.has_kernels:
                    self._undo.enter_context(watching_pointers(call.probe))
            if step.advice.is_timing:
                call.stopwatch = runtime.device.start_stopwatch()
            return
        # Its kernels may write what it gets.
        native.disturb(call.tensors)
        self._undo.enter_context(block.unrecorded())

    @_compat.never_compiled
    def leave(self, result: Any) -> None:
        step, call = self._step, self._call
        if step is not None and call.probe is not None:
            with _compat.no_function_modes():
                call.end_forward(result)
                step.native.leave_function(
                    call.all_tensors, [*call.operands, *call.others], len(call.operands)
                )

    @_compat.never_compiled
    def close(self) -> None:
        try:
            self._undo.close()
        finally:
            self._call.close()


def _forget(step: Step, call: FunctionCall) -> None:
    if step.native.forget_function() and step.is_usable:
        # It has raised, and may have written its arguments half way.
        step.native.disturb(call.tensors)
