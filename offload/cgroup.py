"""What the memory controllers of cgroup v1 and v2 still allow this process."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _Layout(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]


# Past `memory.high` a process is throttled to a crawl, which is as bad as a limit.
_V2 = _Layout(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_V1 = _Layout(
    ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_V1_UNLIMITED = 1 << 62


def headroom_bytes(root: Path = Path("/")) -> int | None:
    """The least room under any limit from this process's group upwards, or `None` if there is no limit."""
    rooms = (_room_in(directory, layout) for directory, layout in _groups(root))
    return min((room for room in rooms if room is not None), default=None)


def limit_bytes(root: Path = Path("/")) -> int | None:
    """The lowest of those limits."""
    limits = (_limit_in(directory, layout) for directory, layout in _groups(root))
    return min((limit for limit in limits if limit is not None), default=None)


def _groups(root: Path) -> Iterator[tuple[Path, _Layout]]:
    memberships: dict[_Layout, PurePosixPath] = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            memberships[_V1 if controllers else _V2] = PurePosixPath(group)
    for layout, mounted_group, mount_point in _mounts(root):
        if layout not in memberships:
            continue
        # A container sees its own group at the mount point, but may be told the host's name for it.
        own = memberships[layout]
        below = own.relative_to(mounted_group).parts if own.is_relative_to(mounted_group) else ()
        for depth in range(len(below) + 1):
            yield mount_point.joinpath(*below[:depth]), layout


def _mounts(root: Path) -> Iterator[tuple[_Layout, str, Path]]:
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or not filesystem:
            continue
        if filesystem[0] == "cgroup2":
            layout = _V2
        elif filesystem[0] == "cgroup" and "memory" in filesystem[-1].split(","):
            layout = _V1
        else:
            continue
        yield layout, _unescape(mount[3]), root / _unescape(mount[4]).lstrip("/")


def _limit_in(directory: Path, layout: _Layout) -> int | None:
    limits = [int(text) for name in layout.limits if (text := _read(directory / name).strip()).isdigit()]
    return min((limit for limit in limits if limit < _V1_UNLIMITED), default=None)


def _room_in(directory: Path, layout: _Layout) -> int | None:
    limit = _limit_in(directory, layout)
    if limit is None:
        return None
    usage = _read(directory / layout.usage).strip()
    stat = dict(re.findall(r"^(\w+) (\d+)$", _read(directory / "memory.stat"), re.MULTILINE))
    # The kernel reclaims page cache before it kills anything.
    reclaimable = sum(int(stat.get(name, 0)) for name in layout.page_cache)
    used = max(0, int(usage) - reclaimable) if usage.isdigit() else 0
    return max(0, limit - used)


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match.group(1), 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
