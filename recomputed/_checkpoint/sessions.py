"""Sessions own the results of replays, and say for how long they are kept.

Every unpack has one: the user's, a `GraphExecGroup`'s, or else one that lasts for the backward call.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Protocol, TypeVar

import torch.utils.checkpoint
from torch.utils.checkpoint import CheckpointError

from recomputed import _compat

_Id = TypeVar("_Id", bound=Hashable)

SESSION_KEY = "recomputed.session"


class Member(Protocol):
    """A region, or a job in a scheduler's queue."""

    sessions: set[Session]

    def forget(self, session: Session) -> None: ...


class Replayable(Member, Protocol):
    def replay_into(self, session: Session) -> None: ...


class Session:
    def __init__(self, session_id: Hashable = None) -> None:
        #: `None` for one that the user did not ask for.
        self.id = session_id
        self.open_contexts = 0
        # Not a `WeakSet`, whose callbacks would be the first Python code to run after a kernel of backward,
        # and would swallow a Ctrl-C that came during it.
        self._regions: list[weakref.ref[Member]] = []
        self._prune_at = 64

    @property
    def regions(self) -> list[Member]:
        return [region for reference in self._regions if (region := reference()) is not None]

    def join(self, region: Member) -> None:
        with _lock:
            self.check_rivals(region)
            if self not in region.sessions:
                region.sessions.add(self)
                self._regions.append(weakref.ref(region))
            if len(self._regions) > self._prune_at:
                self._regions = [weakref.ref(region) for region in self.regions]
                self._prune_at = 2 * len(self._regions) + 64

    def check_rivals(self, region: Member) -> None:
        for other in region.sessions if self.open_contexts else ():
            if other is not self and other.open_contexts:
                raise CheckpointError(
                    f"Sessions {other.id!r} and {self.id!r} are active on one region at the same time. "
                    "Leave one session's context before the other uses that region."
                )

    def clear(self) -> None:
        with _lock:
            regions, self._regions = self.regions, []
            for region in regions:
                region.sessions.discard(self)
        for region in regions:
            region.forget(self)


class Active:
    """One use of a session: a context, a backward call, an unpack or an early replay."""

    def __init__(self, session: Session, retains: bool) -> None:
        self.session = session
        self.retains = retains
        self.is_over = False

    def end(self) -> None:
        """As a backward's callback, this bound method is also what keeps the use alive until then."""
        self.session.clear()


_lock = threading.RLock()
# A session lives for as long as it is open or has a region, so an id that is never cleared leaks nothing.
_named: weakref.WeakValueDictionary[Hashable, Session] = weakref.WeakValueDictionary()
_by_backward: weakref.WeakValueDictionary[int, Active] = weakref.WeakValueDictionary()
_by_group: weakref.WeakKeyDictionary[object, Session] = weakref.WeakKeyDictionary()

_active: contextvars.ContextVar[Active | None] = contextvars.ContextVar("session", default=None)
_collectors: contextvars.ContextVar[tuple[list[RecomputeHandle], ...]] = contextvars.ContextVar(
    "collectors", default=()
)


class _Open(threading.local):
    """The contexts open on this thread, one for each task at most."""

    #: Spares a program with no sessions a look-up at every unpack.
    ever = False

    def __init__(self) -> None:
        self.contexts: list[Active] = []


_open = _Open()


def explicit_session() -> Active | None:
    active = _active.get()
    if active is None and _Open.ever:
        # Context variables do not reach autograd's own threads.
        inherited = _compat.get_inherited(SESSION_KEY)
        if inherited is not None and inherited[0] != threading.get_ident():
            active = inherited[1]
    # A task that was started inside a context has a copy of the variable, which outlives the context.
    return None if active is None or active.is_over else active


def session_for_other_threads() -> tuple[int, Active] | None:
    active = explicit_session()
    return None if active is None else (threading.get_ident(), active)


def session_for_unpack() -> Active | None:
    """`None` for a saved tensor that is read outside any backward, session or group."""
    active, group = explicit_session(), _compat.graph_exec_group()
    if active is not None:
        return active if group is None else Active(active.session, True)
    if group is not None:
        with _lock:
            session = _by_group.get(group)
            if session is None:
                session = _by_group[group] = Session()
                weakref.finalize(group, session.clear).atexit = False  # type: ignore[misc]
        return Active(session, True)
    backward_id = _compat.backward_id()
    if backward_id == -1:
        return None
    active = _by_backward.get(backward_id)
    if active is None:
        active = _by_backward[backward_id] = Active(Session(), False)
        _compat.call_after_backward(active.end)
    return active


def begin_replay_context(active: Active | None) -> None:
    """Call it in a throwaway copy of the context. Regions made by a replay are nobody's to collect."""
    _active.set(active)
    _collectors.set(())


@contextlib.contextmanager
def activated(active: Active) -> Iterator[None]:
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)


class GraphExecGroup(torch.utils.checkpoint.GraphExecGroup):
    """Backward calls inside this context share one replay of each region, and may share tensors.

    It can be entered again. The results last until the group, or their graph, is freed.
    """


class RecomputeHandle:
    """Stands for one checkpoint region. It keeps nothing of the region alive."""

    def __init__(self, region: Replayable) -> None:
        self._region = weakref.ref(region)


def reserve_handle(region: Replayable) -> contextlib.AbstractContextManager[None]:
    """Collect `region` in the order in which it began, unless its forward raises."""
    collectors = _collectors.get()
    return _collecting(RecomputeHandle(region), collectors) if collectors else contextlib.nullcontext()


@contextlib.contextmanager
def _collecting(handle: RecomputeHandle, collectors: tuple[list[RecomputeHandle], ...]) -> Iterator[None]:
    for handles in collectors:
        handles.append(handle)
    try:
        yield
    except BaseException:
        for handles in collectors:
            del handles[handles.index(handle) :]
        raise


@contextlib.contextmanager
def recompute_handle_collector_ctx() -> Iterator[list[RecomputeHandle]]:
    """Yield a list that gets a handle for each region run inside, in forward order."""
    handles: list[RecomputeHandle] = []
    token = _collectors.set((*_collectors.get(), handles))
    try:
        yield handles
    finally:
        _collectors.reset(token)


def recompute_handle(handle: RecomputeHandle, session_id: Hashable) -> None:
    """Replay a region now, and keep the results in a session. If it already has them, do nothing."""
    if not isinstance(handle, RecomputeHandle):
        raise ValueError(f"{handle!r} is not a handle. Get one from recompute_handle_collector_ctx().")
    session, region = session_for_replay(session_id, "recompute_handle"), handle._region()
    if region is not None:
        session.join(region)
        region.replay_into(session)


def session_for_replay(session_id: Hashable, call: str) -> Session:
    session, active = _session_named(session_id), explicit_session()
    if active is not None and active.session.id is not None and active.session is not session:
        raise CheckpointError(
            f"{call}() was called for session {session_id!r} inside the context of session "
            f"{active.session.id!r}. Call it outside that context."
        )
    return session


def recompute_session_ctx(
    session_id: _Id, retain_on_unpack: bool = False
) -> contextlib.AbstractContextManager[_Id]:
    """Have backward use a session's results, and add to them. Yields `session_id`.

    With `retain_on_unpack` a tensor stays after it is used, for a later backward. Without, it is released.
    """
    if not isinstance(retain_on_unpack, bool):
        raise ValueError(f"retain_on_unpack must be True or False, not {retain_on_unpack!r}.")
    _check_id(session_id)
    return _session_context(session_id, retain_on_unpack)


@contextlib.contextmanager
def _session_context(session_id: _Id, retains: bool) -> Iterator[_Id]:
    outer = explicit_session()
    if outer is not None and outer.session.id is not None:
        raise CheckpointError(
            f"The context of session {session_id!r} was entered inside that of session "
            f"{outer.session.id!r}. Session contexts do not nest: leave the first one before."
        )
    active = Active(_session_named(session_id), retains)
    with _lock:
        active.session.open_contexts += 1
    _Open.ever = True
    _open.contexts.append(active)
    try:
        with _lock:
            for region in active.session.regions:
                active.session.check_rivals(region)
        _publish()
        with activated(active):
            yield session_id
    finally:
        active.is_over = True
        _open.contexts.remove(active)
        _publish()
        with _lock:
            active.session.open_contexts -= 1


def _publish() -> None:
    contexts = _open.contexts
    _compat.set_inherited(SESSION_KEY, (threading.get_ident(), contexts[-1]) if contexts else None)


def clear_recompute_session(session_id: Hashable) -> None:
    """Free all that a session holds. An unknown or empty session is left as it is."""
    _session_named(session_id).clear()


def _session_named(session_id: Hashable) -> Session:
    _check_id(session_id)
    with _lock:
        return _named.setdefault(session_id, Session(session_id))


def _check_id(session_id: object) -> None:
    try:
        hash(session_id)
    except TypeError:
        raise ValueError(f"session_id={session_id!r} is not hashable. Use a string, int or tuple.") from None
    if session_id is None:
        raise ValueError("session_id cannot be None. Use a string, int or tuple.")
