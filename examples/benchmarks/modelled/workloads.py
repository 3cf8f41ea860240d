"""Full-size models in bf16, from `transformers` and `peft`. Build them with the modelled device in place."""

from __future__ import annotations

import torch
import transformers
from torch import nn

from examples.benchmarks.fused import fuse
from examples.benchmarks.workload import Workload

_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
_LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11_008, "num_hidden_layers": 32, "vocab_size": 32_000}
_LLAMA_8B = {**_LLAMA_7B, "intermediate_size": 14_336, "vocab_size": 128_256}
_QWEN_32B = {"hidden_size": 5120, "intermediate_size": 27_648, "num_hidden_layers": 64, "vocab_size": 152_064}


def _language_model(tiny: bool, sequences: int, **sizes: int) -> Workload:
    if tiny:
        sizes["num_hidden_layers"] = 3
    config = transformers.LlamaConfig(use_cache=False, **{"num_attention_heads": 32, **sizes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.zeros(sequences, 2048, dtype=torch.int64)
    return Workload(
        model, list(model.model.layers), lambda x: model(input_ids=x, labels=x).loss, tokens, tokens
    )


def build_llama(tiny: bool) -> Workload:
    """The shape of Llama-3.2-1B, on 8 x 2,048 tokens."""
    return _language_model(tiny, 8, num_key_value_heads=8, tie_word_embeddings=True, **_LLAMA_1B)


def build_llama_8b(tiny: bool) -> Workload:
    """The shape of Llama-3.1-8B, on 8 x 2,048 tokens."""
    return _language_model(tiny, 8, num_key_value_heads=8, **_LLAMA_8B)


def build_fused(tiny: bool) -> Workload:
    workload = build_llama(tiny)
    fuse(workload.model)
    return workload


def _with_lora(workload: Workload) -> Workload:
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), workload.model)
    return workload


def build_lora(tiny: bool) -> Workload:
    """The shape of Llama-2-7B with LoRA on every linear layer, on 2,048 tokens."""
    return _with_lora(_language_model(tiny, 1, **_LLAMA_7B))


def build_lora_32b(tiny: bool) -> Workload:
    """The sizes of Qwen2.5-32B with LoRA on every linear layer, on 4 x 2,048 tokens."""
    return _with_lora(_language_model(tiny, 4, num_attention_heads=40, num_key_value_heads=8, **_QWEN_32B))


def _classifier(model: nn.Module, layer: str, count: int) -> Workload:
    model = model.to(torch.bfloat16)
    images, labels = (
        torch.empty(count, 3, 224, 224, dtype=torch.bfloat16),
        torch.zeros(count, dtype=torch.int64),
    )
    layers = [module for module in model.modules() if type(module).__name__ == layer]
    return Workload(model, layers, lambda batch: model(batch, labels=labels).loss, images, images)


def build_vit(tiny: bool) -> Workload:
    """ViT-B/16, on 64 images."""
    config = transformers.ViTConfig(num_labels=1000, num_hidden_layers=3 if tiny else 12)
    return _classifier(transformers.ViTForImageClassification(config), "ViTLayer", 64)


def build_resnet(tiny: bool) -> Workload:
    """ResNet-50, on 64 images."""
    config = transformers.ResNetConfig(num_labels=1000, depths=[2, 1, 1, 1] if tiny else [3, 4, 6, 3])
    return _classifier(transformers.ResNetForImageClassification(config), "ResNetBottleNeckLayer", 64)


WORKLOADS = {
    "llama": build_llama,
    "fused": build_fused,
    "lora": build_lora,
    "vit": build_vit,
    "resnet": build_resnet,
}
