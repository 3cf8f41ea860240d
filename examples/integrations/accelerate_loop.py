"""Trains with Accelerate, which needs no adapter: the block goes around forward and backward."""

import contextlib

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from examples.integrations.model import make_batches, make_model
from recomputed import MemoryBudget, RecomputeScheduler, Report


def train(scheduler: RecomputeScheduler | contextlib.nullcontext[None]) -> nn.Module:
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    model = make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for batch in make_batches(4):
        batch = batch.to(accelerator.device)
        with accelerator.accumulate(model):
            with scheduler:
                accelerator.backward(F.mse_loss(model(batch), batch))
            optimizer.step()
            optimizer.zero_grad()
    return model


def main() -> Report:
    scheduler = RecomputeScheduler(MemoryBudget(activations="2MiB"))
    train(scheduler)
    return scheduler.report()


if __name__ == "__main__":
    print(main())
