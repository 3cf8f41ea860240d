"""The state's side of the room that it shares with activations. See `MovableState`."""

from __future__ import annotations

import torch

from recomputed._budget.lesson import Lesson
from recomputed._plan.pattern import Pattern
from recomputed._plan.share import activation_share, link_beside
from recomputed._plan.trace import Link
from recomputed._state import shortage
from recomputed._state.pager import Pager

_MOST_EXTRA_SHARE = 1 / 8
# The shares stay as they are while the room drifts by less than this.
_DRIFT = 0.05


class Sharing:
    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        #: Left unused, after the device has run out of memory.
        self.extra = Lesson()
        #: What came back in the last block.
        self.traffic_bytes = 0
        self._has_run_out = False
        self._facts: object = None
        self._room_bytes, self._rate = 0, 0.0
        self._share_bytes: int | None = None

    def begin_block(self, *, has_update: bool) -> None:
        """An update that has been put off brings all that is away back, in this block's forward."""
        self.traffic_bytes = max(self.traffic_bytes, self._pager.homes.away_bytes * has_update)
        self.extra.count_step()
        self._has_run_out = False

    @property
    def is_paging(self) -> bool:
        return bool(self._pager.homes.all)

    @property
    def spare_bytes(self) -> int:
        pager = self._pager
        movable_bytes = pager.movable_bytes
        working_bytes = min(pager.inventory.largest_bytes + 2 * pager.ahead_bytes, movable_bytes)
        return movable_bytes - pager.homes.away_bytes - working_bytes

    def note_usage(self, used_bytes: int, margin_bytes: int) -> None:
        self._pager.note_usage(used_bytes, margin_bytes)

    def shed(self, nbytes: int) -> int:
        with self._pager.working() as can_work:
            return self._pager.shed(nbytes) if can_work else 0

    def give_up(self, storage: torch.UntypedStorage) -> None:
        with self._pager.working():
            self._pager.give_up(storage)

    def sweep(self) -> None:
        with self._pager.working() as can_work:
            if can_work:
                self._pager.homes.sweep()

    def relieve(self) -> bool:
        pager = self._pager
        if self.spare_bytes <= 0 or not pager.give_way(max(self.spare_bytes // 4, pager.ahead_bytes)):
            return False
        if pager.mover.order.peak_to_come[0] and not self._has_run_out:
            # The last step's figures were not enough to go by.
            self._has_run_out, extra_bytes = True, (self.extra.nbytes or 0) + pager.ahead_bytes
            self.extra.learn(min(extra_bytes, int(pager.total_bytes * _MOST_EXTRA_SHARE)))
        return True

    def advice(self) -> str:
        return shortage.advice(self._pager)

    def plan(
        self, pattern: Pattern | None, link: Link | None, target_bytes: int, rate: float
    ) -> tuple[int | None, Link | None]:
        """The most room that activations should take, and what is left of the link for them.

        `target_bytes` is their room if all the state that can be spared were away.
        """
        inventory = self._pager.inventory
        fixed_bytes, now = self._pager.here_bytes - self.spare_bytes, inventory.sizes()
        if pattern is None:
            return target_bytes - min(max(sum(now) - fixed_bytes, 0), target_bytes) // 2, link
        # A copy that has had to wait for the state's says too little of the link.
        self._rate = rate = max(rate, self._rate * self._pager.homes.copies)
        link = link and link_beside(link._replace(bytes_per_second=rate), pattern, self.traffic_bytes)
        room_bytes, at_end = target_bytes + fixed_bytes, inventory.sizes_to_come()
        facts = pattern, pattern.timed_steps, now, at_end, link is None
        if facts != self._facts or abs(room_bytes - self._room_bytes) > _DRIFT * room_bytes:
            self._facts, self._room_bytes = facts, room_bytes
            self._share_bytes = activation_share(pattern, link, room_bytes, now, at_end, rate)
        self._pager.mover.weights_have_to_leave = (
            now.beyond(room_bytes - (self._share_bytes or 0)).weights > 0
        )
        return self._share_bytes, link
