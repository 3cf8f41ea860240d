"""The records of the residency table.

    saved tensor --> TrackedStorage --> Value --> Recipe --> Value --> ...

A `TrackedStorage` is one storage of the user's program, and a `Value` is its content between two writes.
Saved tensors point at the storage, so they follow a write as they do in plain autograd. Recipes point at the
value, so they do not.
"""

from __future__ import annotations

import dataclasses
import enum
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.utils.checkpoint import CheckpointPolicy

from offload import Device, Parcel, Transfer
from recomputed import _compat
from recomputed._graph.log import Log, ValueInfo
from recomputed._graph.rows import Row
from recomputed._memory.geometry import Geometry
from recomputed._memory.streams import Fence

#: A policy's number in the log is its position here.
POLICIES = (None, *CheckpointPolicy)


class State(enum.IntEnum):
    #: Not on the device. It may be in a tier, or have a recipe.
    ABSENT = enum.auto()
    #: The program can still reach the storage: evicting it would free nothing, and it may yet be written.
    SHARED = enum.auto()
    #: The table owns the storage, and counts it. So too in the next two states.
    HELD = enum.auto()
    LEAVING = enum.auto()
    ARRIVING = enum.auto()
    #: A weight that recipes read in place.
    PARAMETER = enum.auto()


ABSENT, SHARED, HELD, LEAVING, ARRIVING, PARAMETER = State


def weak_storage(storage: torch.UntypedStorage | None) -> weakref.ref[torch.UntypedStorage]:
    """For `None`, a reference that is dead."""
    return weakref.ref(torch.UntypedStorage(0) if storage is None else storage)


class Weight(NamedTuple):
    owner: torch.Tensor
    #: The version that recipes expect of it.
    version: int
    #: Weak, because a sharded model frees its weights between uses.
    storage: weakref.ref[torch.UntypedStorage]


# A step makes one for every op, and Python reads slots fastest.
@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Value:
    """Only the table writes these fields."""

    log: Log
    index: int
    info: ValueInfo
    nbytes: int
    recipe: Recipe | None = None
    policy: CheckpointPolicy | None = None
    #: How many recipes have read it.
    uses: int = 0

    state: State = ABSENT
    #: A weight has it only while a replay is due to read it.
    storage: torch.UntypedStorage | None = None
    weight: Weight | None = None
    parcel: Parcel | None = None
    transfer: Transfer | None = None
    #: Set only while it is saved or shared, because that points back.
    tracked: TrackedStorage | None = None

    #: The saved tensors that want it.
    saves: int = 0
    #: The values that are not on hand and would be rebuilt from it.
    claims: int = 0
    #: Whether it counts in its inputs' `claims`.
    claiming: bool = False
    #: The reasons for its recipe to stay: being saved, or being an input of a recipe that stays.
    refs: int = 0
    #: Held although not saved, for as long as it has `refs`.
    anchored: bool = False
    #: Recipes read it although it is `SHARED`. It is copied for them if the program is about to write it.
    is_lent: bool = False
    #: Work in progress that needs it on the device now, and that will need it shortly.
    locks: int = 0
    awaited: int = 0

    #: Side-stream work that writes it, and that reads it.
    written_by: Fence | None = None
    read_by: Fence | None = None
    made_on_side: bool = False

    @staticmethod
    def new(log: Log, info: ValueInfo, nbytes: int | None = None) -> Value:
        return Value(log, log.new_value(info), info, info.nbytes if nbytes is None else nbytes)

    @property
    def on_hand(self) -> bool:
        """Whether its bytes are safe with us, on the device or in a tier."""
        return self.state > SHARED or self.parcel is not None or self.is_lent

    @property
    def may_meet_numpy(self) -> bool:
        """Whether what NumPy has done with it is repeated by a replay, or else noticed by a checksum."""
        return self.info.opaque is not None or (self.recipe is not None and self.recipe.is_region)

    def is_as_recorded(self) -> bool:
        """Whether a shared storage has had no write that the recorder has missed."""
        tracked, storage = self.tracked, self.storage
        assert tracked is not None and tracked.witness is not None and storage is not None
        return _compat.version_of(tracked.witness) <= tracked.version and storage.nbytes() == self.nbytes

    def is_readable_in_place(self) -> bool:
        """For a weight or a lent value."""
        return self.is_as_recorded() if self.is_lent else self.intact_weight() is not None

    def intact_weight(self) -> torch.UntypedStorage | None:
        """A weight's storage, unless it has been written or freed since recipes read it."""
        assert self.weight is not None
        owner, version, reference = self.weight
        storage = reference()
        is_same = storage is not None and storage.nbytes() == self.nbytes
        return storage if is_same and _compat.version_of(owner) == version else None


class Snapshot(NamedTuple):
    """A private copy of a range of a storage's bytes."""

    value: Value
    start: int


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class TrackedStorage:
    index: int
    storage: weakref.ref[torch.UntypedStorage]
    value: Value
    #: The version that its value is at. That of an alias with a counter of its own, from `unsafe_chunk`,
    #: lags.
    version: int
    snapshot: Snapshot | None = None
    #: Snapshots of small parts of a lent value, which have yet to be copied out of it.
    parts: list[Snapshot] | None = None
    #: An empty tensor that follows the storage's version counter.
    witness: torch.Tensor | None = None
    #: The geometry of its saved tensors, if they all have the same.
    geometry: Geometry | None = None
    #: For the storage of parameters, their values by `id` of each. Each has a version counter of its own.
    weights: dict[int, Value] | None = None


class Workspace(Protocol):
    """Where a replay gets its inputs and leaves its outputs."""

    device: Device

    def read(self, value: Value) -> torch.UntypedStorage: ...

    def take(self, value: Value) -> torch.UntypedStorage:
        """The bytes of `value`, in a storage that the replay may write."""

    def wants(self, value: Value) -> bool: ...

    def deliver(self, value: Value, storage: torch.UntypedStorage, position: int) -> None: ...

    def log(self, kind: Row, a: int = 0, b: int = 0) -> None: ...


class Recipe(ABC):
    """A way to make values again from other values."""

    index = -1
    #: Each once.
    inputs: tuple[Value, ...]
    #: Its `index` orders it after its inputs' recipes and before its outputs' readers.
    info: ValueInfo
    #: What a replay allocates at once.
    nbytes = 0
    is_region = False
    #: Whether it runs code that the recorder cannot see into, which may use any stream and any state.
    is_opaque = False

    def __init__(self) -> None:
        #: By position among the tensors that a replay makes.
        self._outputs: dict[int, weakref.ref[Value]] = {}

    def add_output(self, value: Value, position: int, complete_at: int) -> None:
        self._outputs[position] = weakref.ref(value)
        self.nbytes += value.nbytes

    def outputs(self) -> dict[Value, int]:
        """Those that still have this recipe, each with its first position."""
        alive = ((reference(), position) for position, reference in reversed(self._outputs.items()))
        return {value: position for value, position in alive if value is not None and value.recipe is self}

    def deliver(self, workspace: Workspace, storages: Sequence[Any]) -> None:
        for position, reference in self._outputs.items():
            value = reference()
            if value is not None and value.recipe is self and workspace.wants(value):
                workspace.deliver(value, storages[position], position)

    @abstractmethod
    def replay(self, workspace: Workspace) -> None: ...

    @property
    def sets_global_random_state(self) -> bool:
        return False

    def is_comparable(self, value: Value) -> bool:
        """Whether there is any sense in comparing this output with a replay's."""
        return True

    @property
    def suits_side_stream(self) -> bool:
        return False

    def view_of(self, value: Value) -> Geometry | None:
        """The part of this output that is filled, if that is not all of it."""
        return None

    def seconds_for(self, value: Value) -> float:
        return self.info.seconds

    def can_run_on_worker(self) -> bool:
        """Whether a replay leaves alone all the state that threads share."""
        return not (self.is_opaque or self.sets_global_random_state)
