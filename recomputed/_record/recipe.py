"""One recorded op, and how to run it again."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from recomputed import _torch
from recomputed._ledger.values import Bench, Geometry, Recipe, Value
from recomputed._record.ops import Op
from recomputed._record.randomness import Draw
from recomputed._record.settings import Settings


class Operand(NamedTuple):
    """A view of a value."""

    value: Value
    geometry: Geometry


class Blank(NamedTuple):
    """A tensor argument whose bytes do not matter."""

    geometry: Geometry


class OpRecipe(Recipe):
    """In `args` and `kwargs`, each `Geometry` stands for a view of the next of `operands`.

    Geometries are shared, and a pair for each argument would not be: every object that lives through a step
    brings a full garbage collection nearer.
    """

    def __init__(
        self,
        op: Op,
        args: list[Any],
        kwargs: dict[str, Any],
        operands: tuple[Value, ...],
        settings: Settings | None = None,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.operands = operands
        is_distinct = len(operands) < 2 or (len(operands) == 2 and operands[0] is not operands[1])
        self.inputs = operands if is_distinct else tuple(dict.fromkeys(operands))
        self.settings = settings
        self.setting_values = settings.read() if settings else []
        self.draw: Draw | None = None
        #: Where the program called it.
        self.code: object = None
        self.offset = 0
        #: For each tensor that the op returns, its value, unless it has no storage of its own.
        self.outputs: Sequence[weakref.ref[Value] | None] = ()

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
        for position, reference in enumerate(self.outputs):
            value = None if reference is None else reference()
            if value is not None and value.recipe is self and bench.wants(value):
                bench.deliver(value, storages[position])

    def _run(self, bench: Bench) -> list[torch.UntypedStorage]:
        written: dict[Value | None, torch.UntypedStorage] = {}
        if self.op.is_in_place:
            if type(self.args[0]) is Blank:
                written[None] = bench.device.allocate(self.nbytes)
            else:
                written[self.operands[0]] = bench.take(self.operands[0])
        operands = iter(self.operands)
        args = _revive(self.args, operands, bench, written)
        kwargs = {}
        if self.kwargs:
            kwargs = dict(
                zip(self.kwargs, _revive(self.kwargs.values(), operands, bench, written), strict=True)
            )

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


def _revive(
    args: Iterable[Any],
    operands: Iterator[Value],
    bench: Bench,
    written: dict[Value | None, torch.UntypedStorage],
) -> list[Any]:
    revived = []
    for arg in args:
        kind = type(arg)
        if kind is Geometry:
            value = next(operands)
            arg = arg.on(written[value] if value in written else bench.read(value))
        elif kind is list:
            arg = _revive(arg, operands, bench, written)
        elif kind is Blank:
            geometry = arg.geometry
            arg = geometry.on(
                written[None] if None in written else bench.device.allocate(geometry.byte_range()[1])
            )
        revived.append(arg)
    return revived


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
