"""Lets code in a region know whether it is being replayed, and share objects between the two runs."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable
from types import TracebackType
from typing import Any, TypeVar

_T = TypeVar("_T")

_ids = itertools.count()


class _Resources(dict[Hashable, Any]):
    needs_clearing = True

    def clear_each(self) -> None:
        self.needs_clearing = False
        for resource in list(self.values()):
            if callable(clear := getattr(resource, "clear", None)):
                clear()

    def __del__(self) -> None:
        if self.needs_clearing:
            self.clear_each()


class _Invocation:
    """What the forward and the replays of one call have in common."""

    def __init__(self) -> None:
        self.id = next(_ids)
        #: Made on first use, as a finalizer that runs in backward can swallow a Ctrl-C.
        self.resources: _Resources | None = None
        #: The regions directly inside it, so that a replay that calls them again finds the same ones.
        self.children: list[_Invocation] = []


class RecomputeState:
    """One run of a region: its forward, or one replay."""

    def __init__(self, invocation: _Invocation, is_recomputing: bool) -> None:
        self._invocation = invocation
        self._is_recomputing = is_recomputing
        self._children_seen = 0

    @property
    def is_recomputing(self) -> bool:
        return self._is_recomputing

    @property
    def invocation_id(self) -> int:
        """The same in the forward and in its replays, and different for every other call."""
        return self._invocation.id

    def get_resource(self, key: Hashable, factory: Callable[[], _T]) -> _T:
        """The object that the forward and the replays share under `key`, made on first use.

        Its `clear()`, if it has one, is called after each replay, when the forward raises, and when the
        graph is freed without a replay.
        """
        resources = self._invocation.resources
        if resources is None:
            resources = self._invocation.resources = _Resources()
        resources.needs_clearing = True
        if key not in resources:
            resources[key] = factory()
        return resources[key]  # type: ignore[no-any-return]

    def _next_child(self) -> _Invocation:
        children = self._invocation.children
        if self._children_seen == len(children):
            children.append(_Invocation())
        self._children_seen += 1
        return children[self._children_seen - 1]


_current: contextvars.ContextVar[RecomputeState | None] = contextvars.ContextVar("region", default=None)


def get_recompute_state() -> RecomputeState | None:
    """The state of the innermost running region, or `None` outside any."""
    return _current.get()


def is_recomputing() -> bool:
    """Whether this code runs as part of a region's replay."""
    state = _current.get()
    return state is not None and state.is_recomputing


class _Run(contextlib.AbstractContextManager[None]):
    def __init__(self, invocation: _Invocation, *, is_replay: bool, inside_replay: bool) -> None:
        self._invocation = invocation
        self._is_replay = is_replay
        self._inside_replay = inside_replay
        self._tokens: list[contextvars.Token[RecomputeState | None]] = []

    def __enter__(self) -> None:
        self._tokens.append(
            _current.set(RecomputeState(self._invocation, self._is_replay or self._inside_replay))
        )

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _current.reset(self._tokens.pop())
        # When an outer replay runs this forward again, this region's own replay is still to come.
        resources = self._invocation.resources
        if resources is not None and not self._inside_replay and (self._is_replay or error is not None):
            resources.clear_each()


def create_recompute_contexts() -> tuple[
    contextlib.AbstractContextManager[None], contextlib.AbstractContextManager[None]
]:
    """A `context_fn` that gives any checkpoint, torch's too, `is_recomputing` and `get_recompute_state`."""
    outer = _current.get()
    invocation = _Invocation() if outer is None else outer._next_child()
    inside_replay = is_recomputing()
    return (
        _Run(invocation, is_replay=False, inside_replay=inside_replay),
        _Run(invocation, is_replay=True, inside_replay=inside_replay),
    )
