"""What a scheduler knows of code that it cannot see into: a Function, a custom op, a compiled graph."""

from __future__ import annotations

import dataclasses
import logging
import weakref

_log = logging.getLogger("recomputed")

# A hidden write can be zero at first, as an adapter's is.
_EXAMINED_STEPS = 3


@dataclasses.dataclass(eq=False)
class OpaqueCode:
    """The label of the values that it makes. What is learned of one call counts for all."""

    name: str
    #: Its number in the log.
    index: int
    #: Whether it does more than its ops show, so that only a second call can make its results again.
    has_kernels: bool = False
    is_compiled: bool = False
    #: The positions, among its tensor arguments, of those that it has been seen to write.
    written: frozenset[int] = frozenset()
    #: Why it is never replayed, once that is known.
    exclusion: str | None = None
    calls: int = 0
    #: What its last call made.
    made_bytes: int = 0
    examined_in: set[int] = dataclasses.field(default_factory=set)

    def __str__(self) -> str:
        return self.name


class OpaqueCodes:
    def __init__(self) -> None:
        self._by_key: weakref.WeakKeyDictionary[object, OpaqueCode] = weakref.WeakKeyDictionary()
        self._count = self._step = 0
        #: Whether something was learned that the scripts so far do not allow for.
        self.has_changed = False
        #: Whether any such code has been handed values that keep their recipes.
        self.is_relied_on = False

    def begin_step(self) -> None:
        self._step += 1
        self.has_changed = False

    def get(self, key: object, name: str) -> OpaqueCode:
        code = self._by_key.get(key)
        if code is None:
            code = self._by_key[key] = OpaqueCode(name, self._count)
            self._count += 1
        return code

    def is_due_for_examination(self, code: OpaqueCode) -> bool:
        if len(code.examined_in) < _EXAMINED_STEPS:
            code.examined_in.add(self._step)
        return self._step in code.examined_in

    def learn(self, code: OpaqueCode, *, has_kernels: bool, written: frozenset[int] = frozenset()) -> None:
        if has_kernels > code.has_kernels or not written <= code.written:
            code.has_kernels |= has_kernels
            code.written |= written
            self.has_changed = True

    def exclude(self, code: OpaqueCode, reason: str) -> None:
        _log.info("%s is not replayed from now on, as %s", code, reason)
        code.exclusion, self.has_changed = reason, True
