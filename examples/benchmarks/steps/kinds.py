"""Kinds of training step, on tensors so small that arithmetic is next to free.

A kind takes a `Variant`, and returns a model and a function that runs one step. Whoever calls either seeds
torch and `random` first.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers
from torch import Tensor, nn

import recomputed

WIDTH, VOCABULARY, LENGTH = 32, 64, 16
SIZES: dict[str, Any] = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 12,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "use_cache": False}

Stepper = tuple[nn.Module, Callable[[], object]]


@dataclass
class Variant:
    """Plain, with torch's checkpoint on every block, or under a scheduler."""

    is_checkpointed: bool = False
    scheduler: recomputed.RecomputeScheduler | None = None

    @property
    def scope(self) -> Any:
        return self.scheduler or contextlib.nullcontext()

    def prepare(self, model: Any) -> Any:
        if self.is_checkpointed:
            # Newer versions of transformers have the first name, and warn of the second.
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
        return model.train()

    def stepper(self, model: nn.Module, batch: Callable[[], dict[str, Tensor]]) -> Stepper:
        def step() -> None:
            inputs = batch()
            with self.scope:
                model(**inputs).loss.backward()

        return model, step


def llama(variant: Variant) -> Any:
    return variant.prepare(transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)))


def text(length: int = LENGTH) -> dict[str, Tensor]:
    tokens = torch.randint(VOCABULARY, (1, length))
    return {"input_ids": tokens, "labels": tokens}


def repeat(variant: Variant) -> Stepper:
    """The same shapes in every step."""
    return variant.stepper(llama(variant), text)


def lengths(variant: Variant) -> Stepper:
    """Another length and padding mask in every step."""

    def padded() -> dict[str, Tensor]:
        length = random.randint(8, 32)
        tokens = torch.randint(VOCABULARY, (2, length))
        mask = torch.arange(length) < torch.tensor([[length], [random.randint(2, length)]])
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}

    return variant.stepper(llama(variant), padded)


def prefetch(variant: Variant) -> Stepper:
    """A prefetch between forward and backward."""
    model = llama(variant)

    def step() -> None:
        inputs = text()
        with variant.scope:
            loss = model(**inputs).loss
            if variant.scheduler:
                variant.scheduler.prefetch().wait()
            loss.backward()

    return model, step


def awaited(variant: Variant) -> Stepper:
    """An asyncio loop with a prefetch hook. Every variant runs backward on another thread."""
    model, scheduler, loop = llama(variant), variant.scheduler, asyncio.new_event_loop()
    weakref.finalize(model, loop.close)
    if scheduler:
        scheduler.register_prefetch_hook(collections.deque(maxlen=1).append)

    async def step(inputs: dict[str, Tensor]) -> None:
        async with variant.scope:
            loss = model(**inputs).loss
            await (scheduler.prefetch() if scheduler else asyncio.sleep(0))
            await (scheduler.backward(loss) if scheduler else asyncio.to_thread(loss.backward))

    return model, lambda: loop.run_until_complete(step(text()))


def experts(variant: Variant) -> Stepper:
    """Mixtral with a loop over its experts, of which the router leaves out others in every step."""
    sizes = DECODER | {"num_hidden_layers": 8}
    config = transformers.MixtralConfig(**sizes, num_local_experts=8, experts_implementation="eager")
    return variant.stepper(variant.prepare(transformers.MixtralForCausalLM(config)), lambda: text(8))


def layerdrop(variant: Variant) -> Stepper:
    """OPT, which skips a fifth of its blocks at random."""
    config = transformers.OPTConfig(
        **SIZES, ffn_dim=2 * WIDTH, vocab_size=VOCABULARY, use_cache=False, layerdrop=0.2
    )
    return variant.stepper(variant.prepare(transformers.OPTForCausalLM(config)), text)


def images(variant: Variant) -> Stepper:
    """A text model after none to four passes of an image encoder."""
    config = transformers.ViTConfig(**SIZES | {"num_hidden_layers": 4}, image_size=8, patch_size=4)
    encoder, decoder = variant.prepare(transformers.ViTModel(config, add_pooling_layer=False)), llama(variant)

    def step() -> None:
        pictures, tokens = torch.randn(random.randint(0, 4), 1, 3, 8, 8), text()["input_ids"]
        with variant.scope:
            patches = [encoder(picture).last_hidden_state for picture in pictures]
            embeddings = torch.cat([*patches, decoder.get_input_embeddings()(tokens)], dim=1)
            labels = F.pad(tokens, (sum(part.shape[1] for part in patches), 0), value=-100)
            decoder(inputs_embeds=embeddings, labels=labels).loss.backward()

    return nn.ModuleList([encoder, decoder]), step


def sessions(variant: Variant) -> Stepper:
    """A region around every block, each replayed through its handle before backward asks."""
    model = llama(variant)
    if not variant.scheduler:
        return variant.stepper(model, text)
    _make_regions(model.model.layers)

    def step() -> None:
        inputs = text()
        with variant.scope:
            with recomputed.recompute_handle_collector_ctx() as handles:
                loss = model(**inputs).loss
            for handle in reversed(handles):
                recomputed.recompute_handle(handle, "step")
            with recomputed.recompute_session_ctx("step"):
                loss.backward()
            recomputed.clear_recompute_session("step")

    return model, step


def _make_regions(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        block.forward = functools.partial(recomputed.checkpoint, block.forward, use_reentrant=False)


def in_flight(variant: Variant) -> Stepper:
    """Five micro-batches in the order of a 1F1B pipeline stage, with three graphs alive at once."""
    model = llama(variant)

    def step() -> None:
        batches, losses = [text() for _ in range(5)], collections.deque[Tensor]()
        with variant.scope:
            for action in "FFFBFBFBBB":
                if action == "F":
                    losses.append(model(**batches.pop()).loss)
                else:
                    losses.popleft().backward()

    return model, step


def generate(variant: Variant) -> Stepper:
    """Samples eight tokens without gradients inside the block, and then trains on them."""
    model = llama(variant)
    options = {
        "do_sample": True,
        "min_new_tokens": 8,
        "max_new_tokens": 8,
        "use_cache": True,
        "pad_token_id": 0,
    }

    def step() -> None:
        prompt = text(LENGTH - 8)["input_ids"]
        with variant.scope:
            tokens = model.eval().generate(prompt, **options)
            model.train()(tokens, labels=tokens).loss.backward()

    return model, step


Kind = Callable[[Variant], Stepper]
KINDS: dict[str, Kind] = {
    **{
        "repeat": repeat,
        "lengths": lengths,
        "in_flight": in_flight,
        "prefetch": prefetch,
        "asyncio": awaited,
    },
    **{
        "sessions": sessions,
        "experts": experts,
        "layerdrop": layerdrop,
        "images": images,
        "generate": generate,
    },
}
