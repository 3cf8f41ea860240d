"""The way from a compute device to the tiers below it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from offload.device import Event
from offload.transfer import Parcel, Transfer


class Route(Protocol):
    """`Store` documents these members, and checks their arguments."""

    @property
    def capacity_bytes(self) -> int: ...

    @property
    def bytes_per_second(self) -> float: ...

    @property
    def busy_seconds_per_byte(self) -> float: ...

    @property
    def pinned_bytes(self) -> int: ...

    @property
    def failure(self) -> str | None: ...

    @property
    def is_inside_call(self) -> bool:
        """Whether this thread is inside one of the route's calls, as it can be when a finalizer runs."""

    def has_room(self, nbytes: int) -> bool: ...

    def start_offload(self, storage: torch.UntypedStorage, after: Sequence[Event]) -> Parcel: ...

    def start_reload(self, parcel: Parcel, priority: float) -> Transfer: ...

    def retry(self) -> None:
        """Test each failed tier now, and give it back its whole size if it works."""

    @property
    def unused_bytes(self) -> int: ...

    def set_aside(self, nbytes: int) -> None: ...

    def release_unused_memory(self) -> None: ...

    def seconds_to_prepare(self, nbytes: int) -> float: ...

    def close(self) -> None: ...
