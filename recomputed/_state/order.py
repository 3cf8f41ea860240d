"""The order in which a step is expected to use its state, and how much room the rest needs on the way."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Iterator, Sequence

from recomputed._state.inventory import Key

# A use that was not expected may look like a much later one, as forward's does like backward's.
_LONGEST_SKIP = 16


class Order:
    def __init__(self, keys: Sequence[Key] = (), need_bytes: Sequence[int] = ()) -> None:
        """`need_bytes` is the most that the rest of the process needed from each use to the next."""
        self._keys, self._need_bytes = keys, need_bytes
        #: For each use, the greatest need from there on, and where that is, negated.
        needs = [(nbytes, -position) for position, nbytes in enumerate(need_bytes)]
        self._peaks = [*itertools.accumulate(reversed(needs), max)][::-1]
        self._positions: dict[Key, list[int]] = collections.defaultdict(list)
        for position, key in enumerate(keys):
            self._positions[key].append(position)
        self._next = self._misses = 0

    def restart(self) -> None:
        self._next = self._misses = 0

    def advance(self, key: Key) -> None:
        skipped = self.distance(key)
        if skipped <= _LONGEST_SKIP * (1 + self._misses) and self._next + skipped < len(self._keys):
            self._next, self._misses = self._next + int(skipped) + 1, 0
        else:
            self._misses += 1

    def distance(self, key: Key) -> float:
        """How many uses come before its next, which may be in the next step."""
        positions = self._positions.get(key)
        if not positions:
            return math.inf
        at = bisect.bisect_left(positions, self._next)
        return (positions[at] if at < len(positions) else len(self._keys) + positions[0]) - self._next

    def position(self, key: Key) -> float:
        """That of its next use. Unlike the distance, it stays the same until then."""
        return self._next + self.distance(key)

    def is_to_come(self, key: Key) -> bool:
        return self.position(key) < len(self._keys)

    def upcoming(self) -> Iterator[Key]:
        return map(self._keys.__getitem__, range(self._next, len(self._keys)))

    @property
    def bytes_until_next(self) -> int:
        return self._need_bytes[max(self._next - 1, 0)] if self._need_bytes else 0

    @property
    def peak_to_come(self) -> tuple[int, int]:
        """Its bytes, and its position."""
        nbytes, position = self._peaks[max(self._next - 1, 0)] if self._peaks else (0, 0)
        return nbytes, -position
