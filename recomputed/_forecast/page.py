"""Writes a forecast out, for a reader or for a program."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from recomputed._budget.sizes import format_bytes
from recomputed._forecast.search import Cost, Forecast

# Pinned memory is not all that the host needs, and a real run may offload a little more.
_HOST_RATIO = 1.25
_MODELLED = (
    "Memory is what torch reserves, with its default allocator. Times are modelled, not measured: they are "
    "for an H100's kernels,\na link of 50 GB/s and this machine's CPU."
)
_ROUTING = (
    "Routing depends on the data. Here every token goes to the same experts, so memory is an upper bound."
)
_QUANTIZED = "The config's quantization is left out, so the real weights are smaller."


class Question(NamedTuple):
    model: str
    class_name: str
    batch: int
    tokens: int
    dtype: torch.dtype
    lora_rank: int | None
    card_bytes: int
    usable_bytes: int
    routes_tokens: bool
    is_quantized: bool


def _ways(found: Forecast) -> dict[str, Cost]:
    return {
        "plain": found.plain,
        "checkpointed": found.checkpointed,
        "scheduler": found.scheduled,
        "manage": found.managed,
    }


def _notes(question: Question) -> list[str]:
    return [_MODELLED, *[_ROUTING] * question.routes_tokens, *[_QUANTIZED] * question.is_quantized]


def _slowdown(cost: Cost, found: Forecast) -> float | None:
    assert found.plain.seconds is not None
    return None if cost.seconds is None else cost.seconds / found.plain.seconds


def as_dict(question: Question, found: Forecast) -> dict[str, Any]:
    ways = _ways(found)
    return {
        "plain_bytes": found.plain.reserved_bytes,
        "checkpointed_bytes": found.checkpointed.reserved_bytes,
        "least_total_bytes": found.scheduled.reserved_bytes,
        "least_managed_bytes": found.managed.reserved_bytes,
        "card_bytes": question.card_bytes,
        "usable_bytes": question.usable_bytes,
        "fits": {way: cost.reserved_bytes <= question.usable_bytes for way, cost in ways.items()},
        "host_bytes": {way: cost.host_bytes for way, cost in ways.items()},
        "modelled_plain_seconds": found.plain.seconds,
        "modelled_slowdown": {way: _slowdown(cost, found) for way, cost in ways.items()},
        "lines": _lines(question, found),
        "notes": [note.replace("\n", " ") for note in _notes(question)],
    }


def as_text(question: Question, found: Forecast) -> str:
    trained = f"LoRA of rank {question.lora_rank}" if question.lora_rank else "all of them trained"
    rows = [("", "card memory", "fits", "host RAM", "modelled time")]
    for (way, cost), lead in zip(_ways(found).items(), ("", "", "from ", "from "), strict=True):
        slowdown = _slowdown(cost, found)
        rows.append(
            (
                way,
                lead + format_bytes(cost.reserved_bytes),
                "yes" if cost.reserved_bytes <= question.usable_bytes else "no",
                format_bytes(cost.host_bytes) if cost.host_bytes else "-",
                "-" if slowdown is None else f"{cost.seconds:.3g} s  {slowdown:.2f}x",
            )
        )
    lines = _lines(question, found)
    if not lines:
        advice = "Nothing fits on this card. Lower --batch or --tokens, and accumulate gradients."
    elif found.plain.reserved_bytes <= question.usable_bytes:
        advice = "The plain loop fits. To stay within the card when a batch is longer:"
    else:
        advice = "To train on this card:"
    return "\n".join(
        [
            f"{question.model}: {found.parameters / 1e9:.3g} billion parameters in "
            f"{str(question.dtype).removeprefix('torch.')}, {trained}, with fused AdamW.",
            f"{question.batch} x {question.tokens} tokens on a card of {format_bytes(question.card_bytes)}, "
            f"of which torch can have {format_bytes(question.usable_bytes)}.",
            "",
            *("{:<13}{:>16}{:>6}{:>12}{:>18}".format(*row) for row in rows),
            "",
            *_notes(question),
            "",
            advice,
            *([""] if lines else []),
            *(f"    {line}".rstrip() for line in lines),
        ]
    )


def _lines(question: Question, found: Forecast) -> list[str]:
    cost = found.scheduled if found.scheduled.host_bytes is not None else found.managed
    if cost.host_bytes is None:
        return []
    manages, rank = cost is found.managed, question.lora_rank
    host = f', host="{format_bytes(_HOST_RATIO * cost.host_bytes)}"' * bool(cost.host_bytes)
    return [
        "import torch",
        *["from peft import LoraConfig, get_peft_model"] * bool(rank),
        "from recomputed import MemoryBudget, RecomputeScheduler",
        f"from transformers import {question.class_name}",
        "",
        f"model = {question.class_name}.from_pretrained({question.model!r}, dtype={question.dtype}).train()",
        "model.config.use_cache = False",
        *[f'model = get_peft_model(model, LoraConfig(r={rank}, target_modules="all-linear"))'] * bool(rank),
        f'scheduler = RecomputeScheduler(MemoryBudget(total="{question.usable_bytes >> 20} MiB"{host}))',
        *["model.cuda()"] * (not manages),
        "optimizer = torch.optim.AdamW(model.parameters(), fused=True)",
        *['scheduler.manage(model, optimizer, device="cuda")'] * manages,
        "for batch in loader:  # on the GPU",
        "    with scheduler:",
        "        model(**batch).loss.backward()",
        "    optimizer.step()",
        "    optimizer.zero_grad()",
    ]
