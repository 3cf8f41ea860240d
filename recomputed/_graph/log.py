"""What a step has done, as plain data. The engine keeps it (`_native/engine/log.h`), and hands out copies."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, Protocol

from recomputed._graph.opaque import OpaqueCode

# The labels of values that no recorded op made.
OUTSIDE, WEIGHT, COPY, OVERWRITTEN, REGION, GATHERED = (
    "outside the recorder",
    "a parameter",
    "a copy",
    "an unrecorded write",
    "a region",
    "the end of a sharded module",
)


class Action(enum.IntEnum):
    KEEP = enum.auto()
    RECOMPUTE = enum.auto()
    OFFLOAD = enum.auto()


#: By the engine's number.
ACTIONS = (None, *Action)


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class ValueInfo:
    """What the planner and the report know of a value. Its times are ticks: one for each pack and unpack.

    The engine passes the fields in this order.
    """

    index: int
    #: The op that made it, or words for where it came from.
    label: object
    nbytes: int
    #: What finds the same value in another step.
    key: int = 0
    first_use: int | None = None
    last_use: int | None = None
    held_from: int | None = None
    saved_from: int | None = None
    saved_last: int = 0
    saved_until: int | None = None
    #: The index of the info that stands for its recipe. That one has `seconds` and `inputs`.
    maker: int | None = None
    seconds: float = 0.0
    #: How much longer its backward takes.
    backward_ratio: float = 2.0
    inputs: tuple[int, ...] = ()
    #: If this step has timed it: the seconds, or a `Stopwatch` that will have them.
    stopwatch: Any = None
    #: `None` for as long as the program holds it too.
    fate: Action | None = None
    #: What went to a tier, where that is less than the whole storage.
    sent_bytes: int | None = None
    #: What its saved tensors span, where that is a small part of a storage from outside.
    viewed_bytes: int | None = None
    must_stay: bool = False
    #: A cast of a parameter, which autocast's cache may hold on to.
    is_weight_copy: bool = False
    #: Whether recipes have read it while the program still held it.
    was_lent: bool = False
    #: The opaque code that last had it.
    opaque: OpaqueCode | None = None
    #: Numbers for the first and the last autograd node that saves it.
    first_node: int = 0
    last_node: int = 0
    #: Whether a region's replay has made it, in place of an earlier value.
    is_rebuilt: bool = False
    module: str = ""
    #: Whether `seconds` has been measured, and is no guess.
    is_timed: bool = False


class Log(Protocol):
    """The engine's own, which goes on changing while the step runs."""

    clock: int
    #: The same for two steps that have saved the same values in the same order, whatever their sizes.
    signature: int
    #: False once a block has run for so long that the log has stopped growing.
    is_whole: bool
    has_left_block: bool
    age_seconds: float
    #: The sizes of all its values.
    made_bytes: int
    #: The most that was held, and the most that autocast's weight copies took.
    peak_bytes: int
    reserved_bytes: int
    #: Whether anything was evicted, and whether that was for want of room rather than by a policy.
    has_evicted: bool
    was_limited: bool
    replayed_ops: int
    replayed_bytes: int
    #: How many have finished on demand, and how many ahead of need.
    reloads: list[int]
    replays: list[int]
    #: In seconds since the step began. Replays on an accelerator are timed in Python.
    levels: list[tuple[float, int]]
    replay_spans: list[tuple[float, float]]
    replay_seconds: float
    #: Each as a `Wait` of `_plan/waits.py`.
    waits: list[tuple[int, float, float]]
    #: Why some opaque code has last gone without a recipe.
    obstacle: str

    def infos(self) -> list[ValueInfo]: ...

    def note_busy(self) -> None:
        """Until now, the program has been waiting for work ahead, and not for something else."""
