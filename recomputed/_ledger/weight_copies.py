"""Counts the casts of weights that autocast's cache holds.

They cannot be evicted, and emptying the cache would change the gradient of a weight that is used twice. So
other activations make way for them.
"""

from __future__ import annotations

import logging

from recomputed._budget.sizes import format_bytes
from recomputed._ledger.values import Value
from recomputed._plan.trace import MOST_CACHED_SHARE

_log = logging.getLogger("recomputed")


class WeightCopies:
    def __init__(self) -> None:
        self._allowance_bytes = self._cached_bytes = 0
        self._logged = False
        #: What they take from the room for activations.
        self.counted_bytes = 0

    def begin_step(self, activation_bytes: int) -> None:
        self._allowance_bytes = int(activation_bytes * MOST_CACHED_SHARE)
        self._cached_bytes = self.counted_bytes = 0

    def add(self, value: Value) -> None:
        if self._cached_bytes > self._allowance_bytes and not self._logged:
            self._logged = True
            _log.warning(
                "Autocast's cache holds weight copies of more than the %s that activations allows for them, "
                "and the rest comes on top. Pass cache_enabled=False to torch.autocast, or set total.",
                format_bytes(self._allowance_bytes),
            )
        value.note.is_weight_copy = True
        self._change(value.nbytes)

    def remove(self, value: Value) -> None:
        self._change(-value.nbytes)

    def _change(self, nbytes: int) -> None:
        self._cached_bytes = max(0, self._cached_bytes + nbytes)
        self.counted_bytes = min(self._cached_bytes, self._allowance_bytes)
