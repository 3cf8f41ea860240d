"""One recorded op, and how to run it again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from offload import Device
from recomputed import _compat
from recomputed._compat import settings
from recomputed._compat.settings import Settings
from recomputed._graph.rows import Row
from recomputed._memory.geometry import Geometry
from recomputed._memory.values import Recipe, Value, Workspace
from recomputed._record.ops import Op, taking_generator
from recomputed._record.randomness import Draw

_SEED_BYTES = 16

GENERAL = Settings(settings.GENERAL_SETTINGS)
_ON_HOST = Settings(settings.GENERAL_SETTINGS + settings.HOST_SETTINGS)
_ON_ACCELERATOR = Settings(settings.GENERAL_SETTINGS + settings.ACCELERATOR_SETTINGS)


def settings_for(device: Device) -> Settings:
    return _ON_HOST if device.torch_device.type == "cpu" else _ON_ACCELERATOR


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
        settings: Settings = GENERAL,
    ) -> None:
        super().__init__()
        self.op, self.is_opaque = op, op.is_foreign
        self.args = args
        self.kwargs = kwargs
        self.operands = operands
        is_distinct = len(operands) < 2 or (len(operands) == 2 and operands[0] is not operands[1])
        self.inputs = operands if is_distinct else tuple(dict.fromkeys(operands))
        self.settings = settings
        self.setting_values = settings.read()
        self.draw: Draw | None = None

    @property
    def sets_global_random_state(self) -> bool:
        return self.draw is not None and taking_generator(self.op) is None

    def is_comparable(self, value: Value) -> bool:
        return value.info.is_filled or not (self.op.is_attention and value.nbytes <= _SEED_BYTES)

    @property
    def suits_side_stream(self) -> bool:
        return self.op.is_light

    def can_run_on_worker(self) -> bool:
        return super().can_run_on_worker() and self.settings.read() == self.setting_values

    def replay(self, workspace: Workspace) -> None:
        # Some kernels make less when grad mode is off, such as no workspace for their backward.
        with _compat.no_function_modes(), torch.enable_grad():
            storages = self._run(workspace)
        self.deliver(workspace, storages)

    def _run(self, workspace: Workspace) -> list[torch.UntypedStorage]:
        written: dict[Value | None, torch.UntypedStorage] = {}
        if self.op.is_in_place:
            if type(self.args[0]) is Blank:
                written[None] = workspace.device.allocate(self.args[0].geometry.byte_range()[1])
            else:
                written[self.operands[0]] = workspace.take(self.operands[0])
        operands = iter(self.operands)
        args = _revive(self.args, operands, workspace, written)
        kwargs = {}
        if self.kwargs:
            kwargs = dict(
                zip(self.kwargs, _revive(self.kwargs.values(), operands, workspace, written), strict=True)
            )

        op = self.op if self.draw is None else taking_generator(self.op) or self.op

        def run(generator: torch.Generator | None) -> Any:
            if generator is not None:
                position = op.positions["generator"]
                if position < len(args):
                    args[position] = generator
                else:
                    kwargs["generator"] = generator
            return workspace.device.launch(op.func, args, kwargs)

        workspace.log(Row.REPLAY, self.index)
        result = run_as_before(op, self.settings, self.setting_values, self.draw, run)
        if written:
            return list(written.values())
        return [tensor.untyped_storage() for tensor in tensors_in(result)]


def run_as_before(
    op: Op, settings: Settings, values: list[Any], draw: Draw | None, run: Callable[[Any], Any]
) -> Any:
    """Call `run`, with a generator if the op takes one, under the forward's settings and random state."""
    with contextlib.nullcontext() if settings.read() == values else settings.applied(values):
        if draw is None:
            return run(None)
        if "generator" in op.positions:
            return draw.repeat_privately(run, op)
        return draw.repeat_in_place(lambda _: run(None), op)


def _revive(
    args: Iterable[Any],
    operands: Iterator[Value],
    workspace: Workspace,
    written: dict[Value | None, torch.UntypedStorage],
) -> list[Any]:
    revived = []
    for arg in args:
        kind = type(arg)
        if kind is Geometry:
            value = next(operands)
            arg = arg.on(written[value] if value in written else workspace.read(value))
        elif kind is list:
            arg = _revive(arg, operands, workspace, written)
        elif kind is Blank:
            geometry = arg.geometry
            arg = geometry.on(
                written[None] if None in written else workspace.device.allocate(geometry.byte_range()[1])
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
