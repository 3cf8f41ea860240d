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

    def exclude(self, reason: str) -> None:
        _log.info("%s is not replayed from now on, as %s", self, reason)
        self.exclusion = reason


class OpaqueCodes:
    def __init__(self) -> None:
        self._by_key: weakref.WeakKeyDictionary[object, OpaqueCode] = weakref.WeakKeyDictionary()
        self._step = 0

    def begin_step(self) -> None:
        self._step += 1

    def get(self, key: object, name: str) -> OpaqueCode:
        code = self._by_key.get(key)
        if code is None:
            code = self._by_key[key] = OpaqueCode(name)
        return code

    def is_due_for_examination(self, code: OpaqueCode) -> bool:
        if len(code.examined_in) < _EXAMINED_STEPS:
            code.examined_in.add(self._step)
        return self._step in code.examined_in
