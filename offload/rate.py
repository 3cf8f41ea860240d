"""A running estimate of what a byte costs."""

from __future__ import annotations

_PRIOR_BYTES = 1 << 20
_WINDOW_BYTES = 256 << 20


class Rate:
    """Seconds per byte over the last few hundred MiB, starting from a guess."""

    def __init__(self, seconds_per_byte: float) -> None:
        self.seconds_per_byte = seconds_per_byte
        self._weight = _PRIOR_BYTES

    def add(self, nbytes: int, seconds: float) -> None:
        self.seconds_per_byte = (self.seconds_per_byte * self._weight + seconds) / (self._weight + nbytes)
        self._weight = min(self._weight + nbytes, _WINDOW_BYTES)
