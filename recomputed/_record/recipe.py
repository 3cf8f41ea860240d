"""One recorded op, and how to run it again."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recomputed import _torch
from recomputed._ledger.values import Bench, Geometry, Recipe, Value
from recomputed._record.ops import Op
from recomputed._record.randomness import Draw
from recomputed._record.settings import Settings


class Operand(NamedTuple):
    """A tensor argument. With no `value`, its bytes do not matter."""

    value: Value | None
    geometry: Geometry


class OpRecipe(Recipe):
    def __init__(
        self,
        op: Op,
        args: list[Any],
        kwargs: dict[str, Any],
        inputs: tuple[Value, ...],
        settings: Settings | None = None,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.inputs = inputs
        self.settings = settings
        self.setting_values = settings.read() if settings else []
        self.draw: Draw | None = None
        #: For an op that writes its first argument, the size of that storage.
        self.target_bytes: int | None = None
        #: Where the program called it.
        self.code: object = None
        self.offset = 0
        #: Each by its position among the tensors that the op returns.
        self.outputs: Sequence[tuple[int, weakref.ref[Value]]] = ()

    def set_draw(self, draw: Draw) -> None:
        self.draw = draw
        self.sets_global_random_state = "generator" not in self.op.positions

    def site(self) -> object:
        makers = tuple([parent.note.label for parent in self.inputs])
        return self.op, self.code, self.offset, makers

    def can_run_on_worker(self) -> bool:
        return not self.sets_global_random_state and self._settings_are_current()

    def _settings_are_current(self) -> bool:
        return self.settings is None or self.settings.read() == self.setting_values

    def replay(self, bench: Bench) -> None:
        # Some kernels make less when grad mode is off, such as no workspace for their backward.
        with _torch.no_function_modes(), torch.enable_grad():
            if self._settings_are_current():
                storages = self._run(bench)
            else:
                assert self.settings is not None
                with self.settings.applied(self.setting_values):
                    storages = self._run(bench)
        for position, reference in self.outputs:
            value = reference()
            if value is not None and value.recipe is self and bench.wants(value):
                bench.deliver(value, storages[position])

    def _run(self, bench: Bench) -> list[torch.UntypedStorage]:
        written: dict[Value | None, torch.UntypedStorage] = {}
        if self.target_bytes is not None:
            target = self.args[0].value
            written[target] = bench.take(target) if target else bench.device.allocate(self.target_bytes)
        args = [_revive(arg, bench, written) for arg in self.args]
        kwargs = {name: _revive(arg, bench, written) for name, arg in self.kwargs.items()}

        def run(generator: torch.Generator | None = None) -> Any:
            if generator is not None and not self.sets_global_random_state:
                position = self.op.positions["generator"]
                if position < len(args):
                    args[position] = generator
                else:
                    kwargs["generator"] = generator
            return bench.device.launch(self.op.func, args, kwargs)

        if self.draw is None:
            result = run()
        elif self.sets_global_random_state:
            result = self.draw.repeat_in_place(run, self.op)
        else:
            result = self.draw.repeat_privately(run, self.op)
        if written:
            return list(written.values())
        return [tensor.untyped_storage() for tensor in tensors_in(result)]


def _revive(arg: Any, bench: Bench, written: dict[Value | None, torch.UntypedStorage]) -> Any:
    if type(arg) is Operand:
        value, geometry = arg
        if value in written:
            return geometry.on(written[value])
        if value is None:
            return geometry.on(bench.device.allocate(geometry.byte_range()[1]))
        return geometry.on(bench.read(value))
    if type(arg) is list:
        return [_revive(item, bench, written) for item in arg]
    return arg


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors in an op's arguments or results."""
    if isinstance(values, torch.Tensor):
        return [values]
    tensors = []
    if isinstance(values, tuple | list):
        for item in values:
            if isinstance(item, torch.Tensor):
                tensors.append(item)
            elif isinstance(item, tuple | list):
                tensors += tensors_in(item)
    return tensors
