"""One call of a custom Function's `forward`, and how to make that call again.

A second call never touches what the program can see. It gets a context of its own, and a private copy of each
argument that it writes.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointError

from offload import Device
from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._graph.opaque import OpaqueCode
from recomputed._memory.geometry import Geometry
from recomputed._record.environment import Environment
from recomputed._record.python_state import CONSTANTS, PythonState, variables_of
from recomputed._record.randomness import Draw
from recomputed._record.traits import SMALL_BYTES, is_clonable, tensors_in


class _Hole(NamedTuple):
    position: int


class _Container(NamedTuple):
    leaves: list[Any]
    structure: Any


class _Copy(NamedTuple):
    """A small argument as it was before the call."""

    storage: torch.UntypedStorage
    geometry: Geometry

    def get(self) -> torch.Tensor:
        return self.geometry.on(_copy_of(self.storage))


class _Reference(NamedTuple):
    """An argument that the table cannot follow, such as a quantized weight."""

    tensor: torch.Tensor
    mark: object

    @staticmethod
    def mark_of(tensor: torch.Tensor) -> object:
        storage = _compat.storage_of(tensor)
        return _compat.version_of(tensor), tensor.shape, None if storage is None else storage.nbytes()

    def get(self) -> torch.Tensor:
        if self.mark_of(self.tensor) != self.mark:
            raise RuntimeError("one of its weights has been modified in place or freed since the forward")
        return self.tensor


class _Operand(NamedTuple):
    """An argument whose bytes a replay gets from the table."""

    original: weakref.ref[torch.Tensor]
    attributes: dict[str, Any]
    requires_grad: bool

    def get(self, contents: torch.Tensor) -> torch.Tensor:
        original = self.original()
        if original is not None and original.is_set_to(contents) and original.dtype == contents.dtype:
            return original
        contents.__dict__.update(self.attributes)
        return contents.requires_grad_(self.requires_grad)


class FunctionCall:
    def __init__(
        self, function: type, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any
    ) -> None:
        self.function, self._forward = function, forward
        self.is_compiled = _compat.is_compiled_graph(function)
        has_context = bool(args) and isinstance(args[0], torch.autograd.function.FunctionCtx)
        self._context = args[0] if has_context else None
        self._needs_input_grad = args[0].needs_input_grad if has_context else None
        #: Each tensor argument once. This and the other lists of tensors last only as long as the call.
        self.tensors: list[torch.Tensor] = []
        self._holes: dict[int, _Hole] = {}
        self._objects: list[object] = []
        self._args = list(map(self._template, args[self._context is not None :]))
        self._kwargs = {name: self._template(arg) for name, arg in kwargs.items()}
        self.results: list[torch.Tensor] = []
        #: The positions of the arguments that a recipe reads from the table, and of the others.
        self.operands: list[int] = []
        self.others: list[int] = []
        self.obstacle: str | None = None
        #: The engine's, which watches its ops (`_native/engine/probe.h`).
        self.probe: Any = None
        self.stopwatch: Any = None
        self._inputs: dict[int, Any] = {}
        self._draws: list[Draw] = []
        self._python_random: object = None
        self._environment: Environment | None = None

    def _template(self, arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            if id(arg) not in self._holes:
                self._holes[id(arg)] = _Hole(len(self.tensors))
                self.tensors.append(arg)
            return self._holes[id(arg)]
        if type(arg) in CONSTANTS:
            return arg
        self._objects.append(arg)
        leaves, structure = _compat.tree_flatten(arg)
        if len(leaves) == 1 and leaves[0] is arg:
            return arg
        leaves = list(map(self._template, leaves))
        return _Container(leaves, structure) if any(type(leaf) is _Hole for leaf in leaves) else arg

    def prepare(self, device: Device, code: OpaqueCode) -> None:
        """Before the forward: note all that a second call would have to find again."""
        self._device, self.code = device, code
        if code.has_kernels:
            self._note_surroundings()

    def _note_surroundings(self) -> None:
        self._environment = Environment(self.tensors[:1], outer=None)
        given = (each for each in self._objects if isinstance(each, torch.Generator))
        generators = dict.fromkeys((torch.default_generator, self._device.default_generator(), *given))
        self._generators = [(generator, generator.get_state()) for generator in generators]
        variables = None if self.is_compiled else variables_of(self.function, self._forward)
        self._state = PythonState(variables, self._objects)
        self._copy_state(self.code.written)

    def _copy_state(self, positions: Iterable[int]) -> None:
        for position in positions:
            tensor = self.tensors[position] if position < len(self.tensors) else None
            if tensor is not None and not tensor.requires_grad and _compat.is_ordinary(tensor):
                storage = tensor.untyped_storage()
                if storage.nbytes() <= SMALL_BYTES and position not in self._inputs:
                    with _compat.unobserved():
                        copy = _copy_of(storage)
                    self._inputs[position] = _Copy(copy, Geometry.of(tensor))

    def examine(self) -> None:
        """For a call that may turn out to have kernels, or to write its arguments."""
        if self._environment is None:
            self._note_surroundings()
        self._copy_state(range(len(self.tensors)))
        self._python_random = _python_random_state()
        self.probe.examine(not self.code.has_kernels)

    def end_forward(self, result: Any) -> None:
        if self.stopwatch is not None:
            self.stopwatch.stop()
        self.results = _results_of(result, self._context)
        self.probe.finish(tensors_in(result))
        self.code.has_kernels |= self.probe.has_kernels
        self.code.written |= self.probe.written
        self.others = list(range(len(self.tensors)))
        if self._environment is not None:
            self._environment.end_forward()
            self.obstacle = self._sort_arguments() or self._find_obstacle() or self.obstacle

    def _sort_arguments(self) -> str | None:
        obstacle, written = None, self.code.written
        for position, tensor in enumerate(self.tensors):
            if position in written and position in self._inputs:
                continue
            is_ordinary = _compat.is_ordinary(tensor)
            if is_ordinary and tensor.device == self._device.torch_device:
                self._inputs[position] = _Operand(weakref.ref(tensor), tensor.__dict__, tensor.requires_grad)
                self.operands.append(position)
            elif position in written or tensor.grad_fn is not None or tensor.is_inference():
                obstacle = f"it takes a {type(tensor).__name__} on {tensor.device} that cannot be made again"
            elif is_ordinary and is_clonable(tensor, self._device) and not tensor.requires_grad:
                self._inputs.pop(position, None)
                self._copy_state([position])
                self._inputs.setdefault(position, _Reference(tensor, _Reference.mark_of(tensor)))
            else:
                self._inputs[position] = _Reference(tensor, _Reference.mark_of(tensor))
        self.others = [position for position in self.others if position not in self.operands]
        return obstacle

    def _find_obstacle(self) -> str | None:
        with _compat.unobserved():
            states = ((generator, before, generator.get_state()) for generator, before in self._generators)
            self._draws = [Draw(*each) for each in states if not torch.equal(*each[1:])]
        if self._python_random is not None and self._python_random != _python_random_state():
            # Only an examination can afford to look, so this has to last.
            self.code.exclude("it draws from Python's or NumPy's generator")
            return self.code.exclusion
        if self._state.has_changed():
            return "it changes Python state"
        # Its kernels may use a process group, or a module's sharded weights, and no op would show it.
        if self._objects and _compat.is_distributed():
            kinds = torch.distributed.ProcessGroup, torch.nn.Module
            if any(isinstance(each, kinds) for each in self._objects):
                return "it may run a collective, or read sharded weights"
        return None

    @property
    def all_tensors(self) -> list[torch.Tensor]:
        """Its arguments, operands first, and then its results. A replay returns their like."""
        return [*[self.tensors[position] for position in (*self.operands, *self.others)], *self.results]

    @property
    def dirty_tensors(self) -> Iterable[torch.Tensor]:
        """Autograd is about to bump their versions."""
        return getattr(self._context, "dirty_tensors", None) or ()

    def close(self) -> None:
        """Let go of the program's tensors, and of its graph."""
        self._result_count = len(self.results)
        self.tensors, self.results, self._objects, self._generators = [], [], [], []
        self._context = self.probe = self._state = None  # type: ignore[assignment]

    @property
    def draws(self) -> bool:
        return bool(self._draws)

    def replay(self, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return self._replay(operands)
        except Exception as error:
            if isinstance(error, CheckpointError) or is_out_of_memory(error):
                raise
            self.code.exclude("it raised when it was called again")
            raise CheckpointError(
                f"{self.code} could not be called again to rebuild a dropped tensor: {error}. What it makes "
                "is no longer recomputed, so zero the gradients and run the step again."
            ) from error

    def _replay(self, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        assert self._environment is not None
        with torch.inference_mode(False), _compat.unobserved(), _compat.no_function_modes():
            tensors = {p: self._inputs[p].get(each) for p, each in zip(self.operands, operands, strict=True)}
            tensors.update((p, self._inputs[p].get()) for p in self.others)
        args = [_compat.without_modes(self.function, _fill(arg, tensors)) for arg in self._args]
        kwargs = {name: _fill(arg, tensors) for name, arg in self._kwargs.items()}
        context = None
        if self._needs_input_grad is not None:
            args.insert(0, context := _compat.new_context(self.function, self._needs_input_grad))

        def call(*_: object) -> Any:
            assert self._environment is not None
            with contextlib.ExitStack() as stack:
                self._environment.apply(stack)
                with _compat.like_function_forward():
                    return self._forward(*args, **kwargs)

        run: Callable[..., Any] = call
        for draw in self._draws:
            run = functools.partial(_repeat, draw, run, self.code)
        results = _results_of(run(), context)
        if len(results) != self._result_count:
            raise RuntimeError(f"it made {len(results)} tensors, and the forward made {self._result_count}")
        return [*tensors.values(), *results]


def _copy_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return Geometry.of_bytes(storage.nbytes()).on(storage).clone().untyped_storage()


def _repeat(draw: Draw, run: Callable[..., Any], code: OpaqueCode, *_: object) -> Any:
    return draw.repeat_in_place(run, code)


def _fill(item: Any, tensors: dict[int, torch.Tensor]) -> Any:
    if type(item) is _Container:
        return _compat.tree_unflatten([_fill(leaf, tensors) for leaf in item.leaves], item.structure)
    return tensors[item.position] if type(item) is _Hole else item


def _results_of(result: Any, context: Any) -> list[torch.Tensor]:
    return tensors_in((result, getattr(context, "to_save", None)))


def _python_random_state() -> object:
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), numpy_random and pickle.dumps(numpy_random.get_state())
