"""Makes room for an op that has run out of memory where no recorder sees it. `retry.h` tries it again."""

from __future__ import annotations

import functools

from recomputed import _compat
from recomputed._native import build, uses
from recomputed._step import pressure

#: Under this, autograd's threads inherit the block that their backward belongs to.
BLOCK_KEY = "recomputed.block"


@functools.cache
def retry_unrecorded_ops() -> None:
    build.load().retry_ops(_make_room)


@_compat.never_compiled
def _make_room(name: str, overload: str, error: BaseException) -> bool:
    """One of torch's ops has raised. Return whether to try it again."""
    if not pressure.can_be_tried_again(name, overload, error):
        return False
    block = _compat.get_inherited(BLOCK_KEY)
    step = block and block.step
    can_evict = step and step.is_valid and not step.engine.is_working
    return bool(can_evict and pressure.back_off(step.runtime, pressure.relieve)) or uses.relieve()
