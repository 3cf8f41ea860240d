"""The limits that the user sets."""

from __future__ import annotations

import dataclasses
import os

from offload import directory
from recomputed._budget import slips
from recomputed._budget.sizes import parse_rate, parse_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """Limits for one training step.

    A size is a number of bytes, text such as `"8GiB"`, or a share such as `"80%"` of what this process can
    have. After construction a field holds bytes, or the share as text.

    Attributes:
        total: The process's whole peak on the compute device: reserved bytes on CUDA, resident set on CPU.
            `"90%"` when `activations` is not given either.
        activations: What the scheduler holds on the compute device. Weights and buffers are not counted.
        host: Pinned host memory, for an accelerator. By default, half of the RAM available to this rank.
        disk: The spill file. Off by default, because it wears an SSD.
        disk_dir: Where the spill file goes. By default, a temporary directory that is not RAM-backed.
        disk_bandwidth: Bytes a second, each way, such as `"200MB/s"`. By default, as fast as the disk goes.
    """

    total: int | str | None = None
    activations: int | str | None = None
    host: int | str | None = None
    disk: int | str = 0
    disk_dir: str | os.PathLike[str] | None = None
    disk_bandwidth: int | str | None = None

    def __post_init__(self) -> None:
        given = dict(vars(self))
        if self.total is None and self.activations is None:
            self._set("total", "90%")
        self._set("disk", parse_size("disk", 0 if self.disk is None else self.disk))
        for field in ("total", "activations", "host"):
            if given[field] is not None:
                self._set(field, parse_size(field, given[field]))
        if self.total == 0:
            raise ValueError("total=0 leaves no room for the process itself. Write a size such as '8GiB'.")
        if self.disk_bandwidth is not None:
            self._set("disk_bandwidth", parse_rate("disk_bandwidth", self.disk_bandwidth))
        if self.disk_dir is not None:
            self._set("disk_dir", _checked_directory(self.disk_dir))
        slips.warn_about(given, vars(self))

    def _set(self, field: str, value: object) -> None:
        object.__setattr__(self, field, value)


def _checked_directory(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"disk_dir={given!r} is not a path. Give the path of a directory.")
    path: str = os.path.abspath(os.path.expanduser(given))
    try:
        directory.check_directory(path)
    except ValueError as error:
        raise ValueError(f"disk_dir: {error}") from None
    return path
