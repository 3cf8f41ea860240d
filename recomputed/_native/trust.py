"""Whether another user could have put a file where it is. To load their library is to run their code."""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

if sys.platform != "win32":
    import grp
    import pwd


def writable_by_others(folder: Path, *files: Path) -> Path | None:
    """The first of `files`, `folder` and the folders above it that another user can change.

    `folder` has to be resolved, and need not exist. Whoever can replace the home directory can run code as
    this user anyway, so nothing above that counts.
    """
    if sys.platform == "win32":
        return None
    home = Path(os.path.expanduser("~")).resolve()
    # In a user namespace, root's files have another owner.
    owners = {0, os.geteuid(), os.stat("/").st_uid}
    for path in (*files, folder, *folder.parents):
        if not path.exists() or (folder.is_relative_to(home) and path in home.parents):
            continue
        status = path.stat()
        is_open = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(path))
        # In /tmp anyone can add a name, but nobody can replace another's.
        is_sticky = status.st_mode & stat.S_ISVTX and path in folder.parents
        if status.st_uid not in owners or (is_open and not is_sticky):
            return path
    return None


def _is_own_group(path: Path) -> bool:
    """Many systems give each user a group of their own, and a umask of 002."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(path.stat().st_gid)
    except KeyError:
        return False
    # With an access list, the group's bits stand for all the users that it names.
    has_list = sys.platform == "linux" and "system.posix_acl_access" in _attributes(path)
    is_alone = (group.gr_gid, group.gr_name) == (user.pw_gid, user.pw_name) and {*group.gr_mem} <= {
        user.pw_name
    }
    return is_alone and not has_list


def _attributes(path: Path) -> list[str]:
    try:
        return os.listxattr(path)
    except OSError:
        return []
