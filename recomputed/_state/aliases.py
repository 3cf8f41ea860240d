"""The storages that have to stay where they are, because something outside torch relies on their memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch

_reasons: weakref.WeakKeyDictionary[torch.UntypedStorage, list[Callable[[], bool]]]
_reasons = weakref.WeakKeyDictionary()


def keep(storage: torch.UntypedStorage, is_over: Callable[[], bool] = lambda: False) -> None:
    """`is_over` must not refer to the storage, which would then never be freed."""
    _reasons[storage] = [*_live_reasons(storage), is_over]


def is_kept(storage: torch.UntypedStorage) -> bool:
    return bool(_reasons) and bool(_live_reasons(storage))


def _live_reasons(storage: torch.UntypedStorage) -> list[Callable[[], bool]]:
    return [is_over for is_over in _reasons.get(storage, ()) if not is_over()]
