"""Orders values by when backward will need them, and brings them back as far ahead as there is room.

    need a   need b   done a   need c   done b   need d ...
    ^ cursor

A reload that starts now takes its room at every point up to its use. So the walk keeps the highest level
that the work before it will reach, and stops at the first reload that would not fit on top of that.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping

from offload.errors import suppress_out_of_memory
from recomputed import _compat
from recomputed._errors import BudgetError
from recomputed._memory.ledger import Ledger
from recomputed._memory.lineage import Chain, chain_to
from recomputed._memory.restore import restore_ahead, start_reload
from recomputed._memory.values import ABSENT, ARRIVING, HELD, LEAVING, PARAMETER, Value

_NEED, _PASS, _DONE = range(3)
# The side stream has an allocator pool of its own, which keeps whatever it has once held.
_SIDE_SHARE = 1 / 8
_REPLAY_DEPTH = 8


class Queue:
    def __init__(self, ledger: Ledger, uses: Mapping[Value, tuple[float, float]]) -> None:
        """`uses` has the first and the last use of each saved value. Lower is sooner."""
        self._ledger = ledger
        self._uses = uses
        self._visited: set[Value] = set()
        entries = []
        for value, (first, last) in _with_ancestors(uses).items():
            order = value.info.index
            if first == last and value not in uses and not value.on_hand:
                entries.append((first, _NEED, order, _PASS, value))
            else:
                entries += [(first, _NEED, order, _NEED, value), (last, _DONE, order, _DONE, value)]
        entries.sort(key=lambda entry: entry[:3])
        self._times = [entry[0] for entry in entries]
        self._entries = [entry[3:] for entry in entries]
        self._cursor = self._rest_until = 0
        self._room_wanted = math.inf

    def visit(self, value: Value) -> None:
        """Backward is at a use of `value`, whether or not that was expected now."""
        uses = self._uses.get(value)
        if uses is not None and (value not in self._visited or value.saves == 1):
            cursor = bisect.bisect_left(self._times, uses[value in self._visited])
            if cursor < self._cursor:
                self._rest_until = 0
            self._cursor = cursor
            self._visited.add(value)

    def rewind(self) -> None:
        self._cursor = 0

    def start_reloads(self, depth: int | None) -> None:
        if not (depth and self._cursor < self._rest_until and self._ledger.room_bytes < self._room_wanted):
            with self._ledger.table.store.batch():
                self._start_reloads(depth)

    def _start_reloads(self, depth: int | None) -> None:
        ledger = self._ledger
        start = self._cursor
        level = peak = 0
        room_bytes = ledger.room_bytes
        # If all that is in sight fits, more will come into sight a few at a time.
        self._rest_until, self._room_wanted = start + (depth or 0) // 4 * bool(ledger.batch_bytes), math.inf
        for position, (kind, value) in enumerate(self._entries[start : depth and start + depth], start):
            if not (value.saves or value.claims):
                continue
            if kind == _DONE:
                level -= value.nbytes if depth else 0
            elif value.state is ARRIVING:
                if value.transfer is not None and ledger.table.streams.active:
                    value.transfer.done()  # A reload from disk has a second stage, which this starts.
            elif value.state is not ABSENT:
                continue
            elif value.parcel is None:
                peak = max(peak, level + value.nbytes)
                level += value.nbytes if kind == _NEED else 0
            elif peak + value.nbytes > room_bytes:
                # Look again when a whole batch would fit, or else half way to this value.
                self._room_wanted = peak + max(value.nbytes, ledger.batch_bytes)
                self._rest_until = (start + position) // 2 if ledger.batch_bytes else 0
                return
            else:
                start_reload(ledger, value, position, ahead=True)
                room_bytes = ledger.room_bytes

    def replay_on_side(self, *, may_set_global_random_state: bool) -> None:
        """Start the next replay on the side stream, if all it reads is on the device."""
        table = self._ledger.table
        for _, value in self._entries[self._cursor : self._cursor + _REPLAY_DEPTH]:
            if _is_dropped(value):
                chain = chain_to(value)
                if chain is None or not _suits_side_stream(chain):
                    return
                if not may_set_global_random_state and chain.sets_global_random_state:
                    return
                limit = self._ledger.limit
                pool_bytes, needed_bytes = limit.aim_bytes * _SIDE_SHARE, _room_needed(chain)
                if limit.monitor is None:
                    pool_bytes = max(pool_bytes, 2 * value.nbytes)
                elif table.device.segment_bytes(needed_bytes) > pool_bytes:
                    # Under a tight `total`, a second pool would strand more than it gains.
                    return
                if needed_bytes <= min(self._ledger.room_bytes, pool_bytes - table.side_bytes):
                    # The side stream's pool may be refused memory that the program's has to spare.
                    with suppress_out_of_memory(BudgetError), table.streams.on_side():
                        restore_ahead(self._ledger, value)
                return

    def next_replay(self) -> tuple[Value, Chain] | None:
        """The dropped value that backward needs first, if there is room for it."""
        while self._cursor < len(self._entries):
            value = self._entries[self._cursor][1]
            if _is_dropped(value):
                chain = chain_to(value)
                return (value, chain) if chain and _room_needed(chain) <= self._ledger.room_bytes else None
            self._cursor += 1
        return None


def _is_dropped(value: Value) -> bool:
    return value.state is ABSENT and value.parcel is None and value.saves > 0


def _suits_side_stream(chain: Chain) -> bool:
    for recipe, _ in chain.steps:
        # A matmul would leave a workspace on that stream for good, and fills the device anyway. Other
        # libraries' kernels may name the default stream, or share a workspace with those of backward.
        if not recipe.suits_side_stream:
            return False
        # An optimizer that runs inside backward would write the weight while the replay reads it.
        if any(v.weight and _compat.has_post_accumulate_hooks(v.weight.owner) for v in recipe.inputs):
            return False
    # The program may free a lent value at any time, and the table would not hold it back.
    return all(v.state in (HELD, LEAVING) for v in chain.sources())


def _room_needed(chain: Chain) -> int:
    return chain.peak_bytes(with_sources=False, keeping_saved=True)


def _with_ancestors(uses: Mapping[Value, tuple[float, float]]) -> dict[Value, tuple[float, float]]:
    """Add the uses that replays will make of their inputs."""
    spans = dict(uses)
    missing = [value for value in uses if value.claiming]
    seen = set(missing)
    for value in missing:
        assert value.recipe is not None
        for parent in value.recipe.inputs:
            if parent.claiming and parent not in seen:
                seen.add(parent)
                missing.append(parent)
    missing.sort(key=lambda value: -value.recipe.info.index)  # type: ignore[union-attr]
    for value in missing:
        assert value.recipe is not None
        due = spans[value][0]
        for parent in value.recipe.inputs:
            if parent.state is not PARAMETER and not parent.is_lent:
                first, last = spans.get(parent, (due, due))
                spans[parent] = (min(first, due), max(last, due))
    return spans
