"""The vocabulary of the log. The native build takes its enums from here.

A row is five 32-bit integers: its kind, and up to four numbers, named beside each kind. `v` numbers a value,
`s` a tracked storage and `n` a recipe, each in order of creation, and `t` counts the tensors of the current
event. No row holds a size of an activation, so steps that differ only in sizes can write the same rows.
"""

from __future__ import annotations

import enum
from enum import auto

ROW_LENGTH = 5
REGION_RECIPE, FUNCTION_RECIPE = -1, -2


class Row(enum.IntEnum):
    # Events: what the program did. Each is followed by a TENSOR row for each of its tensors.
    CALL = auto()  # op, Context, tensors; then, not compared, whether a RETURN follows
    RETURN = auto()  # 0, 0, tensors. Its `t` goes on from the call's.
    PACK = auto()  # policy, position in the open region or -1, tensors
    UNPACK = auto()  # saved tensor, Context
    RELEASE = auto()  # saved tensor
    FUNCTION = auto()  # 0, 0, tensors: a custom Function that is not recorded has these
    ENTER_FUNCTION = auto()  # its code, 0, tensors
    LEAVE_FUNCTION = auto()  # how many operands, whether it has an obstacle, tensors: arguments and results
    HINT = auto()  # policy, 0, tensors: a selective context's answer
    ENTER_REGION = auto()  # position in the region around it or -1, 0, tensors
    EXIT_REGION = auto()  # whether it has raised
    RECEIVE = auto()  # position: a region's replay has made that tensor
    RESUME = auto()  # The region's replay is over.
    END_FORWARD = auto()
    END_BACKWARD = auto()
    END_BLOCK = auto()
    TENSOR = auto()  # s, or -1 - t of the first tensor on the same untracked storage; Trait

    # What follows from an event, whatever the budget.
    TRACK = auto()  # s, t, v, whether an op has just made it
    UNTRACK = auto()  # s
    RETRACK = auto()  # s: its value now lives in another storage
    SET_VERSION = auto()  # s, t
    BUMP_VERSION = auto()  # s
    SUPERSEDE = auto()  # s, the new v, whether that gets the storage, whether the old one gets a copy
    WEIGHT = auto()  # v, t, s
    RETIRE_WEIGHT = auto()  # v, whether it gets a copy
    SNAPSHOT = auto()  # s, t, v, whether of the whole storage
    FORGET_SNAPSHOT = auto()  # s
    OPERAND = auto()  # t, v, Source, the snapshot whose bytes a Source.SPAN covers
    RECIPE = auto()  # n, op or REGION_RECIPE or FUNCTION_RECIPE, its info
    MADE_BY = auto()  # v, n or -1, position, the position at which a region has finished it
    REGION_NOTE = auto()  # depth, s, RegionNote, position
    ASK_POLICY = auto()  # v, the answer
    SET_POLICY = auto()  # v, policy
    SAVE = auto()  # s
    SHARE = auto()  # s, t
    ANCHOR = auto()  # v, whether it is one
    LEND = auto()  # v
    COPY_PART = auto()  # v, the lent value that it is a part of
    WAIT = auto()  # for the side stream's fence of this many fences ago
    RESERVE = auto()  # the MiB and the further bytes that autocast's weight copies take from the budget

    # What the ledger decided. Any of these may turn out to be impossible in a later step.
    SEAL = auto()  # v, Unchanged: the program has let go of it
    SWEEP = auto()  # It has let go of no other.
    HOLD = auto()  # v
    CHECKSUM = auto()  # v
    FREE = auto()  # v
    FATE = auto()  # v, Action
    PIN_WEIGHT = auto()  # v, whether a replay needs it
    COPY = auto()  # v, t
    OFFLOAD = auto()  # v
    OFFLOADED = auto()  # v
    RELOAD = auto()  # v, priority, whether ahead of need
    RELOADED = auto()  # v
    DISCARD = auto()  # v: its bytes in the tier
    BEGIN_CHAIN = auto()  # v
    END_CHAIN = auto()  # v, whether ahead of need
    ROOM = auto()  # n
    TAKE = auto()  # v, whether the replay gets its storage, and not a copy
    REPLAY = auto()  # n, for a region the last position that is needed
    COMPARE = auto()  # v, position: with its checksum
    DELIVER = auto()  # v, position
    REPLAYED = auto()
    HAND_OUT = auto()  # whether as a copy
    SIDE_STREAM = auto()  # whether work moves to it, or back
    HOLD_BACK = auto()  # v: in place of FREE, as the side stream may still be reading it
    LET_GO = auto()  # v


class Context(enum.IntFlag):
    GRAD = auto()
    OUTSIDE_FUNCTION = auto()
    DETERMINISTIC = auto()
    #: The one scalar argument that the op's rule reads is not zero.
    SWITCH = auto()
    TUNES_CONVOLUTIONS = auto()
    IN_NODE = auto()
    IN_CUSTOM_NODE = auto()
    KEEPS_GRAPH = auto()
    # Where an op stands, if not in the program's ordinary code.
    #: In a Function that is made of ops alone.
    IN_PLAIN_FUNCTION = auto()
    #: In a Function that has kernels. Its ops get no recipes.
    IN_OPAQUE_FUNCTION = auto()
    #: In what is excluded, or in a Function that autograd does not record.
    IN_UNRECORDED_CODE = auto()
    #: It is a custom op, and autocast is on in its kernel.
    AUTOCAST = auto()


class Trait(enum.IntFlag):
    """All that the recorder's rules read of a tensor."""

    ORDINARY = auto()
    ON_DEVICE = auto()
    #: On the host, and small enough for a recipe to keep a clone.
    CLONABLE = auto()
    PARAMETER = auto()
    REQUIRES_GRAD = auto()
    LEAF = auto()
    VIEW = auto()
    RESIZABLE = auto()
    #: Its version is past the one that its storage was last seen at.
    WRITTEN = auto()
    #: It is the target of an op that overwrites it, and has each byte of its storage exactly once.
    COVERS = auto()


class Source(enum.IntEnum):
    """Where a replay gets a tensor argument."""

    VALUE = auto()
    BLANK = auto()
    CLONE = auto()
    SPAN = auto()


class Unchanged(enum.IntFlag):
    """What had to hold of a storage, for the recipes that read it or make it to stay."""

    CONTENT = auto()
    OWNERSHIP = auto()


class RegionNote(enum.IntEnum):
    SAVED = auto()
    PARTLY_COPIED = auto()
    MUST_RECOMPUTE = auto()


class Action(enum.IntEnum):
    KEEP = auto()
    RECOMPUTE = auto()
    OFFLOAD = auto()


KEEP, RECOMPUTE, OFFLOAD = Action
