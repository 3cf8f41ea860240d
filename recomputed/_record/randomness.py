"""Repeats a random op's draw."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.checkpoint import CheckpointError

from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._compat import generators

_T = TypeVar("_T")


class _Turns:
    """Keeps other threads from drawing between a look at a generator and the draw."""

    #: Held by a recorded draw, and by a replay that borrows a generator. Only the first takes `recording`.
    lock, recording = threading.RLock(), threading.RLock()

    @classmethod
    def renew(cls) -> None:
        cls.lock, cls.recording = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Turns.renew)


@contextlib.contextmanager
def letting_replays_draw() -> Iterator[None]:
    """For a kernel that waits for the engine's lock, which such a replay holds. It puts the state back."""
    is_drawing = _Turns.recording._is_owned()  # type: ignore[attr-defined]
    if is_drawing:
        _Turns.lock.release()
    try:
        yield
    finally:
        if is_drawing:
            _Turns.lock.acquire()


class Draw(NamedTuple):
    generator: torch.Generator
    before: torch.Tensor
    after: torch.Tensor

    def repeat_privately(self, run: Callable[[torch.Generator], _T], op: object) -> _T:
        return self._repeat(torch.Generator(self.generator.device), run, op)

    def repeat_in_place(self, run: Callable[[torch.Generator], _T], op: object) -> _T:
        """For an op that takes no generator."""
        with _Turns.lock:
            now = self.generator.get_state()
            try:
                return self._repeat(self.generator, run, op)
            finally:
                generators.set_state(self.generator, now)

    def _repeat(self, generator: torch.Generator, run: Callable[[torch.Generator], _T], op: object) -> _T:
        generators.set_state(generator, self.before)
        result = run(generator)
        with _compat.unobserved():
            if not torch.equal(generator.get_state(), self.after):
                raise CheckpointError(
                    f"{op} cannot be replayed exactly: another thread drew from the same generator while "
                    "it ran. Give that thread a torch.Generator of its own."
                )
        return result


def watch_draw(generator: torch.Generator, run: Callable[[], Any]) -> tuple[Any, Draw]:
    with _Turns.recording, _Turns.lock:
        before = generator.get_state()
        try:
            result = run()
        except RuntimeError as error:
            if is_out_of_memory(error):
                generators.set_state(generator, before)
            raise
        return result, Draw(generator, before, generator.get_state())
