"""Tells how large backward's next gradients are. The engine keeps it: see `_native/engine/limits.h`."""

from __future__ import annotations

from typing import Protocol


class Outlook(Protocol):
    #: Of the forward's results and trainable weights.
    largest_bytes: int
    #: The size of logits whose gradient is written over them.
    overwritten_bytes: int
    in_backward: bool

    def enter_backward(self, tick: int) -> None: ...

    def end_backward(self, tick: int) -> None: ...

    def share_left(self, tick: int) -> float:
        """How much of the running backward is still to come."""

    def has_just_turned(self, tick: int) -> bool: ...

    def gradient_bytes(self, tick: int) -> int:
        """The largest that backward will allocate before it has gone much further."""
