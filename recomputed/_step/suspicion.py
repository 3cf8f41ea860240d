"""Decides when a scheduler has to allow for writes that it cannot see.

From then on each drop leaves a checksum (`_native/engine/verifier.h`). A program that does none of
the following pays nothing:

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
from recomputed._step import bypass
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
            if not runtime.engine.suspects_writes and runtime.engine.has_aliased_weight()
        ]

    def before_step(self, runtime: Runtime) -> None:
        self._steps += 1
        if not runtime.engine.suspects_writes and (
            any(storage.device == runtime.device.torch_device for storage in self._pointed_at)
            or runtime in self._with_aliased_weights
            # Libraries are loaded early, and listing them takes milliseconds.
            or (self._steps.bit_count() == 1 and is_extension_loaded())
        ):
            runtime.engine.suspect_writes()

    def hear(self, way: Way, subject: Any, package: str) -> None:
        steps = [
            step
            for runtime in list(self._runtimes)
            if not runtime.engine.is_inherited and (step := runtime.current_step()) is not None
        ]
        if way in (Way.REBINDING, Way.SAVING) or (
            steps and all(step.engine.suspects_writes for step in steps)
        ):
            return
        way = Way.POINTER if way is Way.EXPORT else way
        steps = [step for step in steps if step.is_usable and not step.log.has_left_block]
        if steps or (way is Way.POINTER and package not in _SERIALIZERS):
            self._hear_of_memory(way, subject, steps)

    def _hear_of_memory(self, way: Way, subject: Any, steps: list[Step]) -> None:
        storage = _compat.memory_of(_compat.shard_of(subject))
        if storage is None:
            return
        steps = [step for step in steps if step.torch_device == storage.device]
        if way is Way.POINTER and not steps:
            self._pointed_at.add(storage)
        for step in steps:
            is_read = isinstance(subject, torch.nn.Parameter) or step.native.reads_in_place(storage)
            # What a replay or a kernel does to its own tensors is that code's business.
            if (way is Way.POINTER or (is_read and not step.native.is_spent)) and not step.engine.is_working:
                step.engine.suspect_writes()

    def close(self) -> None:
        self.is_listening = False
        bypass.forget_idle_listeners()
