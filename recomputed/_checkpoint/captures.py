"""What a region's function reads without being given it as a tensor argument.

    for layer in layers:
        x = checkpoint(lambda x: layer(x), x)

By backward, `layer` is the last one. So a replay gets its variables back as the forward had them. Tensors
that it reaches through them, or inside an argument that cannot be rebuilt, are watched for writes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._memory.packed import check_version

_UNBOUND = object()
_ATOMS = frozenset({bool, int, float, str, type(None)})
_CONTAINERS = (list, tuple, set, frozenset, dict)


class _Variable(NamedTuple):
    read: Callable[[], object]
    write: Callable[[object], None]
    value: object


class _Watched(NamedTuple):
    tensor: weakref.ref[torch.Tensor]
    version: int
    is_input: bool


class Captures:
    def __init__(self, function: object, leaves: Iterable[object]) -> None:
        #: The function, and the callables and objects that it is a thin layer over.
        self.layers = list(_unwrap(function))
        self._variables = [v for f in self.layers if type(f) is FunctionType for v in _variables_of(f)]
        self.values = [*self.layers, *(variable.value for variable in self._variables)]
        bound = [f.keywords for f in self.layers if isinstance(f, functools.partial)]
        self.values += _contents(bound)
        inside = _contents(_fields(leaf) for leaf in leaves if type(leaf) not in _ATOMS)
        self._watched = [*_watch(self.values, is_input=False), *_watch(inside, is_input=True)]

    def end_forward(self) -> CheckpointError | None:
        """What the forward has changed itself is its own business. Return why it cannot be replayed."""
        self.layers, self.values = [], []
        self._variables = [variable for variable in self._variables if variable.read() is variable.value]
        written = [watched for watched in self._watched if _is_written(watched)]
        self._watched = [watched for watched in self._watched if not _is_written(watched)]
        if any(watched.is_input for watched in written):
            return CheckpointError(
                "A checkpoint region wrote to a tensor inside an object that it was passed, and its replay "
                "would write it again. Pass that tensor itself, or in a list, tuple or dict."
            )
        return None

    def tensors(self) -> list[torch.Tensor]:
        return [tensor for watched in self._watched if (tensor := watched.tensor()) is not None]

    def apply(self, undo: contextlib.ExitStack) -> None:
        for reference, version, _ in self._watched:
            if (tensor := reference()) is not None:
                shape = "nested" if tensor.is_nested else tuple(tensor.shape)
                check_version(tensor, version, shape, "An input of a checkpoint region")
        for read, write, value in self._variables:
            if (current := read()) is not value:
                undo.callback(write, current)
                write(value)


def _watch(values: Iterable[object], *, is_input: bool) -> Iterator[_Watched]:
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_inference():
            yield _Watched(weakref.ref(value), _compat.version_of(value), is_input)


def _is_written(watched: _Watched) -> bool:
    tensor = watched.tensor()
    return tensor is not None and _compat.version_of(tensor) != watched.version


def _fields(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor | Module) or callable(leaf):
        return None
    if isinstance(leaf, _CONTAINERS):
        return leaf
    if dataclasses.is_dataclass(leaf):
        return [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    attributes = getattr(leaf, "__dict__", None)
    return attributes if type(attributes) is dict else None


def _contents(containers: Iterable[object]) -> list[object]:
    found, seen = [], {}
    stack = list(containers)
    while stack:
        item = stack.pop()
        if not isinstance(item, _CONTAINERS):
            found.append(item)
        elif id(item) not in seen:
            seen[id(item)] = item
            stack += item.values() if isinstance(item, dict) else item
    return found


def _unwrap(function: object) -> Iterator[object]:
    while function is not None:
        yield function
        if isinstance(function, Module):
            return
        if isinstance(function, functools.partial):
            yield from function.args
            function = function.func
        else:
            owner = getattr(function, "__self__", None)
            function = getattr(function, "__wrapped__", None) if owner is None else owner


def _variables_of(function: FunctionType) -> Iterator[_Variable]:
    free, names = _names_only_read(function.__code__)
    cells, namespace = function.__closure__ or (), function.__globals__
    places: list[tuple[Any, Any, tuple[Any, ...]]] = [(_read_cell, _write_cell, (cells[i],)) for i in free]
    places += [(_read_global, _write_global, (namespace, name)) for name in names]
    for read, write, place in places:
        value = read(*place)
        # A flag that flips before backward is how programs tell a function that it is being replayed.
        if value is not _UNBOUND and type(value) is not bool:
            yield _Variable(functools.partial(read, *place), functools.partial(write, *place), value)


@functools.lru_cache(maxsize=1024)
def _names_only_read(code: CodeType) -> tuple[list[int], set[str]]:
    """The positions of such free variables, and the names of such globals."""
    loaded, stored = set(), set()
    blocks = [code]
    for block in blocks:
        blocks += [constant for constant in block.co_consts if isinstance(constant, CodeType)]
        for instruction in dis.get_instructions(block):
            if instruction.opname == "LOAD_GLOBAL":
                loaded.add(instruction.argval)
            elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF"):
                stored.add(instruction.argval)
    return [i for i, name in enumerate(code.co_freevars) if name not in stored], loaded - stored


def _read_cell(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _write_cell(cell: CellType, value: object) -> None:
    if value is _UNBOUND:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _read_global(namespace: dict[str, object], name: str) -> object:
    return namespace.get(name, _UNBOUND)


def _write_global(namespace: dict[str, object], name: str, value: object) -> None:
    if value is _UNBOUND:
        del namespace[name]
    else:
        namespace[name] = value
