"""What the limit on activations knows of the weights, gradients and optimizer state that can move."""

from __future__ import annotations

from typing import Protocol

import torch


class MovableState(Protocol):
    @property
    def is_paging(self) -> bool:
        """Whether any of it lives in a tier."""

    @property
    def spare_bytes(self) -> int:
        """How much is on the device beyond what the next ops need there. Negative if they need more."""

    def note_usage(self, used_bytes: int, margin_bytes: int) -> None:
        """The process has that much now, with the state that is on the device, and needs the margin too."""

    def shed(self, nbytes: int) -> int:
        """Move that much away, as far as that can be done. Return how much."""

    def give_up(self, storage: torch.UntypedStorage) -> None:
        """Bring it back, and never move it again."""

    def sweep(self) -> None:
        """Free the room that unannounced reads have taken."""

    def relieve(self) -> bool:
        """The device has run out of memory. Return whether some has been freed."""

    def advice(self) -> str:
        """What keeps the state from moving, if anything does."""


class FixedState:
    is_paging = False
    spare_bytes = 0

    def note_usage(self, used_bytes: int, margin_bytes: int) -> None:
        pass

    def shed(self, nbytes: int) -> int:
        return 0

    def give_up(self, storage: torch.UntypedStorage) -> None:
        pass

    def sweep(self) -> None:
        pass

    def relieve(self) -> bool:
        return False

    def advice(self) -> str:
        return ""
