"""Budgets that are valid, but that nobody would mean."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from offload import directory
from offload.host_memory import installed_bytes
from recomputed._budget.sizes import format_apart
from recomputed._errors import warn_at_caller

#: Below this, a plain number was meant in a larger unit.
_LEAST = {"total": 2**20, "activations": 100, "host": 2**16, "disk": 2**16, "disk_bandwidth": 2**16}
# NVIDIA's, AMD's and WSL's. Asking torch whether there is a GPU can start the driver, and break a later fork.
_GPU_DRIVERS = ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"]
_MORE_THAN_ANY_GPU_BYTES = 2**40


def warn_about(given: Mapping[str, Any], parsed: Mapping[str, Any]) -> None:
    """Both hold the fields of a `MemoryBudget`: as the user wrote them, and as they were read."""
    for message in (*_size_slips(given, parsed), *_disk_slips(given, parsed)):
        warn_at_caller(message, UserWarning)


def _size_slips(given: Mapping[str, Any], parsed: Mapping[str, Any]) -> Iterator[str]:
    for field, least in _LEAST.items():
        value, written = parsed[field], f"{field}={given[field]!r}"
        if not isinstance(value, int) or not value:
            continue
        if value < least and not isinstance(given[field], str):
            unit, larger = "bytes", "GiB" if value < 1000 else "MiB"
            if field == "disk_bandwidth":
                unit, larger = "bytes a second", "MB/s"
            yield f"{written} means {value} {unit}. Write the unit, as in '{value}{larger}'."
        elif field in ("total", "host"):
            most = max(installed_bytes(), _most_gpu_bytes() if field == "total" else 0)
            if value > most:
                size, limit = format_apart(value, most)
                yield (
                    f"{written} is {size}, but at most {limit} can be had here, so memory would run out "
                    "before the limit is reached. Write a smaller size, or a share such as '80%'."
                )


def _disk_slips(given: Mapping[str, Any], parsed: Mapping[str, Any]) -> Iterator[str]:
    if not parsed["disk"]:
        for field in ("disk_dir", "disk_bandwidth"):
            if given[field] is not None:
                yield (
                    f"{field}={given[field]!r} has no effect, because disk is 0 bytes, which is off. "
                    "Give the spill file a size, such as disk='50GiB'."
                )
        return
    path = parsed["disk_dir"] or os.fspath(directory.default_directory())
    if given["disk_dir"] == "":
        yield (
            f"disk_dir='' is empty, so the spill file goes to the working directory, {path!r}. "
            "Name a directory, or pass None for the default."
        )
    if directory.is_ram_backed(path):
        yield (
            f"disk_dir {path!r} is RAM-backed, so spilling to it saves no memory. "
            "Set disk_dir to a directory on a disk."
        )


def _most_gpu_bytes() -> int:
    if torch.cuda.is_initialized():
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return max((gpu.total_memory for gpu in gpus), default=0)
    has_driver = not os.path.isdir("/dev") or any(map(os.path.exists, _GPU_DRIVERS))
    return _MORE_THAN_ANY_GPU_BYTES if torch.backends.cuda.is_built() and has_driver else 0
