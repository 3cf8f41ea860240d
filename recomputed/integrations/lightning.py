"""Runs a Lightning `Trainer` under a scheduler."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from recomputed import BudgetError, RecomputeScheduler
from recomputed.integrations._adapting import check_scheduler, figures, mapped_loading, wrap_method

__all__ = ["RecomputeCallback"]


class RecomputeCallback(Callback):
    """Makes each training batch one step of `scheduler`, and logs `recomputed/kept_bytes` and so on.

    The step includes the optimizer's, which is where Lightning runs forward and backward. With `manage`,
    the module goes to `scheduler.manage`, which moves it to the trainer's device, and its optimizers follow.
    """

    def __init__(self, scheduler: RecomputeScheduler, *, manage: bool = False) -> None:
        check_scheduler(scheduler, manage)
        self._scheduler, self._manages = scheduler, manage
        self._in_step = self._is_fitting = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The tuner takes all callbacks away while it tries batch sizes, and those have to meet the budget.
        loop = trainer.fit_loop.epoch_loop
        for optimization in (loop.automatic_optimization, loop.manual_optimization):
            wrap_method(optimization, "run", self._run_in_step)
        self._is_fitting = True
        # Other strategies shard the module, and place it themselves.
        if self._manages and isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy):
            wrap_method(trainer.strategy, "model_to_device", functools.partial(self._move, trainer))
            wrap_method(trainer.strategy, "load_checkpoint", functools.partial(self._load, trainer))
            if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
                wrap_method(trainer.strategy.checkpoint_io, "save_checkpoint", _save)

    def _move(self, trainer: Trainer, move: Callable[[], None]) -> None:
        if next(trainer.lightning_module.parameters(), None) is not None:
            self._scheduler.manage(trainer.lightning_module, device=trainer.strategy.root_device)
        move()

    def _load(self, trainer: Trainer, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if trainer.strategy.root_device.type == "cpu":
            # Its weights are about to be written, and Lightning has not placed it yet.
            self._move(trainer, lambda: None)
        with mapped_loading.applied():
            return load(*args, **kwargs)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._manages:
            self._scheduler.manage(pl_module, *trainer.optimizers)

    def _run_in_step(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._scheduler if self._is_fitting and not self._in_step else contextlib.nullcontext():
            return run(*args, **kwargs)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._leave()
        self._scheduler.__enter__()
        self._in_step = True

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._in_step:
            self._leave()
            pl_module.log_dict(figures(self._scheduler.report()), on_step=True, on_epoch=False)

    # A module that returns -1 from its `on_train_batch_start` ends the epoch, and the batch gets no end.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._leave()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_fitting = False
        self._leave()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            self._leave(exception)
        except BudgetError as explanation:
            # Raising here would cut Lightning's own cleanup short.
            exception.add_note(str(explanation))

    def _leave(self, error: BaseException | None = None) -> None:
        if self._in_step:
            self._in_step = False
            if error is None:
                self._scheduler.__exit__(None, None, None)
            else:
                self._scheduler.__exit__(type(error), error, error.__traceback__)


def _save(save: Callable[..., None], checkpoint: Any, path: Any, storage_options: Any = None) -> None:
    """Lightning would build the whole file in memory first."""
    if storage_options is not None or "://" in str(path):
        save(checkpoint, path, storage_options)
        return
    # An earlier checkpoint at that path stays whole until this one is.
    unfinished = Path(f"{path}.part")
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint, unfinished)
    unfinished.replace(path)
