"""What a step did, as plain data.

Time is a clock that ticks at every pack and every unpack, so that forwards and backwards may interleave.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from recomputed._graph.log import Action

#: The most of `activations` that is given up to the weight copies in autocast's cache. Past that the ledger
#: would replay without end, for memory that it cannot free.
MOST_CACHED_SHARE = 0.5


class TracedOp(NamedTuple):
    seconds: float
    #: Positions in `Trace.values`. Parameters are left out.
    inputs: tuple[int, ...] = ()


class TracedValue(NamedTuple):
    nbytes: int
    #: The position in `Trace.ops` of the op that makes it again, if there is one.
    op: int | None = None
    #: The tick from which the ledger would hold it, or `None` if it cannot be held.
    held_from: int | None = None
    #: The tick at which autograd lets go of it, or `None` if autograd does not save it.
    saved_until: int | None = None
    #: The tick of its first unpack.
    first_use: int | None = None


@dataclasses.dataclass(frozen=True)
class Trace:
    ops: tuple[TracedOp, ...]
    values: tuple[TracedValue, ...]
    #: The compute time, without replays or stalls, at each tick and at the end.
    seconds_at: tuple[float, ...]


class Link(NamedTuple):
    bytes_per_second: float
    capacity_bytes: int
    #: Compute time that one byte's round trip takes away, even when nothing waits for it.
    busy_seconds_per_byte: float = 0.0
    #: The same for each transfer, whatever its size.
    busy_seconds_per_transfer: float = 0.0


@dataclasses.dataclass(frozen=True)
class Plan:
    #: One for each of `Trace.values`. For a value that autograd does not save, `KEEP` means "hold it".
    actions: tuple[Action, ...]
    peak_bytes: int
    extra_seconds: float
