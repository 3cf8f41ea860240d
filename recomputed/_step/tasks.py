"""Says which block the running task belongs to. A task that is started inside a block inherits the answer."""

from __future__ import annotations

import asyncio
import contextvars
import threading
import weakref
from typing import Any

#: Weak, because a task or a region keeps its copy of the context for long after the block.
in_block: contextvars.ContextVar[weakref.ref[Any] | None] = contextvars.ContextVar("block", default=None)


def current_task() -> object:
    loop = asyncio.events._get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def current_owner() -> object:
    """The running task, or else this thread."""
    return current_task() or threading.current_thread()
