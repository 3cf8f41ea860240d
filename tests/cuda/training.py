"""Whole training loops, with what the allocator says of each step."""

import contextlib
import dataclasses
import hashlib

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cuda.card import start_afresh


class Residual(nn.Module):
    """Its large tensors have `4 * width` floats for each row."""

    def __init__(self, width, depth):
        super().__init__()
        self.is_checkpointed = False
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )
            for _ in range(depth)
        )

    def forward(self, rows):
        x = torch.randn(rows, self.blocks[0][1].in_features, device="cuda")
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x))
        return x.square().mean()

    def checkpoint_blocks(self):
        self.is_checkpointed = True


class _Pretrained(nn.Module):
    def checkpoint_blocks(self):
        # Newer versions of transformers have the first name, and warn of the second.
        getattr(self.body, "activation_checkpointing_enable", self.body.gradient_checkpointing_enable)()


class Qwen(_Pretrained):
    def __init__(self, width=256, depth=12, vocabulary=2048):
        super().__init__()
        config = transformers.Qwen2Config(
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=depth,
            num_attention_heads=4,
            num_key_value_heads=2,
            vocab_size=vocabulary,
        )
        self.body = transformers.Qwen2ForCausalLM(config)

    def forward(self, length):
        tokens = torch.randint(self.body.config.vocab_size, (2, length), device="cuda")
        return self.body(input_ids=tokens, labels=tokens, use_cache=False).loss


class Vit(_Pretrained):
    def __init__(self, width=128, depth=8):
        super().__init__()
        config = transformers.ViTConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=depth,
            num_attention_heads=2,
            image_size=64,
            patch_size=8,
            num_labels=10,
        )
        self.body = transformers.ViTForImageClassification(config)

    def forward(self, count):
        images = torch.randn(count, 3, 64, 64, device="cuda")
        return self.body(images, labels=torch.randint(10, (count,), device="cuda")).loss


@dataclasses.dataclass
class Run:
    digest: str = ""
    reserved_bytes: int = 0
    #: For each step: how often the allocator gave up, how often it gave memory back, and the report.
    shortages: list = dataclasses.field(default_factory=list)
    frees: list = dataclasses.field(default_factory=list)
    reports: list = dataclasses.field(default_factory=list)


def run_loop(make, sizes, scheduler=None, *, is_checkpointed=False, fused=True):
    """Train a new model on an empty card, with AdamW. Each step's batch has the next of `sizes`."""
    start_afresh()
    torch.manual_seed(0)
    model, run = make().cuda().train(), Run()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    if is_checkpointed:
        model.checkpoint_blocks()
    with contextlib.closing(scheduler) if scheduler else contextlib.nullcontext():
        for size in sizes:
            torch.cuda.reset_accumulated_memory_stats()
            with scheduler or contextlib.nullcontext():
                model(size).backward()
            optimizer.step()
            optimizer.zero_grad()
            stats = torch.cuda.memory_stats()
            run.shortages.append(stats["num_ooms"])
            run.frees.append(stats["num_device_free"])
            run.reports.append(scheduler and scheduler.report())
        run.reserved_bytes = torch.cuda.max_memory_reserved()
        digest = hashlib.sha256()
        for weight in model.parameters():
            digest.update(weight.detach().cpu().numpy().tobytes())
    run.digest = digest.hexdigest()
    return run
