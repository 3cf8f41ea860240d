"""Has a region's replay draw the random numbers that its forward drew.

On the forward's own thread the generators are wound back for the length of the replay. On another thread
that would go wrong as soon as the program drew a number meanwhile:

    program                rand()           gets a number of the forward's, and takes it from the replay
    worker    wind back             dropout

So there each random op is handed a private generator instead. Either way, a replay has to end in the state in
which the forward ended. If it does not, someone else has drawn in between.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

import offload
from recomputed import _compat
from recomputed._compat import generators
from recomputed._record.ops import Op, describe
from recomputed._record.traits import tensors_in

#: During a private replay, by the address of each generator that it stands for.
_private: contextvars.ContextVar[dict[int, torch.Generator] | None] = contextvars.ContextVar(
    "generators", default=None
)


class DisturbedDraws(CheckpointError):
    """A private replay may still succeed."""


@dataclasses.dataclass(slots=True, eq=False)
class _Source:
    read: Callable[[], Any]
    write: Callable[[Any], object]
    #: Set for one of torch's.
    generator: torch.Generator | None
    start: Any
    end: Any = None

    @property
    def has_moved(self) -> bool:
        return self.end is None or not _is_same(self.start, self.end)


class Draws:
    def __init__(self, leaves: Iterable[object], devices: list[torch.device], *, is_wanted: bool) -> None:
        self._is_wanted, self._has_accelerator = is_wanted, bool(devices)
        self._thread = threading.get_ident()
        self._sources: dict[object, _Source] = {}
        #: Set once winding the program's generators back has failed.
        self.must_be_private = False
        if not is_wanted:
            return
        self._add(random, random.getstate, random.setstate)
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            self._add(numpy_random, numpy_random.get_state, numpy_random.set_state)
        for device in filter(_is_initialized, devices):
            if (known := offload.device_for(device)) is not None:
                self.preserve(known.default_generator())
            else:
                module = torch.get_device_module(device)
                write = functools.partial(module.set_rng_state, device=device)
                self._add(device, functools.partial(module.get_rng_state, device), write)
        for leaf in (torch.default_generator, *leaves):
            if type(leaf) is torch.Generator:
                self.preserve(leaf)
            elif type(leaf) is random.Random:
                self._add(leaf, leaf.getstate, leaf.setstate)

    def preserve(self, generator: torch.Generator) -> None:
        """Call it before the region's first draw from `generator`."""
        if self._is_wanted:
            write = functools.partial(generators.set_state, generator)
            self._add(_compat.address_of(generator), generator.get_state, write, generator)

    def _add(
        self,
        key: object,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        generator: torch.Generator | None = None,
    ) -> None:
        if key not in self._sources:
            self._sources[key] = _Source(read, write, generator, read())

    def end_forward(self) -> None:
        for source in self._sources.values():
            source.end = source.read()

    def rewind(self, undo: contextlib.ExitStack) -> Rewound:
        """Call it in a throwaway copy of the context, once the replay's dispatch modes are in place."""
        # A GPU's backward has a thread of its own, and the program waits for that.
        is_awaited = self._has_accelerator and _compat.backward_id() != -1
        is_apart = threading.get_ident() != self._thread and not is_awaited
        is_private = is_apart or self.must_be_private
        rewound, private = Rewound(is_private), {}
        # Backwards, so that the earliest state wins where two of them are one generator.
        for source in reversed(self._sources.values()):
            if is_private and source.generator is not None:
                if source.has_moved:
                    own = private[_compat.address_of(source.generator)] = torch.Generator(
                        source.generator.device
                    )
                    own.set_state(source.start)
                    rewound.watch(source, own.get_state)
            elif source.has_moved or not is_apart:
                undo.callback(source.write, source.read())
                source.write(source.start)
                is_exposed = source.generator is not None and threading.active_count() > 1
                if (is_exposed or is_apart) and source.has_moved:
                    rewound.watch(source, source.read)
        _private.set(private)
        if private:
            # Beneath the others, so that a selective context meets the ops that it met in the forward.
            _compat.set_dispatch_modes([_DrawingPrivately(), *_compat.dispatch_modes()])
        return rewound


class Rewound:
    """The generators of one replay that another thread could get in the way of."""

    def __init__(self, is_private: bool) -> None:
        self._is_private = is_private
        self._watched: list[tuple[_Source, Callable[[], Any]]] = []

    def watch(self, source: _Source, read: Callable[[], Any]) -> None:
        if source.end is not None:
            self._watched.append((source, read))

    @property
    def is_at_end(self) -> bool:
        """Until it is, a replay that stopped could not be checked."""
        return all(_is_same(read(), source.end) for source, read in self._watched)

    def check(self) -> None:
        for source, read in self._watched:
            state = read()
            # If the replay has not drawn, what moved in the forward was another thread's doing. But a GPU's
            # kernel may have taken the program's generator, with no op to which a private one could be given.
            may_be_unseen = self._is_private and source.generator and source.generator.device.type != "cpu"
            if _is_same(state, source.end) or (_is_same(state, source.start) and not may_be_unseen):
                continue
            raise (CheckpointError if self._is_private else DisturbedDraws)(
                "The replay of a checkpoint region did not draw the random numbers that its forward drew. "
                "Another thread may have drawn from the same generator: give that thread its own. A region "
                "that seeds a generator, or draws in a kernel of its own, has to replay on the thread of its "
                "forward."
            )


def in_use_for(generator: torch.Generator) -> torch.Generator:
    """The generator that the running replay draws from in its place."""
    return (_private.get() or {}).get(_compat.address_of(generator), generator)


def generator_of(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Generator | None:
    """The one that this call draws from."""
    generator: torch.Generator | None = op.argument("generator", args, kwargs)
    if generator is not None:
        return generator
    tensors = tensors_in(args)
    device = offload.device_for(
        kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    )
    return device.default_generator() if device else None


class _DrawingPrivately(_compat.DispatchMode):
    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = describe(func), kwargs or {}
        draws = op.is_random and (op.switch is None or op.argument(op.switch, args, kwargs))
        shared = generator_of(op, args, kwargs) if draws else None
        if shared is None or (own := in_use_for(shared)) is shared:
            return op.call(*args, **kwargs)
        if (twin := op.taking_generator()) is not None:
            position = twin.positions["generator"]
            if position < len(args):
                return twin.call(*args[:position], own, *args[position + 1 :], **kwargs)
            return twin.call(*args, **{**kwargs, "generator": own})
        # It takes none, as a GPU's fused dropout does. A draw that comes between shows in the end state.
        now = shared.get_state()
        try:
            generators.set_state(shared, own.get_state())
            result = op.call(*args, **kwargs)
            own.set_state(shared.get_state())
        finally:
            generators.set_state(shared, now)
        return result


def _is_initialized(device: torch.device) -> bool:
    """A fake tensor can name a device that is not there."""
    module: Any = getattr(torch, device.type, None)
    return hasattr(module, "get_rng_state") and getattr(module, "is_initialized", lambda: True)()


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        with _compat.no_function_modes(), _compat.unobserved():
            return torch.equal(first, second)
    if isinstance(first, dict):  # NumPy's, for a generator other than its default.
        return repr(first) == repr(second)
    if isinstance(first[0], str):  # NumPy's, with an array in second place.
        return bool(first[1].tobytes() == second[1].tobytes() and first[2:] == second[2:])
    return bool(first == second)
