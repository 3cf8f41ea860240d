"""What the adapters share: the check of their scheduler, the way they wrap a method, and what they log."""

from __future__ import annotations

import functools
import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from recomputed._compat import patches
from recomputed._report.report import Report
from recomputed._scheduler import RecomputeScheduler

_FIGURES = (
    "kept_bytes",
    "recomputed_bytes",
    "offloaded_bytes",
    "peak_activation_bytes",
    "peak_total_bytes",
    "disk_written_bytes",
    "stall_seconds",
    "replay_seconds",
    "replays_ahead",
    "replays_on_demand",
    "offloaded_weight_bytes",
    "offloaded_gradient_bytes",
    "offloaded_optimizer_bytes",
)


def check_scheduler(scheduler: object, manage: object = False) -> None:
    if not isinstance(scheduler, RecomputeScheduler):
        raise TypeError(
            f"scheduler must be a RecomputeScheduler, not {scheduler!r}. "
            "Pass one such as RecomputeScheduler('20GiB')."
        )
    if not isinstance(manage, bool):
        raise TypeError(f"manage must be True or False, not {manage!r}.")


def figures(report: Report) -> dict[str, float]:
    return {f"recomputed/{name}": float(getattr(report, name)) for name in _FIGURES}


def _load_mapped(load: Callable[..., Any], file: Any, /, *args: Any, **kwargs: Any) -> Any:
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "path", None)
    if path is None or args or not zipfile.is_zipfile(path):
        return load(file, *args, **kwargs)
    return load(path, **{**kwargs, "map_location": "cpu", "mmap": True})


#: Has `torch.load` map a local file, so that none of it is in memory until it is used.
mapped_loading = patches.around_function(torch, "load", _load_mapped)


class _Wrapped:
    def __init__(self, inner: Callable[..., Any], around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, inner, updated=())
        self.inner = inner
        self.around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.around(self.inner, *args, **kwargs)


def wrap_method(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Have `owner.name(...)` call `around(method, ...)`. A second call replaces the first one's `around`."""
    layer = method = getattr(owner, name)
    while layer is not None:
        if isinstance(layer, _Wrapped):
            layer.around = around
            return
        layer = getattr(layer, "__wrapped__", None)
    setattr(owner, name, _Wrapped(method, around))
