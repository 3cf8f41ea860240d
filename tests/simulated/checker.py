"""The happens-before check: two accesses to one place, of which one writes, must be ordered."""

from __future__ import annotations

import math
from typing import NamedTuple

from tests.simulated.timeline import Clock, SimulatedStream


class RaceError(AssertionError):
    """Memory was accessed in an order that no event enforces."""


class Access(NamedTuple):
    stream: SimulatedStream
    writes: bool
    start: int = 0
    end: float = math.inf

    def conflicts(self, writes: bool, start: int, end: float) -> bool:
        return (writes or self.writes) and start < self.end and self.start < end


class History:
    """The latest access of each kind to one allocation: when it was, and what made it."""

    def __init__(self) -> None:
        self.accesses: dict[Access, tuple[int, str]] = {}

    def note(self, access: Access, what: str) -> None:
        self.accesses[access] = access.stream.clock[access.stream], what

    def unordered(self, clock: Clock, writes: bool, start: int = 0, end: float = math.inf) -> list[str]:
        return [
            f"the {'write' if access.writes else 'read'} by {what} on {access.stream}"
            for access, (tick, what) in self.accesses.items()
            if tick > clock.get(access.stream, 0) and access.conflicts(writes, start, end)
        ]

    def forget_before(self, clock: Clock) -> None:
        self.accesses = {a: seen for a, seen in self.accesses.items() if seen[0] > clock.get(a.stream, 0)}
