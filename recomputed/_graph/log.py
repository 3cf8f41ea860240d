"""The append-only log of one step."""

from __future__ import annotations

import array
import bisect
import dataclasses
import operator
from typing import Any

from recomputed._graph.opaque import OpaqueCode
from recomputed._graph.rows import ROW_LENGTH, Action, Row

# A block may hold a whole training loop, and its log must not grow for ever.
_MOST_INFOS = 1_000_000
_MOST_NUMBERS = 2_000_000 * ROW_LENGTH

# The labels of values that no recorded op made.
OUTSIDE, WEIGHT, COPY, OVERWRITTEN, REGION = (
    "outside the recorder",
    "a parameter",
    "a copy",
    "an unrecorded write",
    "a region",
)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class ValueInfo:
    """What the planner and the report know of a value. Its times are ticks: one for each pack and unpack."""

    index: int
    #: The op that made it, or words for where it came from.
    label: object
    nbytes: int
    first_use: int | None = None
    last_use: int | None = None
    held_from: int | None = None
    saved_from: int | None = None
    saved_last: int = 0
    saved_until: int | None = None
    #: The index of the info that stands for its recipe. That one has `seconds`, `inputs` and `site`.
    maker: int | None = None
    seconds: float = 0.0
    #: How much longer its backward takes.
    backward_ratio: float = 2.0
    inputs: tuple[int, ...] = ()
    #: The place in the program that called the op, and how often the step has been there.
    site: int = 0
    visit: int = 0
    stopwatch: Any = None
    timed: bool = False
    #: `None` for as long as the program holds it too.
    fate: Action | None = None
    #: What went to a tier, where that is less than the whole storage.
    sent_bytes: int | None = None
    #: What its saved tensors span, where that is a small part of a storage from outside.
    viewed_bytes: int | None = None
    #: Whether its op is known to write every byte of it.
    is_filled: bool = True
    must_stay: bool = False
    outlived_forward: bool = False
    #: A cast of a parameter, which autocast's cache may hold on to.
    is_weight_copy: bool = False
    #: Whether it descends, through unsaved values only, from an unsaved value that was read twice.
    on_trunk: bool = False
    #: How many such values lie behind it, back to one that is held.
    trunk_length: int = 0
    is_in_region: bool = False
    #: Whether recipes have read it while the program still held it.
    was_lent: bool = False
    #: Whether the program is likely to hold it on into backward, where writes go unseen.
    may_stay_lent: bool = False
    #: The opaque code that last had it.
    opaque: OpaqueCode | None = None
    #: What the results of one call of a Function have in common.
    call: int = 0
    module: str = ""
    scope: str | None = None


_fields_of = operator.attrgetter(*(field.name for field in dataclasses.fields(ValueInfo)))


def copy_of(info: ValueInfo) -> ValueInfo:
    return ValueInfo(*_fields_of(info))


class Log:
    def __init__(self) -> None:
        self.rows = array.array("i")
        self.infos: list[ValueInfo] = []
        #: For each value, the index of its info. A value that is cut off from its past keeps its info.
        self.info_of_value = array.array("q")
        self.info_count = self.storage_count = self.recipe_count = self.save_count = 0
        self.has_lent_values = False
        #: Whether a weight that the step reads may be updated inside its backward.
        self.has_hooked_weight = False
        #: Whether the step's block has ended, so that no write is seen any more.
        self.has_left_block = False
        self.is_open = True
        #: Why no later step can follow these rows.
        self.obstacle: str | None = None
        # The number of rows that there were when each was made.
        self._info_rows = array.array("q")
        self._value_rows = array.array("q")

    def __len__(self) -> int:
        return len(self.rows) // ROW_LENGTH

    def add(self, kind: Row, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> None:
        if self.is_open:
            self.rows.extend((kind, a, b, c, d))

    def add_event(self, kind: Row, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> None:
        if len(self.rows) > _MOST_NUMBERS:
            self.close("the step is too long")
        self.add(kind, a, b, c, d)

    def close(self, obstacle: str | None = None) -> None:
        if self.is_open:
            self.is_open, self.obstacle = False, obstacle

    @property
    def is_whole(self) -> bool:
        return self.info_count == len(self.infos)

    def new_info(self, label: object, nbytes: int) -> ValueInfo:
        info = ValueInfo(self.info_count, label, nbytes)
        self.info_count += 1
        if info.index < _MOST_INFOS:
            self.infos.append(info)
            self._info_rows.append(len(self))
        return info

    def new_value(self, info: ValueInfo) -> int:
        if self.is_open:
            self.info_of_value.append(info.index)
            self._value_rows.append(len(self))
        return len(self.info_of_value) - 1

    def counts_at(self, length: int) -> tuple[int, int]:
        """How many infos and values there were when it had `length` rows."""
        return bisect.bisect_right(self._info_rows, length), bisect.bisect_right(self._value_rows, length)

    def start_like(self, other: Log, length: int, infos: list[ValueInfo]) -> None:
        """Become what `other` was when it had `length` rows."""
        self.info_count, value_count = other.counts_at(length)
        self.rows, self.infos = other.rows[: length * ROW_LENGTH], infos
        self.info_of_value = other.info_of_value[:value_count]
        self._info_rows = other._info_rows[: self.info_count]
        self._value_rows = other._value_rows[:value_count]
