"""Tells whether a call has changed Python state that its code can name.

It looks one level into the globals and closure variables of the code, of its helpers in the same module, and
into the objects that it is given. That finds counters, logs and caches, and costs a few microseconds.
"""

from __future__ import annotations

import collections
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Sized
from typing import Any

import torch

CONSTANTS = frozenset(
    {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size}
)
_CONTAINERS = (list, dict, set, collections.deque)
# Of a longer one, only the length counts.
_MOST_ITEMS = 64


class Variables:
    """The global and closure variables that a function and its helpers name."""

    def __init__(self, function: object) -> None:
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[types.CellType] = []
        self._modules: set[str] = set()
        functions = [function]
        for each in functions:
            if type(each) is not types.FunctionType:
                continue
            self._cells += each.__closure__ or ()
            helpers = list(map(_contents, each.__closure__ or ()))
            # Decorators such as `custom_fwd` are torch's, and name a lot.
            if not each.__globals__.get("__name__", "").startswith("torch."):
                self._modules.add(each.__module__)
                names = [name for name in _names_in(each.__code__) if name in each.__globals__]
                self._globals += [(each.__globals__, name) for name in names]
                named = (each.__globals__[name] for name in names)
                helpers += [
                    f for f in named if type(f) is types.FunctionType and f.__globals__ is each.__globals__
                ]
            functions += [f for f in helpers if not any(f is known for known in functions)]

    def values(self) -> list[object]:
        return [*[namespace.get(name) for namespace, name in self._globals], *map(_contents, self._cells)]

    def is_state(self, value: object) -> bool:
        """Other libraries' objects, such as a kernel that tunes itself, change of their own accord."""
        kind = value if isinstance(value, type) else type(value)
        return isinstance(value, (*_CONTAINERS, types.SimpleNamespace)) or kind.__module__ in self._modules


_by_class: weakref.WeakKeyDictionary[type, Variables] = weakref.WeakKeyDictionary()


def variables_of(owner: type, function: object) -> Variables:
    if owner not in _by_class:
        _by_class[owner] = Variables(function)
    return _by_class[owner]


class PythonState:
    def __init__(self, variables: Variables | None, objects: Iterable[object]) -> None:
        self._read: Callable[[], list[object]] = list if variables is None else variables.values
        self._objects = [*objects, *(filter(variables.is_state, self._read()) if variables else ())]
        self._before = self._look()

    def _look(self) -> tuple[list[object], list[int]]:
        found, lengths = self._read(), []
        for each in self._objects:
            parts: Any = each if isinstance(each, _CONTAINERS) else getattr(each, "__dict__", ())
            inner = [] if parts is each else [v for v in _items(parts) if isinstance(v, _CONTAINERS)]
            for container in (parts, *inner):
                lengths.append(len(container))
                found += _items(container)
        return found, lengths

    def has_changed(self) -> bool:
        (before, lengths_before), (now, lengths) = self._before, self._look()
        return lengths != lengths_before or not all(map(operator.is_, before, now))


def _items(container: Any) -> Iterable[object]:
    assert isinstance(container, Sized)
    if len(container) > _MOST_ITEMS:
        return ()
    return container.values() if hasattr(container, "values") else container  # type: ignore[no-any-return,return-value]


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
