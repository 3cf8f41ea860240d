"""What a run measured, as plain data that can be saved and drawn again."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path


class Family(StrEnum):
    PLAIN = "plain"
    CHECKPOINT = "torch checkpoint, k layers"
    SELECTIVE = "torch selective checkpoint, and mixes"
    COMPILE = "torch.compile (over its own baseline)"
    OWN_CHECKPOINT = "recomputed.checkpoint"
    SCHEDULER = "scheduler, no disk"
    SCHEDULER_WITH_DISK = "scheduler with disk"


#: Compiled code is left out: its times are relative to another baseline.
EAGER_PEERS = (Family.PLAIN, Family.CHECKPOINT, Family.SELECTIVE)


@dataclass(frozen=True)
class Point:
    name: str
    family: Family
    peak_mib: float
    step_seconds: float
    #: The median ratio to the baseline's step of the same round.
    time: float
    identical: bool
    #: Kept, recomputed and offloaded, for a scheduler.
    choices_mib: list[float] | None = None


@dataclass(frozen=True)
class Frontier:
    """One workload's results."""

    hardware: str
    tiny: bool
    rounds: int
    control: float
    points: list[Point]
    #: Why each of the other methods has no point.
    failures: dict[str, str]
    #: Paired ratio of `recomputed.checkpoint` to torch's, if both ran.
    own_checkpoint_time: float | None = None
    #: The time of a plain step beside the disk's traffic, with no scheduler, by name.
    floors: dict[str, float] = field(default_factory=dict)

    def point(self, name: str) -> Point | None:
        return next((point for point in self.points if point.name == name), None)

    def best_peer(self, peak_mib: float) -> Point:
        """The fastest peer that needs no more than `peak_mib`, or the leanest one if they all do."""
        peers = [point for point in self.points if point.family in EAGER_PEERS]
        fitting = [peer for peer in peers if peer.peak_mib <= peak_mib]
        if fitting:
            return min(fitting, key=lambda peer: peer.time)
        return min(peers, key=lambda peer: peer.peak_mib)


def save(frontiers: Mapping[str, Frontier], path: Path) -> None:
    data = {workload: asdict(frontier) for workload, frontier in frontiers.items()}
    path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> dict[str, Frontier]:
    """Raises `ValueError` if the file is not one that `save` wrote."""
    try:
        frontiers = {}
        for workload, fields in json.loads(path.read_bytes()).items():
            points = [Point(**{**point, "family": Family(point["family"])}) for point in fields["points"]]
            frontiers[workload] = Frontier(**{**fields, "points": points})
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"cannot read saved results from {path}: {error}") from error
    return frontiers
