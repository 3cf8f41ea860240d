"""Watches one call of opaque code for what would make a replay unsafe.

Its ops show collectives and most writes. An examination also looks for kernels: a pointer that is taken, and
bytes that change with no op to account for it. That costs a checksum for each tensor, and a wait for the
device.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from offload import Device
from recomputed import _compat
from recomputed._compat import patches
from recomputed._memory.checksums import Checksum, checksum, mismatches
from recomputed._memory.geometry import Geometry
from recomputed._record.ops import Op, describe
from recomputed._record.recipe import tensors_in

Storage = torch.UntypedStorage


class Probe:
    def __init__(self, device: Device, arguments: Sequence[torch.Tensor]) -> None:
        self._device, self._arguments = device, arguments
        #: The positions of the arguments on each storage.
        self.given: dict[Storage, list[int]] = {}
        for position, tensor in enumerate(arguments):
            if (storage := self._storage(tensor)) is not None:
                self.given.setdefault(storage, []).append(position)
        self._made: weakref.WeakSet[Storage] = weakref.WeakSet()
        #: What its ops have read that it was not given and has not made, and what they have written of that.
        self.found: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._changed: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._obstacle: str | None = None
        self.has_kernels = False
        #: The positions of the arguments that it has written.
        self.written: set[int] = set()
        self.is_examining = self._follows_results = False
        self._checksums: weakref.WeakKeyDictionary[Storage, tuple[Checksum, Geometry | None]]
        self._checksums = weakref.WeakKeyDictionary()
        self._pairs: list[tuple[Checksum, Checksum]] = []
        self._positions_of_pairs: list[list[int]] = []

    def _storage(self, tensor: torch.Tensor) -> Storage | None:
        is_here = _compat.has_plain_storage(tensor) and tensor.device == self._device.torch_device
        return _compat.storage_of(tensor) if is_here else None

    def examine(self, *, follows_results: bool) -> None:
        """Call it before the code runs."""
        self.is_examining, self._follows_results = True, follows_results
        for storage, (first, *others) in self.given.items():
            view = Geometry.of(self._arguments[first])
            # A slice may be part of a whole dataset.
            is_slice = not others and 2 * view.nbytes < storage.nbytes()
            self._take_checksum(storage, view if is_slice else None)

    def _take_checksum(self, storage: Storage, view: Geometry | None) -> None:
        with _compat.unobserved():
            self._checksums[storage] = checksum(self._device, storage, view), view

    def _compare(self, storage: Storage) -> None:
        before, view = self._checksums[storage]
        self._take_checksum(storage, view if storage.nbytes() else None)
        self._pairs.append((before, self._checksums[storage][0]))
        self._positions_of_pairs.append(self.given.get(storage, []))

    def run(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], kernel: Callable[[], Any]) -> Any:
        read = [s for s in map(self._storage, tensors_in((*args, *kwargs.values()))) if s is not None]
        self.found.update(s for s in read if s not in self.given and s not in self._made)
        if op.is_view:
            return kernel()
        is_switched_on = op.is_switched_on(args, kwargs)
        if op.is_collective:
            self._obstacle = f"it runs a collective, {op}"
        elif op.is_stateful:
            self.forbid(f"{op} has side effects")
        elif not op.repeats_bits(self._device.torch_device, _compat.repeats_bits(), is_switched_on):
            self.forbid(f"{op} does not repeat its bits")
        targets = tensors_in(op.written_arguments(args, kwargs)) if op.writes(is_switched_on) else []
        written = [s for s in map(_compat.storage_of, targets) if s is not None]
        for storage in read if self._follows_results else ():
            if storage in self._checksums:
                self._compare(storage)
        # What a custom op's kernel does is that op's own business.
        watching, _local.probe = _local.probe, None
        try:
            result = kernel()
        finally:
            _local.probe = watching
        made = [s for s in map(_compat.storage_of, tensors_in(result)) if s is not None]
        made = [s for s in made if not any(s is other for other in (*read, *written))]
        self._made.update(made)
        for storage in written:
            self.written.update(self.given.get(storage, ()))
            if storage not in self.given and storage not in self._made:
                self._changed.add(storage)
        for storage in (*made, *written) if self._follows_results else ():
            if storage.device == self._device.torch_device and storage not in self._changed:
                self._take_checksum(storage, self._checksums.get(storage, (None, None))[1])
        return result

    def finish(self) -> None:
        """Call it when the code has returned."""
        for storage in list(self._checksums):
            self._compare(storage)
        with _compat.unobserved():
            for position in mismatches(self._device, self._pairs):
                self.has_kernels = True
                self.written.update(self._positions_of_pairs[position])

    def forbid(self, obstacle: str) -> None:
        self._obstacle = self._obstacle or obstacle

    def obstacle(self, *, is_functional: bool = False) -> str | None:
        """Why the code must not be called again. Functional code has no state, but allocates unseen."""
        if self._obstacle is None and self._changed and not is_functional:
            return "it writes a tensor that it was not given"
        return self._obstacle

    @contextlib.contextmanager
    def watching_pointers(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch in _POINTER_PATCHES:
                stack.enter_context(patch.applied())
            stack.callback(setattr, _local, "probe", _local.probe)
            _local.probe = self
            yield


class _Local(threading.local):
    probe: Probe | None = None


_local = _Local()


@_compat.never_compiled
def _note_pointer(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The tiers take pointers too, and may do so in the middle of the call.
    if _local.probe is not None and not sys._getframe(1).f_globals["__name__"].startswith("offload."):
        _local.probe.has_kernels = True
    return method(*args, **kwargs)


_POINTER_PATCHES = [
    *(
        patches.around_function(torch.Tensor, name, _note_pointer)
        for name in ("data_ptr", "numpy", "__dlpack__")
    ),
    patches.around_function(Storage, "data_ptr", _note_pointer),
]


class Looking(_compat.DispatchMode):
    """Shows a probe the ops inside a custom op's kernel."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        modes = _compat.dispatch_modes()
        try:
            _compat.set_dispatch_modes([*modes, self])
            yield
        finally:
            _compat.set_dispatch_modes(modes)

    @_compat.never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op, kwargs = describe(func), kwargs or {}
        return self._probe.run(op, args, kwargs, lambda: op.call(*args, **kwargs))
