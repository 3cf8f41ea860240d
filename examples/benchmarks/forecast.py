"""Sets `python -m recomputed forecast` against what the CUDA allocator reserves.

The models are small ones of many families. It needs a GPU, or the software one. The two least budgets are
tried a twentieth above the forecast, where they should fit, and a twentieth below it, where they should not.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers

from examples.benchmarks.cli import print_table, progress
from recomputed import BudgetError, RecomputeScheduler

_SIZES = {
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "vocab_size": 16_384,
    "pad_token_id": 0,
}
_GATED = {**_SIZES, "intermediate_size": 1024, "num_key_value_heads": 2}
FAMILIES = {
    "qwen3": {**_GATED, "head_dim": 64, "tie_word_embeddings": True},
    "gpt2": _SIZES,
    "phi3": _GATED,
    "gpt_neox": {**_SIZES, "intermediate_size": 1536},
    "gemma3_text": {**_GATED, "head_dim": 64, "sliding_window": 128},
    "opt": {**_SIZES, "ffn_dim": 1536, "word_embed_proj_dim": 384},
    "mistral": _GATED,
    "mixtral": {**_GATED, "num_local_experts": 4},
}
BATCH, TOKENS, LOOPS, MARGIN = 2, 256, 3, 0.05


def reserved_bytes(config: Any, lora: int | None, way: str, total_bytes: int = 0) -> int | None:
    """`None` if the loop does not fit."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))
    if way == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW((model if way == "managed" else model.cuda()).parameters(), fused=True)
    with (
        contextlib.closing(RecomputeScheduler(total_bytes or None)) as scheduler,
        contextlib.suppress(BudgetError),
    ):
        if way == "managed":
            scheduler.manage(model, optimizer, device="cuda")
        tokens = torch.randint(1, config.vocab_size, (BATCH, TOKENS), device="cuda")
        for _ in range(LOOPS):
            with scheduler if total_bytes else contextlib.nullcontext():
                model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        peak_bytes = torch.cuda.max_memory_reserved()
        return None if 0 < total_bytes < peak_bytes else peak_bytes
    return None


def forecast(config: Any, lora: int | None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        options = f"--batch {BATCH} --tokens {TOKENS} --card 2GiB --json" + f" --lora {lora}" * bool(lora)
        command = [sys.executable, "-m", "recomputed", "forecast", folder, *options.split()]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(family: str, lora: int | None) -> list[str]:
    progress(family)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    found, row = forecast(config, lora), [family + ", LoRA" * bool(lora)]
    for way in ("plain", "checkpointed"):
        row.append(f"{found[f'{way}_bytes'] >> 20} / {reserved_bytes(config, lora, way) >> 20}")
    for way in ("total", "managed"):
        nbytes = found[f"least_{way}_bytes"]
        fits = [reserved_bytes(config, lora, way, int(nbytes * ratio)) for ratio in (1 + MARGIN, 1 - MARGIN)]
        row.append(f"{nbytes >> 20}: " + " / ".join("fits" if each else "fails" for each in fits))
    return row


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", choices=FAMILIES, help="can be repeated (default: all)")
    parser.add_argument("--lora", type=int, metavar="RANK")
    args = parser.parse_args(argv)
    with warnings.catch_warnings(action="ignore"):
        rows = [compare(family, args.lora) for family in args.family or FAMILIES]
    header = [
        "Family",
        "Plain MiB: forecast / reserved",
        "Checkpointed",
        "Least total: above / below",
        "Least managed",
    ]
    print_table("The forecast", header, rows, f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
