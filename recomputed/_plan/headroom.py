"""Decides when steps have so much room to spare that they may coast: keep all, and record nothing.

What a coasting step has saved can be offloaded later, but never dropped. So it may take only half of the
limit, plus what the tiers hold, and the other half is there for a step that turns out to need more.
"""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple

from recomputed._ledger.values import Note
from recomputed._plan.learner import was_cached

_UNDROPPABLE_SHARE = 0.5
_STEADY_STEPS = 3


class Save(NamedTuple):
    """Autograd saves a storage that it does not hold yet."""

    tick: int
    #: The number of autograd's next node.
    node: int
    note: Note


class Route(NamedTuple):
    """What a recorded step saved."""

    saves: list[Save]
    #: The most that was saved at once, whether or not the program held it too.
    saved_bytes: int
    #: The most that the ledger held.
    peak_bytes: int
    #: Ops that read an unrecorded copy from autocast's cache cannot be replayed, however late they come.
    caches_weights: bool

    def allowance_bytes(self, limit_bytes: int, tier_bytes: int) -> int:
        undroppable_bytes = 0 if self.caches_weights else int(limit_bytes * _UNDROPPABLE_SHARE)
        return min(limit_bytes, undroppable_bytes + tier_bytes)


class Headroom:
    def __init__(self) -> None:
        self._route: Route | None = None
        self._most_bytes = 0
        self._steady_steps = 0
        self._patience = _STEADY_STEPS

    def learn(self, notes: list[Note], repeats: list[Save], peak_bytes: int, *, was_steady: bool) -> None:
        """Take a step that was recorded, whole or in part. `repeats` are the saves after a note's first."""
        saved_bytes = _most_saved_bytes(notes)
        self._most_bytes = max(self._most_bytes, saved_bytes)
        self._steady_steps = self._steady_steps + 1 if was_steady else 0
        self._route = None
        if was_steady:
            saves = [Save(note.saved_from, note.node, note) for note in notes if note.saved_from is not None]
            saves = sorted(saves + repeats, key=operator.attrgetter("tick"))
            self._route = Route(saves, saved_bytes, peak_bytes, any(map(was_cached, notes)))

    def note_surprise(self) -> None:
        self._route, self._steady_steps = None, 0
        self._patience *= 2

    def route(self, limit_bytes: int, tier_bytes: int) -> Route | None:
        """The route to coast along, if no step so far has saved more than it allows."""
        route = self._route
        if route is None or self._steady_steps < self._patience:
            return None
        return route if 0 < self._most_bytes <= route.allowance_bytes(limit_bytes, tier_bytes) else None


def _most_saved_bytes(notes: list[Note]) -> int:
    changes = []
    for note in notes:
        if note.saved_from is not None:
            changes.append((note.saved_from, note.nbytes))
            if note.saved_until is not None:
                changes.append((note.saved_until, -note.nbytes))
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
