"""All that the engine asks of Python, other than what it asks of a step.

The engine holds this, and Python's collector cannot see into C++. So nothing here may hold the runtime.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from offload.errors import is_out_of_memory
from recomputed import _compat
from recomputed._compat import settings
from recomputed._errors import BudgetError
from recomputed._graph.opaque import OpaqueCode
from recomputed._memory import failures, policies
from recomputed._memory.aliases import has_other_owner
from recomputed._memory.packed import feeds_ledger
from recomputed._memory.shortage import Shortage
from recomputed._memory.stats import PrefetchEvent
from recomputed._record.ops import Op
from recomputed._record.randomness import Draw, watch_draw
from recomputed._step import pressure
from recomputed._step.caller import Caller, current_caller

if TYPE_CHECKING:
    from recomputed._step.listeners import Listeners
    from recomputed._step.runtime import Runtime


class Host:
    #: How many replays a step may spend on checking results before their first drop.
    FREE_REPLAYS, REPLAYS_PER_OP = 256, 2

    def __init__(self, runtime: Runtime) -> None:
        self._runtime: Runtime = weakref.proxy(runtime)
        self.device, self.limit, self.streams = runtime.device, runtime.limit, runtime.streams
        self.codes = runtime.codes
        # Its hooks, and the tracebacks of its failures, may lead to the scheduler.
        self.listeners: Listeners = weakref.proxy(runtime.listeners)
        own = (
            settings.HOST_SETTINGS
            if self.device.torch_device.type == "cpu"
            else settings.ACCELERATOR_SETTINGS
        )
        self.settings = settings.Settings(settings.GENERAL_SETTINGS + own)
        self._gathered: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    # Recording

    @_compat.never_compiled
    def add_weight(self, weight: torch.Tensor) -> tuple[bool, bool]:
        """Whether it is gathered anew for each use, and whether NumPy or the like has its memory."""
        self.limit.census.add_weight(weight)
        if id(weight) not in self._gathered and _compat.may_gather_parameters():
            self._gathered.update((id(each), each) for each in _compat.gathered_parameters())
        storage = _compat.storage_of(_compat.shard_of(weight))
        return id(weight) in self._gathered, storage is not None and has_other_owner(storage)

    @_compat.never_compiled
    def code_of_op(self, op: Op) -> OpaqueCode:
        return self.codes.get(op, str(op))

    @_compat.never_compiled
    def watch_draw(self, generator: torch.Generator | None, kernel: Callable[[], None]) -> Draw:
        return watch_draw(generator or self.device.default_generator(), kernel)[1]

    @_compat.never_compiled
    def watch_generator(self) -> Callable[[], bool]:
        """The result tells whether anything has drawn since."""
        generator = self.device.default_generator()
        before = generator.get_state()

        @_compat.never_compiled
        def has_drawn() -> bool:
            with _compat.unobserved():
                return not torch.equal(before, generator.get_state())

        return has_drawn

    def is_packing(self) -> bool:
        return feeds_ledger(_compat.saved_tensor_hooks())

    def has_other_ranks(self) -> bool:
        return _compat.is_distributed()

    # Backward

    def current_caller(self) -> Caller | None:
        if (caller := current_caller()) is not None:
            caller.check()
        return caller

    def may_be_updated_in_backward(self, weights: list[torch.Tensor]) -> bool:
        return any(map(_compat.may_be_updated_in_backward, weights))

    def timing_replay(self) -> contextlib.AbstractContextManager[None]:
        return self._runtime.stats.timing("replay")

    @_compat.never_compiled
    def tell(self, events: list[tuple[Any, int, bool, str]]) -> None:
        """The lock is free, so the user's code may run."""
        self._runtime.warn_if_tiers_fell_short()
        for event in events:
            self.listeners.emit(PrefetchEvent(*event))

    # Shortages

    @_compat.never_compiled
    def relieve(self) -> int | None:
        engine = self._runtime.engine
        return engine.run(pressure.relieve, self._runtime)  # type: ignore[no-any-return]

    def shortage(self, held_bytes: int, wanted_bytes: int) -> Shortage:
        return Shortage.now(self.limit, held_bytes, wanted_bytes)

    def budget_error(self, shortage: Shortage) -> BudgetError:
        return shortage.error(self._runtime.circumstances())

    def is_shortage(self, error: BaseException) -> bool:
        return isinstance(error, BudgetError) or is_out_of_memory(error)

    # Failures

    def check_policy(self, policy: int, label: object, nbytes: int) -> None:
        policies.raise_unmet(policies.POLICIES[policy], label, nbytes, self._runtime.transfers)

    def raise_interrupted(self) -> NoReturn:
        self.listeners.raise_failure()
        raise RuntimeError(
            "This step was interrupted while the scheduler was moving its tensors. "
            "Leave the `with` block, and run the step again."
        )

    def lost(self, label: object) -> Exception:
        return failures.lost(label, self._runtime.transfers.fault)

    graph_is_gone = staticmethod(failures.graph_is_gone)
    step_has_failed = staticmethod(failures.step_has_failed)
    weight_was_written = staticmethod(failures.weight_was_written)
    weight_is_sharded = staticmethod(failures.weight_is_sharded)
    input_was_written = staticmethod(failures.input_was_written)
    source_was_written = staticmethod(failures.source_was_written)
    written_during_prefetch = staticmethod(failures.written_during_prefetch)
    other_size = staticmethod(failures.other_size)
    note_refusal = staticmethod(failures.note_refusal)
    mismatch = staticmethod(failures.mismatch)
