"""Models as people fine-tune them: quantized, fused, compiled, recurrent and others."""

from __future__ import annotations

import logging
import tempfile
from dataclasses import replace

import torch
from torch import Tensor, nn

from examples.benchmarks.fused import fuse
from examples.benchmarks.models import LAYERS, REFERENCE, build_llama
from examples.benchmarks.workload import Workload


def _layers(tiny: bool) -> int:
    return 4 if tiny else LAYERS


def build_qlora(tiny: bool) -> Workload:
    """The reference Llama in 4 bits, with LoRA on every linear layer."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    plain = build_llama(tiny, _layers(tiny))
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with tempfile.TemporaryDirectory() as folder:
        plain.model.save_pretrained(folder)
        llama = transformers.LlamaForCausalLM.from_pretrained(
            folder, quantization_config=four_bits, device_map="cpu"
        )
    lora = peft.LoraConfig(r=8, target_modules="all-linear", lora_dropout=0.05, init_lora_weights=False)
    model = peft.get_peft_model(llama, lora).train()
    return replace(
        plain,
        model=model,
        layers=list(llama.model.layers),
        loss_of=lambda batch: model(input_ids=batch, labels=batch).loss,
    )


def build_fused(tiny: bool) -> Workload:
    workload = build_llama(tiny, _layers(tiny))
    fuse(workload.model)
    return workload


def build_compiled(tiny: bool) -> Workload:
    workload = build_llama(tiny, _layers(tiny))
    for layer in workload.layers:
        layer.forward = torch.compile(
            layer.forward, backend="aot_eager" if tiny else "inductor", dynamic=False
        )
    # Only the real batch takes the same code paths.
    return replace(workload, small_batch=workload.batch)


class _Steps(nn.Module):
    """The stretch of time steps that a user would checkpoint."""

    def __init__(self, cell: nn.LSTMCell) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, inputs: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        for x in inputs:
            hidden, memory = self.cell(x, (hidden, memory))
        return hidden, memory


def build_lstm(tiny: bool) -> Workload:
    width, sequences, stretch = (32, 16, 4) if tiny else (256, 256, 12)
    torch.manual_seed(0)
    cell = nn.LSTMCell(width, width)
    stretches = [_Steps(cell) for _ in range(_layers(tiny))]
    inputs = torch.randn(stretch * len(stretches), sequences, width)

    def loss_of(batch: Tensor) -> Tensor:
        hidden = memory = batch.new_zeros(batch.shape[1:])
        for steps, part in zip(stretches, batch.split(stretch), strict=True):
            hidden, memory = steps(part, hidden, memory)
        return hidden.square().mean()

    return Workload(cell, stretches, loss_of, inputs, inputs[:, :1])


def build_vit(tiny: bool) -> Workload:
    from transformers import ViTConfig, ViTForImageClassification

    width, side, count = (32, 32, 4) if tiny else (REFERENCE.hidden, 224, 6)
    torch.manual_seed(0)
    config = ViTConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=_layers(tiny),
        num_attention_heads=2 if tiny else REFERENCE.heads,
        image_size=side,
        patch_size=8 if tiny else 16,
        num_labels=10,
    )
    model = ViTForImageClassification(config)
    images = torch.randn(count, 3, side, side)
    layers = [module for module in model.modules() if type(module).__name__ == "ViTLayer"]
    return Workload(
        model, layers, lambda batch: model(batch, labels=torch.arange(len(batch))).loss, images, images[:1]
    )


def build_t5(tiny: bool) -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    width, vocabulary, sequences, length = (32, 64, 2, 16) if tiny else (256, 2048, 4, 192)
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=width // 4,
        d_ff=4 * width,
        num_layers=_layers(tiny) // 2,
        num_heads=4,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = T5ForConditionalGeneration(config)
    tokens = torch.randint(vocabulary, (sequences, length))
    layers = [*model.encoder.block, *model.decoder.block]
    return Workload(
        model, layers, lambda batch: model(input_ids=batch, labels=batch).loss, tokens, tokens[:1, :8].clone()
    )


WORKLOADS = {
    "qlora": build_qlora,
    "fused": build_fused,
    "compiled": build_compiled,
    "lstm": build_lstm,
    "vit": build_vit,
    "t5": build_t5,
}
