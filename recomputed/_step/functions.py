"""Stands around the `forward` of every custom Function that runs inside a block."""

from __future__ import annotations

import contextlib
from typing import Any

from recomputed import _compat
from recomputed._graph.rows import Context
from recomputed._record.function_call import FunctionCall
from recomputed._step import exclusions
from recomputed._step.block import Block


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
        code = step.storages.codes.get(
            function, "a compiled graph" if call.is_compiled else function.__name__
        )
        if code.exclusion or issubclass(function, tuple(exclusions.functions)):
            block.note_exclusion(code.name, code.exclusion)
        elif step.storages.function is not None:
            return
        elif is_recorded and not step.storages.place:
            if call.is_compiled:
                code.has_kernels = code.is_compiled = True
            call.prepare(step.table.device, step.storages.codes, code)
            self._undo.callback(step.end_function, call)
            is_trusted = _compat.is_torchs_own(function) and not code.has_kernels
            step.enter_function(call, is_trusted=is_trusted)
            if call.probe is not None:  # The step is on the Python path.
                if not is_trusted and step.storages.codes.is_due_for_examination(code):
                    call.examine()
                    if not code.has_kernels:
                        self._undo.enter_context(call.probe.watching_pointers())
                if step.advice.timing:
                    call.stopwatch = step.table.device.start_stopwatch()
            return
        step.note_function(call.tensors)
        self._undo.enter_context(block.at(Context.IN_UNRECORDED_CODE))

    @_compat.never_compiled
    def leave(self, result: Any) -> None:
        step, call = self._step, self._call
        if step is not None and step.storages.function is call:
            with _compat.no_function_modes():
                call.end_forward(result)
                step.leave_function(call)

    @_compat.never_compiled
    def close(self) -> None:
        try:
            self._undo.close()
        finally:
            self._call.close()
