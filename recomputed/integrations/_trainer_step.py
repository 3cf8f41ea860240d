"""Makes a Trainer's largest training step into a function, before `train` has set anything up."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch.utils.data import IterableDataset
from transformers import Trainer

# A stream has no end, so only its start is looked at.
_STREAMED_EXAMPLES, _EXAMPLES_A_LINE = 1_000, 50_000


@contextlib.contextmanager
def prepared(
    trainer: Trainer, use_regions: Callable[[torch.nn.Module], None], *, progress: bool
) -> Iterator[Callable[[], None]]:
    model: Any = trainer.model
    device = trainer.args.device
    if device.type != "cpu" and all(weight.is_cpu for weight in model.parameters()):
        raise ValueError(
            f"estimate() runs the step, and this model has not fitted on {device}. `python -m recomputed "
            "forecast` answers with no card, and attach(trainer, scheduler, manage=True) trains it."
        )
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.train()
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.enter_context(torch.random.fork_rng([device] * (device.type == "cuda")))
        batch = trainer._prepare_inputs(_longest_batch(trainer, progress))
        if trainer.optimizer is None:
            undo.callback(setattr, trainer, "optimizer", None)
            trainer.create_optimizer()
        # transformers has renamed it.
        name = (
            "activation_checkpointing"
            if hasattr(model, "activation_checkpointing_enable")
            else "gradient_checkpointing"
        )
        if getattr(trainer.args, name) and not getattr(model, f"is_{name}"):
            getattr(model, f"{name}_enable")()
            undo.callback(getattr(model, f"{name}_disable"))
        use_regions(model)

        def step() -> None:
            with trainer.accelerator.autocast(), trainer.compute_loss_context_manager():
                loss: Any = trainer.compute_loss(model, dict(batch))
            loss.backward()

        yield step


def _longest_batch(trainer: Trainer, progress: bool) -> Any:
    loader: Any = trainer.get_train_dataloader()
    data = loader.dataset
    if isinstance(data, IterableDataset):
        return max(itertools.islice(loader, _STREAMED_EXAMPLES // trainer._train_batch_size + 1), key=_size)

    def examples() -> Iterator[Any]:
        for index in range(len(data)):
            if progress and not index % _EXAMPLES_A_LINE:
                print(
                    f"estimate: looking for the longest examples, at {index} of {len(data)}", file=sys.stderr
                )
            yield data[index]

    if not (longest := heapq.nlargest(trainer._train_batch_size, examples(), key=_size)):
        raise ValueError("The trainer's train_dataset is empty. Give it at least one example.")
    return loader.collate_fn(longest)


def _size(part: Any) -> int:
    """How many numbers or characters it has."""
    if isinstance(part, Mapping):
        return sum(map(_size, part.values()))
    if isinstance(part, Sequence):
        return (
            len(part)
            if not part or isinstance(part[0], int | float) or isinstance(part, str)
            else sum(map(_size, part))
        )
    return int(numpy.prod(getattr(part, "shape", 1)))
