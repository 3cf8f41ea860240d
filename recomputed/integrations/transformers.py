"""Runs a Hugging Face `Trainer` under a scheduler.

Its callbacks have no event before a micro-batch and none on an exception, so `training_step` is wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from transformers import PreTrainedModel, Trainer

import offload
import recomputed
from recomputed import Estimate, RecomputeScheduler
from recomputed._compat import patches
from recomputed.integrations import _trainer_step
from recomputed.integrations._adapting import check_scheduler, figures, mapped_loading, wrap_method

__all__ = ["attach", "estimate", "use_regions"]

# Where `transformers` keeps the function that a module checkpoints itself with.
_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
_SWITCH = "_set_gradient_checkpointing"
# On a card, weights take up to this many times their size.
_GAPS = 1.2
_ABOUT_MANAGE = (
    "The scheduler covers only forward and backward here. With attach(trainer, scheduler, manage=True) it "
    "also covers the weights, their gradients and the optimizer."
)


def attach(trainer: Trainer, scheduler: RecomputeScheduler, *, manage: bool = False) -> None:
    """Make each micro-batch of `trainer` one step of `scheduler`. Attaching again replaces the scheduler.

    The model's own checkpoints become `recomputed.checkpoint` regions. Each log of the training loss gains
    the figures of the last micro-batch, as `recomputed/kept_bytes` and so on. With `manage`, the
    trainer's models go to `scheduler.manage` at once, which moves them to the trainer's device, and its
    optimizer follows as soon as it exists.
    """
    _check_trainer(trainer)
    check_scheduler(scheduler, manage)
    managed: weakref.WeakSet[object] = weakref.WeakSet()

    def hand_over() -> None:
        """Not once and for all: `train` may build a new model."""
        found = [*_models_of(trainer), trainer.optimizer] if manage else []
        if new := [each for each in found if each is not None and each not in managed]:
            # Others place a model that is sharded, or spread over several devices.
            is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
            is_placed = is_sharded or trainer.is_model_parallel or hasattr(trainer.model, "hf_device_map")
            scheduler.manage(*new, device=None if is_placed else trainer.args.device)
            managed.update(new)

    def training_step(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assert trainer.model is not None
        use_regions(trainer.model)
        hand_over()
        with scheduler:
            return inner(*args, **kwargs)

    def train(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return inner(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            if not manage:
                error.add_note(_ABOUT_MANAGE)
            raise

    def move(inner: Callable[..., Any], /, model: torch.nn.Module, device: torch.device) -> Any:
        hand_over()
        return inner(model, device)

    def load(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hand_over()
        with mapped_loading.applied() if manage else contextlib.nullcontext():
            return inner(*args, **kwargs)

    def log(inner: Callable[..., Any], /, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        if "loss" in logs:
            logs.update(figures(scheduler.report()))
        return inner(logs, *args, **kwargs)

    # FSDP has yet to shard the model, and would leave its managed weights behind.
    if not trainer.is_fsdp_enabled:
        hand_over()
        wrap_method(trainer, "_move_model_to_device", move)
        wrap_method(trainer, "_load_from_checkpoint", load)
    wrap_method(trainer, "_load_optimizer_and_scheduler", load)
    wrap_method(trainer, "training_step", training_step)
    wrap_method(trainer, "train", train)
    wrap_method(trainer, "log", log)


def estimate(trainer: Trainer, *, progress: bool = True) -> Estimate:
    """`recomputed.estimate` for the trainer's longest batch, with its optimizer. It changes nothing."""
    _check_trainer(trainer)
    with _trainer_step.prepared(trainer, use_regions, progress=progress) as step:
        return recomputed.estimate(step, progress=progress)


def _check_trainer(trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}.")


def _move_if_it_fits(
    move: Callable[..., Any], trainer: Trainer, model: torch.nn.Module, device: torch.device
) -> Any:
    """Trainer's constructor would run out of memory before `attach` is called. `train` moves it again."""
    card = offload.device_for(device) if device.type == "cuda" else None
    if card is not None:
        nbytes = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
        if _GAPS * nbytes > card.capacity_bytes() - card.used_bytes():
            return None
    return move(trainer, model, device)


_leaving_large_models = patches.around_function(Trainer, "_move_model_to_device", _move_if_it_fits)
_leaving_large_models.acquire(Trainer)


def _models_of(trainer: Trainer) -> list[torch.nn.Module]:
    """With a reference, teacher or reward model, under whatever name the subclass has it."""
    own = (each for each in vars(trainer).values() if isinstance(each, torch.nn.Module))
    return [each for each in dict.fromkeys(own) if next(each.parameters(), None) is not None]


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
