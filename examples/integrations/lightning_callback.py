"""Trains with Lightning."""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from examples.integrations.model import make_batches, make_model
from recomputed import MemoryBudget, RecomputeScheduler, Report
from recomputed.integrations.lightning import RecomputeCallback


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()

    def training_step(self, batch: Tensor) -> Tensor:
        return F.mse_loss(self.model(batch), batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> Report:
    scheduler = RecomputeScheduler(MemoryBudget(activations="2MiB"))
    trainer = lightning.Trainer(
        callbacks=[RecomputeCallback(scheduler)],
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Autoencoder(), DataLoader(make_batches(), batch_size=None))
    return scheduler.report()


if __name__ == "__main__":
    print(main())
