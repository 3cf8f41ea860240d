"""Gives a replay the dropout masks that cuDNN's recurrent nets had in the forward.

They come from a buffer that torch hides, and that each call moves on (see `_compat/generators.py`). It shows
only as an argument of the op. So a region that calls such a net watches its ops from then on:

    forward   copy the buffer   rnn(buffer)   rnn(buffer)
    replay                      rnn(copy)     rnn(copy)       the buffer stays where the program left it
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat
from recomputed._compat import generators
from recomputed._record.ops import describe


class _Run(NamedTuple):
    """One call of a net."""

    #: The buffer as the first call that used it found it. Later calls share this object.
    start: torch.Tensor
    #: The forward may have drawn a seed for the buffer just before, and the replay does not.
    random_state: torch.Tensor


class RecurrentDropout:
    def __init__(self, *, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._runs: list[_Run] = []
        self._noting: _Noting | None = None
        self.obstacle: CheckpointError | None = None

    def before_call(self, module: torch.nn.RNNBase) -> None:
        if self._is_wanted and module.dropout and module.training:
            self._noting = self._noting or _Noting(self._runs)
            if self._noting not in (modes := _compat.dispatch_modes()):
                # At the bottom, because the program leaves its own modes from the top.
                _compat.set_dispatch_modes([self._noting, *modes])

    def note_saved(self, tensor: torch.Tensor) -> None:
        if not self._is_wanted or not generators.is_from_rnn_with_dropout(tensor):
            return
        if self._noting not in _compat.dispatch_modes():
            self.obstacle = CheckpointError(
                "A checkpoint region ran one of cuDNN's recurrent nets with dropout, and did not call it as "
                "a module, so its replay would get other masks. Write rnn(x), not rnn.forward(x)."
            )

    def end_forward(self) -> None:
        if self._noting is not None:
            _leave(self._noting)
            self._noting = None

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        if not self._runs:
            yield
            return
        mode = _Repeating(self._runs)
        try:
            # On top, so that it also counts the calls that a selective context answers from its cache.
            _compat.set_dispatch_modes([*_compat.dispatch_modes(), mode])
            yield
        finally:
            _leave(mode)
            for generator in mode.reseeded:
                generators.ask_for_rnn_reseed(generator)


class _OnRuns(_compat.DispatchMode):
    """Passes on every op, and has `buffer_for` choose the buffer of those that draw masks."""

    def __init__(self) -> None:
        super().__init__()
        self.reseeded: list[torch.Generator] = []

    def buffer_for(self, given: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        _compat.resolve_lazy_bits()
        op, kwargs = describe(func), kwargs or {}
        argument: Callable[[str], Any] = functools.partial(op.argument, args=args, kwargs=kwargs)
        if func is generators.RUN_RNN and argument("dropout") and argument("train"):
            position = op.positions["dropout_state"]
            with _compat.unobserved():
                args = (*args[:position], self.buffer_for(args[position]), *args[position + 1 :])
        result = op.call(*args, **kwargs)
        if func is generators.SEED_RNN:
            self.reseeded.append(_generator_for(result))
        return result


class _Noting(_OnRuns):
    def __init__(self, runs: list[_Run]) -> None:
        super().__init__()
        self._runs = runs
        self._starts: dict[torch.UntypedStorage, torch.Tensor] = {}

    def buffer_for(self, given: torch.Tensor) -> torch.Tensor:
        storage = given.untyped_storage()
        if storage not in self._starts:
            self._starts[storage] = given.clone()
        self._runs.append(_Run(self._starts[storage], _generator_for(given).get_state()))
        return given


class _Repeating(_OnRuns):
    def __init__(self, runs: list[_Run]) -> None:
        super().__init__()
        self._runs = iter(runs)
        self._buffers: dict[int, torch.Tensor] = {}

    def buffer_for(self, given: torch.Tensor) -> torch.Tensor:
        run = next(self._runs, None)
        if run is None:
            raise CheckpointError(
                "The replay of a checkpoint region calls a recurrent net more often than the forward did. "
                "Make the function do the same both times."
            )
        if id(run.start) not in self._buffers:
            self._buffers[id(run.start)] = run.start.clone()
        generators.set_state(_generator_for(given), run.random_state)
        return self._buffers[id(run.start)]


def _generator_for(buffer: torch.Tensor) -> torch.Generator:
    return torch.cuda.default_generators[buffer.get_device()]


def _leave(mode: _OnRuns) -> None:
    _compat.set_dispatch_modes([each for each in _compat.dispatch_modes() if each is not mode])
