"""What autograd holds in place of a tensor that the scheduler has taken."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch
from torch.utils.checkpoint import CheckpointPolicy

from recomputed import _compat
from recomputed._memory.geometry import Geometry
from recomputed._memory.packed import SavedObject, check_version
from recomputed._memory.values import ABSENT, TrackedStorage
from recomputed._record.ops import Op

if TYPE_CHECKING:
    from recomputed._step.step import Step


@dataclasses.dataclass(frozen=True)
class SavedActivation:
    """What a policy is asked about.

    Attributes:
        op: The op that made it, or `None` for an input or the result of code that is not recorded.
        shape: The shape of the first view of it that autograd saves.
        dtype: The dtype of that view.
        nbytes: The size of its storage, which is what evicting it frees.
    """

    op: _compat.OpOverload | None
    shape: torch.Size
    dtype: torch.dtype
    nbytes: int


Policy = Callable[[SavedActivation], CheckpointPolicy | None]


def ask(policy: Policy, label: object, tensor: torch.Tensor, nbytes: int) -> CheckpointPolicy | None:
    op = label.func if isinstance(label, Op) else None
    answer = policy(SavedActivation(op, tensor.shape, tensor.dtype, nbytes))
    if answer is not None and not isinstance(answer, CheckpointPolicy):
        raise TypeError(f"policy returned {answer!r}. Return a CheckpointPolicy member, or None.")
    return answer


class Taken(Protocol):
    """A `Saved`, or its twin on the native path."""

    def unpack(self) -> torch.Tensor: ...

    def load(self) -> torch.Tensor:
        """Like `unpack`, but it may have been written since."""

    def is_dropped(self) -> bool: ...

    @property
    def successor(self) -> Saved | None:
        """Its object in the residency table, unless the native path still has it."""


class Saved:
    """A view of a storage in the table. The storage is wanted for as long as one of these lives."""

    __slots__ = ("_finalizer", "geometry", "index", "source", "step", "tracked", "version", "witness")

    def __init__(
        self, step: Step, index: int, tracked: TrackedStorage, geometry: Geometry, witness: torch.Tensor
    ) -> None:
        self.step, self.index, self.tracked = step, index, tracked
        self.geometry, self.witness, self.version = geometry, witness, _compat.version_of(witness)
        self.source: SavedObject | None = None
        self._finalizer = step.runtime.when_freed(step.release, (index, tracked))

    @property
    def successor(self) -> Saved:
        return self

    def unpack(self) -> torch.Tensor:
        if _compat.version_of(self.witness) != self.version:
            check_version(self.witness, self.version, self.geometry.shape)
        if self.source is not None and self.source.replacement is not None:
            return self.source.replacement.unpack()
        return self.load()

    def load(self) -> torch.Tensor:
        if torch.is_inference_mode_enabled():
            # Autograd refuses a saved tensor that was made in this mode.
            with torch.inference_mode(False), torch.no_grad():
                return self.step.unpack(self)
        return self.step.unpack(self)

    def is_dropped(self) -> bool:
        value = self.tracked.value
        return value.state is ABSENT and value.parcel is None
