"""Remembers what past steps did, and has the plan ready for a step that does the same."""

from __future__ import annotations

import logging
import math
import time

from recomputed._ledger.values import Note
from recomputed._plan.planner import make_plan
from recomputed._plan.trace import MOST_CACHED_SHARE, Action, Link, Plan, Trace, TracedOp, TracedValue
from recomputed._record.costs import REPLAY_SECONDS

_log = logging.getLogger("recomputed")

# The first step's times include warm-up, so an op's cost is the least of a few.
_TIMED_STEPS = 3
_MOST_PATTERNS = 4
_MOST_PLANS = 32
_MOST_NOTES = 1_000_000
# Limits and sizes that drift are rounded to steps of this ratio, so that a plan can be used again.
_GRAIN = 1.04
_BACKWARD_RATIO = 2
_BRIEF_TICKS = 4
_STRETCH = 1.25
# Beyond this share of a step spent waiting, the link is trusted with less.
_STALL_SHARE = 0.02
_TRUST_STEP = 0.8
_LEAST_TRUST = 0.2


class Pattern:
    """One sequence of ops, as first seen, and what has been learned about it since."""

    def __init__(self, notes: list[Note], ticks: int) -> None:
        self.notes = notes
        self.ticks = ticks
        cached = [note for note in notes if was_cached(note)]
        self.cached_bytes = sum(note.nbytes for note in cached)
        #: The part of that which the cache let go of before backward.
        self.released_bytes = sum(note.nbytes for note in cached if note.held_from is not None)
        self.timed_steps = 0
        self.next: Pattern | None = None
        self.link_trust = 1.0
        self._link: Link | None = None
        self._trace: Trace | None = None
        self._plans: dict[int, Plan] = {}
        #: By limit, what a plan that trusts the link with less would add to the step.
        self._caution_seconds: dict[int, float] = {}

    def matches(self, notes: list[Note], ticks: int) -> bool:
        return (
            ticks == self.ticks
            and len(notes) == len(self.notes)
            and all(a.label is b.label for a, b in zip(notes, self.notes, strict=True))
        )

    def take_times(self, notes: list[Note]) -> None:
        for own, note in zip(self.notes, notes, strict=True):
            stopwatch, note.stopwatch = note.stopwatch, None
            seconds = None if stopwatch is None else stopwatch.seconds()
            if seconds is not None:
                seconds = seconds * (own.nbytes or 1) / (note.nbytes or 1) + REPLAY_SECONDS
                own.seconds = min(own.seconds, seconds) if own.timed else seconds
                own.timed = True
        self.timed_steps += 1
        self._forget_plans()

    def take_stalls(self, limit_bytes: int, stall_seconds: float) -> None:
        """Trust the link with less, if a plan that does so fits, and costs less than the waiting did."""
        trace, link, plan = self._trace, self._link, self._plans.get(limit_bytes)
        if trace is None or link is None or plan is None or self.link_trust <= _LEAST_TRUST:
            return
        if stall_seconds <= _STALL_SHARE * trace.seconds_at[-1]:
            return
        if limit_bytes not in self._caution_seconds:
            other = _logged_plan(trace, limit_bytes, _slowed(link, _TRUST_STEP))
            fits = other.peak_bytes <= max(limit_bytes, plan.peak_bytes)
            self._caution_seconds[limit_bytes] = (
                other.extra_seconds - plan.extra_seconds if fits else math.inf
            )
        if self._caution_seconds[limit_bytes] < stall_seconds:
            self.link_trust *= _TRUST_STEP
            self._forget_plans()

    def _forget_plans(self) -> None:
        self._trace = self._link = None
        self._plans.clear()
        self._caution_seconds.clear()

    def plan(self, limit_bytes: int, link: Link | None) -> Plan:
        if self._trace is None:
            self._trace = make_trace(self.notes, self.ticks)
            self._link = link and _slowed(link, self.link_trust)
        plan = self._plans.get(limit_bytes)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[limit_bytes] = _logged_plan(self._trace, limit_bytes, self._link)
        return plan


def _slowed(link: Link, share: float) -> Link:
    return link._replace(bytes_per_second=link.bytes_per_second * share)


def _logged_plan(trace: Trace, limit_bytes: int, link: Link | None) -> Plan:
    start = time.perf_counter()
    plan = make_plan(trace, limit_bytes, link)
    _log.debug(
        "planned %d values in %.3f s: peak %d bytes, %.3f s extra",
        *(len(plan.actions), time.perf_counter() - start, plan.peak_bytes, plan.extra_seconds),
    )
    return plan


class Follower:
    """Takes a running step's notes, and checks them against the pattern that it was expected to repeat."""

    def __init__(
        self, pattern: Pattern | None, *, timing: bool, limit_bytes: int, drifts: bool, link: Link | None
    ) -> None:
        self.notes: list[Note] = []
        #: `None` from the first note that differs.
        self.pattern = pattern
        self.timing = timing
        #: Whether the plan needs more than the limit, so that its drops may not fit when they come back.
        self.is_tight = False
        self.predicted_peak_bytes: int | None = None
        #: The limit that the plan in use was made for.
        self.planned_bytes = 0
        self._expected = pattern.notes if pattern else []
        self._limit_bytes = limit_bytes
        self._drifts = drifts
        self._link = link
        self._count = 0
        self._actions: tuple[Action, ...] | None = None
        self._scale = 0.0
        self._sizes_changed = True
        self._changed_bytes = self._bytes_they_had = 0

    def add(self, label: object, nbytes: int) -> Note:
        index = self._count
        self._count += 1
        note = Note(index, label, nbytes)
        if index < _MOST_NOTES:
            self.notes.append(note)
        if self.pattern is not None:
            expected = self._expected[index] if index < len(self._expected) else None
            if expected is None or expected.label is not label:
                self.lose_track()
                return note
            note.seconds, note.module, note.inputs = expected.seconds, expected.module, expected.inputs
            if nbytes != expected.nbytes:
                note.seconds *= nbytes / max(expected.nbytes, 1)
                self._sizes_changed = True
                self._changed_bytes += nbytes
                self._bytes_they_had += expected.nbytes
        return note

    @property
    def is_noting(self) -> bool:
        """A block may hold a whole training loop, and its notes must not grow for ever."""
        return self._count < _MOST_NOTES

    def lose_track(self) -> None:
        self.pattern = self._actions = self.predicted_peak_bytes = None

    def actions(self) -> tuple[Action, ...] | None:
        """The plan for this step's sizes, as far as they are known."""
        if self.pattern is None or not self._sizes_changed:
            return self._actions
        self._sizes_changed = False
        scale = (self._changed_bytes or 1) / (self._bytes_they_had or 1)
        if not self._scale / _GRAIN**2 <= scale <= self._scale * _GRAIN:
            self._scale = scale
            # A limit that drifts comes from `total`, and has the cache taken off already.
            allowance = 0 if self._drifts else int(self._limit_bytes * MOST_CACHED_SHARE)
            limit_bytes = self._limit_bytes - min(self.pattern.cached_bytes, allowance)
            if (scale != 1 or self._drifts) and limit_bytes > 0:
                limit_bytes = int(_GRAIN ** math.floor(math.log(limit_bytes / scale, _GRAIN)))
            plan = self.pattern.plan(limit_bytes, self._link)
            self.is_tight = plan.peak_bytes > limit_bytes
            if self.is_tight and self._link is None:
                # The ledger closes a small gap by replaying cheap ops twice, which a plan never does. With a
                # large gap it does better by itself.
                plan = self.pattern.plan(limit_bytes := int(limit_bytes * _STRETCH), None)
            self.planned_bytes = limit_bytes
            self._actions = plan.actions if plan.peak_bytes <= limit_bytes or self._link else None
            peak_bytes = int(plan.peak_bytes * scale) + self.pattern.released_bytes
            self.predicted_peak_bytes = min(peak_bytes, self._limit_bytes)
        return self._actions

    def expected_uses(self, note: Note) -> tuple[float, float] | None:
        """The ticks of the first and the last unpack, in the step that this one repeats."""
        if self.pattern is None or not 0 <= note.index < len(self._expected):
            return None
        expected = self._expected[note.index]
        if expected.first_use is None or expected.last_use is None:
            return math.inf, math.inf
        return expected.first_use, expected.last_use


class Learner:
    def __init__(self) -> None:
        self._patterns: list[Pattern] = []
        self._last: Pattern | None = None
        self._misses = 0

    def follow(self, limit_bytes: int, *, drifts: bool, link: Link | None) -> Follower:
        expected = self._last and (self._last.next or self._last)
        # Where no step repeats another, timing and planning would be wasted.
        if self._misses > _TIMED_STEPS:
            expected, timing = None, False
        else:
            timing = expected is None or expected.timed_steps < _TIMED_STEPS
        return Follower(expected, timing=timing, limit_bytes=limit_bytes, drifts=drifts, link=link)

    def learn(self, follower: Follower, ticks: int, stall_seconds: float) -> bool:
        """Return whether the step did what the one before it did."""
        notes = follower.notes
        if not ticks or len(notes) >= _MOST_NOTES:
            return False
        pattern = follower.pattern
        followed = pattern is not None and ticks == pattern.ticks and len(notes) == len(pattern.notes)
        if not followed:
            pattern = next((known for known in self._patterns if known.matches(notes, ticks)), None)
        self._misses = 0 if pattern else self._misses + 1
        if pattern is None:
            pattern = Pattern(notes, ticks)
            self._patterns.append(pattern)
            if len(self._patterns) > _MOST_PATTERNS:
                forgotten = self._patterns.pop(0)
                for known in self._patterns:
                    known.next = None if known.next is forgotten else known.next
        if follower.timing and pattern.timed_steps < _TIMED_STEPS:
            pattern.take_times(notes)
        elif followed:
            pattern.take_stalls(follower.planned_bytes, stall_seconds)
        last, self._last = self._last, pattern
        if last is not None:
            last.next = None if pattern is last else pattern
        return pattern is last


def make_trace(notes: list[Note], ticks: int) -> Trace:
    """A graph may be used after the next step has begun. Such uses count as the trace's last tick."""
    positions = {maker: i for i, maker in enumerate(sorted({n.maker for n in notes if n.maker is not None}))}
    ops = tuple(TracedOp(notes[maker].seconds, notes[maker].inputs) for maker in positions)
    values = tuple(
        TracedValue(0, held_from=0)
        if was_cached(note)
        else TracedValue(
            nbytes=note.nbytes,
            op=None if note.maker is None else positions[note.maker],
            held_from=note.held_from,
            saved_until=None if note.saved_from is None else min(note.saved_until or ticks + 1, ticks + 1),
            first_use=note.first_use and min(note.first_use, ticks),
        )
        for note in notes
    )
    return Trace(ops, values, _seconds_at(notes, ticks))


def was_cached(note: Note) -> bool:
    """Whether autocast's cache held it through the forward. A plan then takes it as part of the weights."""
    return note.is_weight_copy and (note.held_from is None or note.held_from > note.saved_last + _BRIEF_TICKS)


def _seconds_at(notes: list[Note], ticks: int) -> tuple[float, ...]:
    """Spread the ops' times over the ticks. Backward is not recorded, so it is taken to mirror forward."""
    lengths = [0.0] * (ticks + 1)
    packed = unpacked = None
    for note in notes:
        if note.saved_from is not None:
            packed, unpacked = note.saved_from, note.last_use
        if packed is not None:
            lengths[packed] += note.seconds
        if unpacked is not None:
            lengths[min(unpacked, ticks)] += _BACKWARD_RATIO * note.seconds
    seconds_at = [0.0]
    for length in lengths:
        seconds_at.append(seconds_at[-1] + length)
    return tuple(seconds_at)
