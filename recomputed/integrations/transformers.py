"""Runs a Hugging Face `Trainer` under a scheduler.

Its callbacks have no event before a micro-batch and none on an exception, so `training_step` is wrapped.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from transformers import PreTrainedModel, Trainer

import recomputed
from recomputed import RecomputeScheduler
from recomputed.integrations._adapting import check_scheduler, figures, wrap_method

__all__ = ["attach", "use_regions"]

# Where `transformers` keeps the function that a module checkpoints itself with.
_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
_SWITCH = "_set_gradient_checkpointing"


def attach(trainer: Trainer, scheduler: RecomputeScheduler, *, manage: bool = False) -> None:
    """Make each micro-batch of `trainer` one step of `scheduler`. Attaching again replaces the scheduler.

    The model's own checkpoints become `recomputed.checkpoint` regions. Each log of the training loss gains
    the figures of the last micro-batch, as `recomputed/kept_bytes` and so on. With `manage`, training
    begins by handing the model and the optimizer to `scheduler.manage`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}.")
    check_scheduler(scheduler, manage)
    managed: weakref.WeakSet[object] = weakref.WeakSet()

    def training_step(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Not once and for all: `train` may build a new model.
        assert trainer.model is not None
        use_regions(trainer.model)
        if manage and trainer.optimizer is not None and trainer.optimizer not in managed:
            scheduler.manage(trainer.model, trainer.optimizer)
            managed.add(trainer.optimizer)
        with scheduler:
            return inner(*args, **kwargs)

    def log(inner: Callable[..., Any], /, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(figures(scheduler.report()))
        return inner(logs, *args, **kwargs)

    wrap_method(trainer, "training_step", training_step)
    wrap_method(trainer, "log", log)


def use_regions(model: torch.nn.Module) -> None:
    """Make the model's own checkpoints `recomputed.checkpoint` regions, now and whenever it turns them on.

    Under a scheduler they then replay only when the budget needs it. `attach` does this by itself.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. Pass trainer.model.")
    _adopt_checkpoints(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _SWITCH not in vars(module):
            vars(module)[_SWITCH] = _Switch(module)


class _Switch:
    """Stands for the one method through which a model's checkpointing goes on and off. It can be pickled."""

    def __init__(self, model: PreTrainedModel) -> None:
        # With a cycle, `del model` would free no memory.
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return _Switch, (self._model(),)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`transformers` reads the method's signature."""
        return types.MethodType(getattr(type(self._model()), _SWITCH), self._model())

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        model = self._model()
        assert model is not None
        self.__wrapped__(*args, **kwargs)
        _adopt_checkpoints(model)


def _adopt_checkpoints(model: torch.nn.Module) -> None:
    for module in model.modules():
        function = vars(module).get(_CHECKPOINT_FUNCTION)
        if function is not None and _is_stock(function):
            # A reentrant checkpoint hides its tensors from the scheduler, and always replays.
            options = {**getattr(function, "keywords", {}), "use_reentrant": False}
            setattr(module, _CHECKPOINT_FUNCTION, functools.partial(recomputed.checkpoint, **options))


def _is_stock(function: Any) -> bool:
    """Whether it is torch's checkpoint, bare or as `transformers` wraps it. Anyone else's is left alone."""
    if isinstance(function, functools.partial):
        function = function.func
    is_wrapper = getattr(function, "__module__", None) == "transformers.modeling_utils"
    return is_wrapper or function is torch.utils.checkpoint.checkpoint
