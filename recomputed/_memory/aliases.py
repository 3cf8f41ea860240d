"""Tells whether something could write a tensor's memory and leave its version counter alone."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from recomputed import _compat

_MAPS = Path("/proc/self/maps")
_is_from_file: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()


def has_other_owner(storage: torch.UntypedStorage) -> bool:
    """Whether NumPy or the like has its memory. A loaded checkpoint's mapping is the tensor's alone."""
    return not (storage.resizable() or is_from_file(storage))


def is_from_file(storage: torch.UntypedStorage) -> bool:
    if storage.resizable():
        return False
    if storage not in _is_from_file:
        address = storage.data_ptr()
        _is_from_file[storage] = any(start <= address < stop for start, stop, _ in _private_file_mappings())
    return _is_from_file[storage]


def has_alias(storage: torch.UntypedStorage, known_tensors: int = 1) -> bool:
    """A further tensor may have a counter of its own, as one from `.data` or a part of a flat buffer has."""
    return _compat.count_tensors_on(storage) > known_tensors


def is_extension_loaded() -> bool:
    """Whether another package's C++ can be handed a tensor directly, with no op and no pointer to show it."""
    return any(map(_takes_tensors, {path for _, _, path in _private_file_mappings() if ".so" in path}))


@functools.cache
def _takes_tensors(path: str) -> bool:
    is_torchs = Path(path).is_relative_to(Path(torch.__file__).resolve().parent)
    if is_torchs or Path(path).name.startswith("recomputed_native"):
        return False
    try:
        # A look-up goes on to the libraries that this one links, and this name is in torch's bindings.
        return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY), "THPVariableClass")
    except OSError:  # It is mapped, and is no loaded library.
        return False


def _private_file_mappings() -> Iterator[tuple[int, int, str]]:
    for line in os.fsdecode(_MAPS.read_bytes()).splitlines() if _MAPS.exists() else ():
        span, permissions, *_, path = line.split(maxsplit=5)
        if path.startswith("/") and permissions.endswith("p"):
            start, stop = span.split("-")
            yield int(start, 16), int(stop, 16), path
