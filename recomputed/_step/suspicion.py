"""Decides when a scheduler has to allow for writes that it cannot see.

From then on each drop leaves a checksum (`_memory/verify.py`). A program that does none of the following
pays nothing:

- It takes a pointer inside a block, or takes one before a block to memory that is still there.
- It takes an alias of a weight or of an input inside a block, or runs a fused optimizer there, before the
  graph is done with.
- It has an alias of a weight when a block begins.
- It has loaded a C++ extension that takes tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

import torch

from recomputed import _compat
from recomputed._memory.aliases import is_extension_loaded
from recomputed._step import bypass, rebinding
from recomputed._step.bypass import Way
from recomputed._step.runtime import Runtime
from recomputed._step.step import Step

# These take pointers between steps to save a checkpoint or to find tied weights, and do not keep them.
_SERIALIZERS = ("torch", "safetensors", "huggingface_hub", "transformers", "accelerate", "peft")


class Suspicion:
    def __init__(self, runtimes: Collection[Runtime]) -> None:
        """`runtimes` is a live view."""
        self._runtimes = runtimes
        self._pointed_at: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._with_aliased_weights: list[Runtime] = []
        self._steps = 0
        self.is_listening = True
        bypass.listen(self)

    def before_block(self) -> None:
        """By the step's first op, the program may have made a view of a weight."""
        self._with_aliased_weights = [
            runtime
            for runtime in self._runtimes
            if not runtime.ledger.verifier.suspects_writes and runtime.ledger.verifier.has_aliased_weight()
        ]

    def before_step(self, runtime: Runtime) -> None:
        verifier, device = runtime.ledger.verifier, runtime.device.torch_device
        self._steps += 1
        if not verifier.suspects_writes and (
            any(storage.device == device for storage in self._pointed_at)
            or runtime in self._with_aliased_weights
            # Libraries are loaded early, and listing them takes milliseconds.
            or (self._steps.bit_count() == 1 and is_extension_loaded())
        ):
            runtime.run(verifier.suspect_writes, runtime.ledger.table)

    def hear(self, way: Way, subject: Any, package: str) -> None:
        steps = [
            step
            for runtime in list(self._runtimes)
            if not runtime.is_inherited and (step := runtime.current_step()) is not None
        ]
        if way is Way.REBINDING:
            for step in steps:
                saves = step.native.run.next_nodes_at_saves_of(subject) if step.native else ()
                if saves and rebinding.is_among_inputs(subject, saves):
                    step.leave_script("a saved tensor was given other data")
            return
        way = Way.POINTER if way is Way.EXPORT else way
        if all(step.ledger.verifier.suspects_writes for step in steps) and steps:
            return
        steps = [step for step in steps if step.is_valid and not step.log.has_left_block]
        if steps or (way is Way.POINTER and package not in _SERIALIZERS):
            self._hear_of_memory(way, subject, steps)

    def _hear_of_memory(self, way: Way, subject: Any, steps: list[Step]) -> None:
        storage = _compat.memory_of(subject)
        if storage is None:
            return
        steps = [step for step in steps if step.storages.torch_device == storage.device]
        if way is Way.POINTER and not steps:
            self._pointed_at.add(storage)
        for step in steps:
            if way is Way.POINTER or (step.reads_in_place(storage, subject) and not step.is_spent):
                step.suspect_writes()

    def close(self) -> None:
        self.is_listening = False
        bypass.forget_idle_listeners()
