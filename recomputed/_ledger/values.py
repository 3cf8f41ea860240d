"""The things that the ledger keeps books on.

    saved tensor --> Cell --> Value --> Recipe --> Value --> ...

A `Cell` is one storage of the user's program, and a `Value` is its content between two writes. Saved tensors
point at the cell, so they follow a write as they do in plain autograd. Recipes point at the value, so they
do not.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch.utils.checkpoint import CheckpointPolicy

from offload import Device, Parcel, Transfer
from recomputed import _torch
from recomputed._plan.trace import Action

if TYPE_CHECKING:
    from recomputed._ledger.streams import Fence


class State(enum.IntEnum):
    #: Not on the device. It may be in a tier, or have a recipe.
    ABSENT = enum.auto()
    #: The program can still reach the storage: evicting it would free nothing, and it may yet be written.
    SHARED = enum.auto()
    #: The ledger owns the storage, and counts it. So too in the next two states.
    HELD = enum.auto()
    LEAVING = enum.auto()
    ARRIVING = enum.auto()
    #: A weight that recipes read in place.
    PARAMETER = enum.auto()


ABSENT, SHARED, HELD, LEAVING, ARRIVING, PARAMETER = State

_TRANSITIONS = {
    ABSENT: (SHARED, HELD, ARRIVING, PARAMETER),
    SHARED: (ABSENT, HELD),
    HELD: (ABSENT, LEAVING),
    LEAVING: (ABSENT, HELD),
    ARRIVING: (ABSENT, HELD),
    PARAMETER: (ABSENT,),
}


class Geometry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        # Layers repeat, and each object that lives through a step brings a full garbage collection nearer.
        fields = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        geometry = _geometries.get(fields)
        if geometry is None:
            if len(_geometries) > _MOST_GEOMETRIES:
                _geometries.clear()
            # torch parses a plain tuple faster than its own `Size`.
            geometry = _geometries[fields] = Geometry._make(fields)._replace(shape=tuple(tensor.shape))
        return geometry

    @staticmethod
    def of_bytes(nbytes: int, offset: int = 0) -> Geometry:
        return Geometry(torch.uint8, (nbytes,), (1,), offset)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        dtype, shape, stride, offset = self
        return _empty(dtype, storage.device).data.set_(storage, offset, shape, stride)

    def byte_range(self) -> tuple[int, int]:
        size = self.dtype.itemsize
        if 0 in self.shape:
            return self.offset * size, self.offset * size
        last = sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))
        return self.offset * size, (self.offset + last + 1) * size


_geometries: dict[tuple[object, ...], Geometry] = {}
_MOST_GEOMETRIES = 4096


# A step makes a note and a value for every op, and Python reads slots fastest.
@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Note:
    """What is left of a value when its step is over, for the planner and the report. See `TracedValue`."""

    index: int
    label: object
    nbytes: int
    first_use: int | None = None
    last_use: int | None = None
    held_from: int | None = None
    saved_from: int | None = None
    saved_last: int = 0
    #: The number of autograd's next node, when it was first saved.
    node: int = 0
    saved_until: int | None = None
    #: The index of the note that stands for its recipe. That note has `seconds` and `inputs`.
    maker: int | None = None
    seconds: float = 0.0
    inputs: tuple[int, ...] = ()
    stopwatch: Any = None
    timed: bool = False
    #: `None` for as long as the program holds it too.
    fate: Action | None = None
    #: What went to a tier, where that is less than the whole storage.
    sent_bytes: int | None = None
    outlived_forward: bool = False
    #: A cast of a parameter, which autocast's cache may hold on to.
    is_weight_copy: bool = False
    module: str = ""
    scope: str | None = None


@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Value:
    note: Note
    nbytes: int
    recipe: Recipe | None = None
    state: State = ABSENT
    storage: torch.UntypedStorage | None = None
    parcel: Parcel | None = None
    transfer: Transfer | None = None
    #: Set only while it is saved or shared, because the cell points back.
    cell: Cell | None = None
    policy: CheckpointPolicy | None = None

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
    #: Work in progress that needs it on the device now.
    locks: int = 0
    #: Work in progress that will need it shortly.
    awaited: int = 0
    listed: bool = False

    #: How many recipes read it.
    uses: int = 0
    #: Whether it descends, through unsaved values only, from an unsaved value that was read twice.
    on_trunk: bool = False

    #: Side-stream work that writes it, and that reads it.
    written_by: Fence | None = None
    read_by: Fence | None = None
    made_on_side: bool = False

    #: For a parameter: the tensor, and the version that recipes expect of it.
    parameter: tuple[torch.Tensor, int] | None = None

    @staticmethod
    def of(note: Note, recipe: Recipe | None = None) -> Value:
        return Value(note, note.nbytes, recipe)

    def move_to(self, state: State) -> None:
        if state not in _TRANSITIONS[self.state]:
            raise AssertionError(f"{self.note.label} cannot go from {self.state.name} to {state.name}")
        self.state = state

    @property
    def on_hand(self) -> bool:
        """Whether its bytes are safe with us, on the device or in a tier."""
        return self.state > SHARED or self.parcel is not None


class Snapshot(NamedTuple):
    """A private copy of a range of a cell's bytes."""

    value: Value
    start: int
    stop: int
    epoch: int


class Cell:
    __slots__ = ("gathered", "geometry", "snapshot", "storage", "value", "version", "witness")

    def __init__(self, storage: torch.UntypedStorage, value: Value, version: int) -> None:
        self.storage = weakref.ref(storage)
        self.value = value
        self.version = version
        self.snapshot: Snapshot | None = None
        #: An empty tensor that follows the storage's version counter.
        self.witness: torch.Tensor | None = None
        #: The geometry of its saved tensors, if they all have the same.
        self.geometry: Geometry | None = None
        #: A weight that is freed and gathered again between uses.
        self.gathered = False


class Bench(Protocol):
    """Where a replay gets its inputs and leaves its outputs."""

    device: Device

    def read(self, value: Value) -> torch.UntypedStorage: ...

    def take(self, value: Value) -> torch.UntypedStorage:
        """The bytes of `value`, in a storage that the replay may write."""

    def wants(self, value: Value) -> bool: ...

    def deliver(self, value: Value, storage: torch.UntypedStorage) -> None: ...


class Recipe(ABC):
    """A way to make values again from other values."""

    #: Each once.
    inputs: tuple[Value, ...]
    #: Its `index` orders it after its inputs' recipes and before its outputs' readers.
    note: Note
    #: What a replay allocates at once.
    nbytes: int
    #: Whether it runs the user's code.
    is_region = False
    sets_global_random_state = False

    @abstractmethod
    def replay(self, bench: Bench) -> None: ...

    def seconds_for(self, value: Value) -> float:
        return self.note.seconds

    def can_run_on_worker(self) -> bool:
        """Whether a replay leaves alone all the state that threads share."""
        return not self.sets_global_random_state

    def site(self) -> object:
        """What recipes from the same place in the program have in common."""
        return None


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False), _torch.unobserved(), _torch.no_function_modes():
        return torch.empty(0, dtype=dtype, device=device)


def make_witness(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares the version counter of `tensor`, and none of its memory. Call it unobserved."""
    witness = tensor.detach()
    witness.data = _empty(tensor.dtype, tensor.device)
    return witness


def copy_bytes(device: Device, source: torch.UntypedStorage, start: int, stop: int) -> torch.UntypedStorage:
    view = Geometry.of_bytes(stop - start, start).on(source)
    return device.launch(torch.ops.aten.clone.default, (view,), {}).untyped_storage()  # type: ignore[no-any-return]
