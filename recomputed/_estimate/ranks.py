"""Keeps the ranks of a job in step while `estimate` searches, and has each answer for the worst of them."""

from __future__ import annotations

from typing import TypeVar

import torch.distributed as dist

from recomputed._compat import groups
from recomputed._estimate.preserve import Preserved

_T = TypeVar("_T")


class Ranks:
    def __init__(self, state: Preserved) -> None:
        self._state = state

    @property
    def are_involved(self) -> bool:
        """Known after the first run. One rank may estimate a model of its own, and then asks no other."""
        return self._state.has_seen_collective and groups.has_other_ranks()

    def gather(self, own: _T) -> list[_T]:
        everyones = [own] * (dist.get_world_size() if self.are_involved else 1)
        if self.are_involved:
            dist.all_gather_object(everyones, own)
        return everyones

    def most(self, nbytes: int) -> int:
        return max(self.gather(nbytes))
