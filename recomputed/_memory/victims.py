"""Picks what to evict: the value that costs least per byte to get back, and is not wanted back soon.

A drop is priced by its whole chain of replays, back to values on hand, as in Dynamic Tensor
Rematerialization. Prices rise as ancestors go and as a use draws near, so the heap holds lower bounds, and a
price is checked again when it comes up.
"""

from __future__ import annotations

import enum
import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from torch.utils.checkpoint import CheckpointPolicy as Policy

from recomputed import _compat
from recomputed._memory.lineage import Chain, missing_ancestry
from recomputed._memory.values import ARRIVING, HELD, Value


class Way(enum.Enum):
    DROP = enum.auto()
    OFFLOAD = enum.auto()
    #: Free the device's copy. A tier has one too, or nothing depends on it yet.
    FREE = enum.auto()


class Offer(NamedTuple):
    #: A higher rank is considered only when the lower ones have nothing left.
    rank: int
    seconds_per_byte: float
    way: Way

    def standing(self, ticks_to_use: float) -> tuple[int, float]:
        return self.rank, self.seconds_per_byte * (1 + _NEAR_TICKS / (ticks_to_use + 0.25))


_ORDINARY, _AGAINST_POLICY, _COSTS_RECIPES = range(3)
_SAVES = (Policy.MUST_SAVE, Policy.PREFER_SAVE)
_OFFLOADS = (Policy.MUST_CPU_OFFLOAD, Policy.PREFER_CPU_OFFLOAD)

#: The seconds per byte of sending a value through the link, or infinity if the tiers have no room.
LinkPrice = Callable[[Value], float]
#: The ticks until backward wants a value, or infinity if that is not known.
Distance = Callable[[Value], float]
# The sooner a value is wanted back, the less its absence is worth. At this distance its price doubles.
_NEAR_TICKS = 64


class Victims:
    def __init__(self) -> None:
        self._heap: list[tuple[int, float, int, int, Value]] = []
        self._unpriced: list[Value] = []
        self._stuck: list[Value] = []
        self._listed: set[Value] = set()
        self._serial = itertools.count()

    def add(self, value: Value) -> None:
        if value not in self._listed:
            self._listed.add(value)
            self._unpriced.append(value)

    def prune(self, held_count: int) -> None:
        """Let go of values that have left the device."""
        if len(self._heap) + len(self._unpriced) + len(self._stuck) > 2 * held_count:
            listed = [entry[-1] for entry in self._heap] + self._unpriced + self._stuck
            self._heap, self._stuck = [], []
            self._unpriced = [value for value in listed if self._still_here(value)]

    def choose(
        self, link_price: LinkPrice, distance: Distance, ceiling_bytes: int
    ) -> tuple[Value, Offer] | None:
        """The best victim. It is off the list: `add` it again if it is spared."""
        choice = self._choose(link_price, distance, ceiling_bytes, gently=True)
        if choice is None:
            self._unpriced += self._stuck
            self._stuck = []
            choice = self._choose(link_price, distance, ceiling_bytes, gently=False)
        return choice

    def _choose(
        self, link_price: LinkPrice, distance: Distance, ceiling_bytes: int, *, gently: bool
    ) -> tuple[Value, Offer] | None:
        unpriced, self._unpriced = self._unpriced, []
        for value in unpriced:
            if self._is_free_to_go(value, gently):
                self._push(value, _best_offer(value, link_price, None), distance(value))
        heap = self._heap
        while heap:
            value = heapq.heappop(heap)[-1]
            if not self._is_free_to_go(value, gently):
                continue
            offer, ticks = _best_offer(value, link_price, None), distance(value)
            if offer is not None and heap and offer.standing(ticks) > heap[0][:2]:
                self._push(value, offer, ticks)
                continue
            if offer is not None and offer.way is Way.DROP:
                # Whether the rebuild would fit takes longer to find out, so only the winner is asked.
                offer = _best_offer(value, link_price, ceiling_bytes)
                if offer is not None and offer.rank == _COSTS_RECIPES and gently:
                    offer = None
                if offer is not None and heap and offer.standing(ticks) > heap[0][:2]:
                    self._push(value, offer, ticks)
                    continue
            if offer is None:
                self._stuck.append(value)
            else:
                self._listed.discard(value)
                return value, offer
        return None

    def _push(self, value: Value, offer: Offer | None, ticks: float) -> None:
        if offer is None:
            self._stuck.append(value)
        else:
            # Among equals the oldest goes first, as backward needs it last.
            entry = (*offer.standing(ticks), value.info.index, next(self._serial), value)
            heapq.heappush(self._heap, entry)

    def _is_free_to_go(self, value: Value, gently: bool) -> bool:
        if not self._still_here(value):
            return False
        assert value.storage is not None
        in_use = value.state is HELD and not _compat.is_sole_owner(value.storage)
        if in_use or value.locks or (gently and value.awaited):
            self._unpriced.append(value)
            return False
        return True

    def _still_here(self, value: Value) -> bool:
        is_here = value.state is HELD or value.state is ARRIVING
        if not is_here:
            self._listed.discard(value)
        return is_here


def _best_offer(value: Value, link_price: LinkPrice, ceiling_bytes: int | None) -> Offer | None:
    policy = value.policy
    if policy is Policy.MUST_SAVE:
        return None
    rank = _AGAINST_POLICY if policy in _SAVES else _ORDINARY
    link = math.inf if policy is Policy.MUST_RECOMPUTE else link_price(value)
    if value.parcel is not None:
        return Offer(rank, link, Way.FREE)

    replay = math.inf if policy is Policy.MUST_CPU_OFFLOAD else _replay_price(value, ceiling_bytes)
    if link < replay or (policy in _OFFLOADS and link < math.inf):
        return Offer(rank, link, Way.OFFLOAD)
    if replay < math.inf:
        return Offer(_AGAINST_POLICY if policy in _OFFLOADS else rank, replay, Way.DROP)
    if not (value.saves or value.claims):
        # Without it, the values that were made from it can no longer be dropped.
        return Offer(_COSTS_RECIPES, value.refs / max(value.nbytes, 1), Way.FREE)
    return None


def _replay_price(value: Value, ceiling_bytes: int | None) -> float:
    missing = missing_ancestry(value)
    if missing is None:
        return math.inf
    if ceiling_bytes is not None and Chain.through(missing).peak_bytes(with_sources=True) > ceiling_bytes:
        return math.inf
    seconds = sum(v.recipe.seconds_for(v) for v in missing if v.recipe)
    return seconds / max(value.nbytes, 1)
