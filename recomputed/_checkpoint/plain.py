"""A region under a scheduler whose function need not be called again, as recorded ops rebuild all of it.

`_native/engine/spans.h` says how the engine finds that out.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recomputed._checkpoint.sessions import Session
from recomputed._checkpoint.state import create_recompute_contexts
from recomputed._step.step import Step


class PlainRegion:
    def __init__(self, step: Step, span: Any) -> None:
        self.sessions: set[Session] = set()
        self.step, self._span = step, span
        # It holds the resources of `get_recompute_state`, which last as long as the graph.
        self._state = create_recompute_contexts()[0]
        #: The engine's values that each session has brought back.
        self._restored: dict[Session, list[object]] = {}

    def run(self, forward: Callable[[], Any]) -> Any:
        with self._state:
            return self.step.native.run_span(self._span, self, forward)

    def saved_values(self) -> list[Any]:
        return list(self._span.saved_values())

    def replay_into(self, session: Session) -> None:
        self._restored.setdefault(session, []).extend(self.step.restore(self.saved_values()))

    def forget(self, session: Session) -> None:
        self.step.evict(self._restored.pop(session, []))
