"""Decides when steps have so much room to spare that they may coast: keep all, and record nothing.

What a coasting step has saved can be offloaded later, but never dropped. So it may take only half of the
limit, plus what the tiers hold, and the other half is there for a step that turns out to need more.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from recomputed._ledger.values import Note

_UNDROPPABLE_SHARE = 0.5
_STEADY_STEPS = 3


class Route(NamedTuple):
    """What a recorded step saved."""

    #: One for each storage, in the order of saving.
    notes: list[Note]
    #: The most that was saved at once, whether or not the program held it too.
    saved_bytes: int
    #: The most that the ledger held.
    peak_bytes: int


def allowance_bytes(limit_bytes: int, tier_bytes: int) -> int:
    return min(limit_bytes, int(limit_bytes * _UNDROPPABLE_SHARE) + tier_bytes)


class Headroom:
    def __init__(self) -> None:
        self._route: Route | None = None
        self._most_bytes = 0
        self._steady_steps = 0
        self._patience = _STEADY_STEPS

    def learn(self, notes: list[Note], peak_bytes: int, *, was_steady: bool) -> None:
        """Take a step that was recorded, whole or in part."""
        saved = sorted((n for n in notes if n.saved_from is not None), key=lambda n: n.saved_from or 0)
        route = Route(saved, _most_saved_bytes(saved), peak_bytes)
        self._most_bytes = max(self._most_bytes, route.saved_bytes)
        self._route = route if was_steady else None
        self._steady_steps = self._steady_steps + 1 if was_steady else 0

    def note_surprise(self) -> None:
        self._route, self._steady_steps = None, 0
        self._patience *= 2

    def route(self, allowed_bytes: int) -> Route | None:
        """The route to coast along, if no step so far has saved more than is allowed."""
        may_coast = self._steady_steps >= self._patience and 0 < self._most_bytes <= allowed_bytes
        return self._route if may_coast else None


def _most_saved_bytes(saved: list[Note]) -> int:
    changes = [(note.saved_from, note.nbytes) for note in saved]
    changes += [(note.saved_until, -note.nbytes) for note in saved if note.saved_until is not None]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
