"""Puts off Python's signal handlers, so that one that saves a checkpoint never sees half of an update.

A fused optimizer's step is one kernel, and Python runs no handler inside a kernel. Split, it is many.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from offload import libc

_Handler = Callable[[int, FrameType | None], object]
_SIGACTION_BYTES = 256
_NUMBERS = sorted(signal.valid_signals())
_is_put_off = False


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    if _is_put_off or threading.current_thread() is not threading.main_thread():
        yield
        return
    found = zip(_NUMBERS, map(signal.getsignal, _NUMBERS), strict=True)
    handlers: dict[int, _Handler] = {number: each for number, each in found if callable(each)}
    caught: dict[int, FrameType | None] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(_handle, caught, handlers)
        for number, handler in handlers.items():
            stack.callback(_set_handler, number, handler)
            _set_handler(number, caught.__setitem__)
        stack.callback(_note, False)
        _note(True)
        yield


def _note(is_put_off: bool) -> None:
    global _is_put_off
    _is_put_off = is_put_off


def _set_handler(number: int, handler: _Handler) -> None:
    """`signal.signal` would also undo `siginterrupt`, and drop a handler in C such as `faulthandler`'s."""
    if sys.platform != "linux":
        signal.signal(number, handler)
        return
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    libc.call("sigaction", number, 0, ctypes.addressof(action))
    signal.signal(number, handler)
    libc.call("sigaction", number, ctypes.addressof(action), 0)


def _handle(caught: dict[int, FrameType | None], handlers: dict[int, _Handler]) -> None:
    """Each runs, even if one raises. They are not raised again, as an asyncio loop has heard of them."""
    with contextlib.ExitStack() as stack:
        for number, frame in reversed(caught.items()):
            stack.callback(handlers[number], number, frame)
