"""Where a spill file can go."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

import psutil

from offload.ranks import local_ranks

StrPath = str | os.PathLike[str]

_RAM_FILESYSTEMS = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"})
_RAM_DEVICES = ("/dev/zram", "/dev/ram")


def check_directory(path: StrPath) -> None:
    """Raise `ValueError` unless a file can be made in `path`."""
    name = os.fspath(path)
    if not os.path.exists(name):
        raise ValueError(f"{name!r} does not exist")
    if not os.path.isdir(name):
        raise ValueError(f"{name!r} is not a directory")
    try:
        # Permission bits do not tell: root ignores them, and some file systems refuse regardless.
        tempfile.TemporaryFile(dir=name).close()
    except OSError as error:
        raise ValueError(f"{name!r} is not writable ({error.strerror})") from None


def is_ram_backed(path: StrPath) -> bool:
    """Whether files in `path` take RAM, so that spilling there saves none."""
    device, file_system = _mount_of(path)
    return file_system in _RAM_FILESYSTEMS or device.startswith(_RAM_DEVICES)


def _mount_of(path: StrPath) -> tuple[str, str]:
    """Its device and its file system, or empty names."""
    resolved = Path(path).resolve()
    try:
        mounts = [m for m in psutil.disk_partitions(all=True) if resolved.is_relative_to(m.mountpoint)]
    except OSError:
        mounts = []
    # Of two mounts on one point, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    return ("", "") if mount is None else (mount.device, mount.fstype)


def default_directory() -> Path:
    """The first of the usual places that is writable and on a real disk, else the temporary directory."""
    candidates = (
        tempfile.gettempdir(),
        "/var/tmp",
        os.path.expanduser("~/.cache"),
        os.path.expanduser("~"),
        ".",
    )
    for candidate in candidates:
        try:
            check_directory(candidate)
        except ValueError:
            continue
        if not is_ram_backed(candidate):
            return Path(candidate).absolute()
    return Path(candidates[0])


def free_bytes(path: StrPath) -> int:
    """This rank's share of the free space in `path`."""
    return shutil.disk_usage(path).free // local_ranks()
