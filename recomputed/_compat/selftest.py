"""Checks that the private parts of torch on which exactness rests still behave as they did.

A name that is gone mostly raises by itself. These checks are for the changes that would not: a setting that
is no longer saved, a wrapper that is no longer called, a count or a lookup that now means something else.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.torch_version import TorchVersion

from recomputed import _compat
from recomputed._compat import patches, settings, spectra

_OLDEST, _NEWEST = "2.11", "2.16"
_REMEDY = f"Install a torch from {_OLDEST} to {_NEWEST}, or a newer recomputed."

# While one thread turns a setting over and back, no other may check it or record it.
_lock = threading.RLock()
_has_warned = False


@_compat.never_compiled
def check_torch() -> None:
    """Raise if gradients could be wrong under this torch, and warn once if it is newer than any tested."""
    global _has_warned
    with _lock:
        faults = _faults() or _fsdp_faults(_fsdp_use())
        spectra.install()
    if faults:
        raise RuntimeError(
            f"recomputed cannot keep gradients exact under torch {torch.__version__}: {faults}. {_REMEDY}"
        )
    if not _has_warned:
        _has_warned = True
        if TorchVersion(".".join(torch.__version__.split(".")[:2])) > _NEWEST:
            warnings.warn(
                f"torch {torch.__version__} is newer than any that recomputed was tested with. It passes a "
                "short self-test, but may have settings that a replay does not restore. Compare one step's "
                f"gradients with plain autograd's. {_REMEDY}",
                RuntimeWarning,
                stacklevel=3,
            )


@functools.cache
def _faults() -> str:
    checks: dict[str, Callable[[], bool]] = {
        "a storage's use count": _counts_owners,
        "a tensor's version counter": _counts_writes,
        "torch.autograd._engine_run_backward": _wraps_backward,
        "torch.autograd.Function.apply": _wraps_forward,
        **{f"torch._C.{name}": functools.partial(_follows, *pair) for name, pair in settings.PRIVATE.items()},
    }
    found: list[str] = []
    # Grad mode, inference mode, autocast, hooks and modes belong to a thread, and a new one has none of them.
    thread = threading.Thread(target=lambda: found.extend(_run(checks)), name="recomputed-selftest")
    thread.start()
    thread.join()
    return "; ".join([*(f"{name} is missing" for name in dict.fromkeys(settings.MISSING)), *found])


def _fsdp_use() -> tuple[int, bool] | None:
    """What changes when a model is sharded, which may be long after the first step.

    FSDP2 lists each module that it shards, and makes a class for each type of them.
    """
    base = _compat.fsdp_base_class()
    if base is None:
        return None
    listed = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    return len(base.__subclasses__()), bool(listed)


@functools.cache
def _fsdp_faults(use: tuple[int, bool] | None) -> str:
    return "; ".join(_run({"FSDP2's list of its parameters": _finds_sharded_parameters})) if use else ""


def _run(checks: dict[str, Callable[[], bool]]) -> list[str]:
    faults = []
    for subject, check in checks.items():
        try:
            if not check():
                faults.append(f"{subject} behaves differently")
        except Exception as error:
            faults.append(f"{subject} could not be used ({error!r})")
    return faults


def _follows(read: Callable[[], Any], write: Callable[[Any], object]) -> bool:
    """Only a switch is turned over: writing a backend or a precision can warn, or change other settings."""
    before = read()
    if not isinstance(before, bool):
        return True
    try:
        write(not before)
        return read() is not before
    except RuntimeError:  # This hardware has only the one value.
        return True
    finally:
        write(before)


def _new_tensor() -> torch.Tensor:
    return torch.zeros(2, dtype=torch.float32, device="cpu")


def _counts_owners() -> bool:
    alias = _new_tensor().detach()
    storage = alias.untyped_storage()
    while_held = _compat.is_sole_owner(storage)
    del alias
    return not while_held and _compat.is_sole_owner(storage)


def _counts_writes() -> bool:
    tensor = _new_tensor()
    view, emptied = tensor[1:], tensor.detach()
    emptied.data = tensor.new_empty(0)
    before = _compat.version_of(tensor)
    view.add_(1)
    after = {_compat.version_of(each) for each in (tensor, view, emptied)}
    return len(after) == 1 and after != {before} and _compat.base_or_self(view) is tensor


def _wraps_backward() -> bool:
    """The engine itself is never entered: once it has started its threads, a forked child cannot use it."""

    class Reached(Exception):
        pass

    def around(run_engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not thread:
            return run_engine(*args, **kwargs)
        raise Reached

    def reaches(call: Callable[[torch.Tensor], object]) -> bool:
        with contextlib.suppress(Reached):
            call(leaf.sum())
            return False
        return True

    thread, leaf = threading.current_thread(), _new_tensor().requires_grad_()
    with patches.around_backward(around).applied():
        return reaches(torch.Tensor.backward) and reaches(lambda loss: torch.autograd.grad(loss, leaf))


def _wraps_forward() -> bool:
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor

    def around(
        function: type, forward: Callable[..., Any], is_recorded: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if function is Identity:
            seen.append(is_recorded)
        return forward(*args, **kwargs)

    seen: list[bool] = []
    with patches.around_forward(around).applied():
        for is_recorded in (True, False):
            with torch.set_grad_enabled(is_recorded):
                Identity.apply(_new_tensor())
    return seen == [True, False]


def _finds_sharded_parameters() -> bool:
    base = _compat.fsdp_base_class()
    assert base is not None
    if not _compat.fsdp_states():
        # A class can outlive its module, so only a module that is alive and unlisted is a fault.
        classes = [kind for kind in base.__subclasses__() if issubclass(kind, torch.nn.Module)]
        return not classes or not any(type(each) in classes for each in gc.get_referrers(*classes))
    # A record has no gathered parameter before its first forward, so its accessor is asked where it looks.
    marked = types.SimpleNamespace(_unsharded_param=object())
    return _compat.may_gather_parameters() and all(
        type(record).unsharded_param.fget(marked) is marked._unsharded_param
        for record in _compat.fsdp_records()
    )


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)
