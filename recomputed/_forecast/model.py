"""Builds a `transformers` model from its config, with no weights and with none of its repository's code."""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# Each of these can name code to fetch and run, or kernels that the modelled card does not have.
_IGNORED = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


class InputError(Exception):
    """Its message is all that the user needs."""


def _library(name: str, install: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"This needs {error.name}. Install it with `pip install {install}`.") from None


def read_config(given: str) -> dict[str, Any]:
    path = Path(given.strip()).expanduser()
    if not path.exists():
        return _download_config(given.strip())
    path = path if path.is_file() else path / "config.json"
    try:
        settings = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Name a folder that has the model's config.json."
        ) from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Name the model's own config.json.") from None
    return settings if isinstance(settings, dict) else {}


def _download_config(name: str) -> dict[str, Any]:
    hub = _library("huggingface_hub", "transformers")
    try:
        return read_config(hub.hf_hub_download(name, "config.json"))
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        raise InputError(
            f"{name!r} is no folder here, and Hugging Face gave no config.json for it "
            f"({type(error).__name__}). Check the name and the connection, run `hf auth login` for a gated "
            "model, or name a folder."
        ) from None


def parse_config(settings: dict[str, Any], tokens: int) -> Any:
    known, kind = _library("transformers", "transformers").CONFIG_MAPPING, settings.get("model_type")
    if not isinstance(kind, str):
        raise InputError("This config has no model_type. Name the config.json of a transformers model.")
    if kind not in known:
        remedy = "A forecast runs no code from a model's repository. " * ("auto_map" in settings)
        raise InputError(
            f"The installed transformers does not know the model type {kind!r}. {remedy}Upgrade "
            "transformers, or name a model of the same shape that it knows."
        )
    try:
        config = known[kind].from_dict(_without_ignored(settings))
    except Exception as error:  # Each config checks its fields in its own way.
        raise InputError(f"transformers refuses this config: {error}") from None
    text = config.get_text_config()
    text.use_cache = config.use_cache = False
    most = getattr(text, "max_position_embeddings", None)
    if most and 0 < most < tokens and not getattr(text, "rope_parameters", None):
        raise InputError(
            f"This model takes at most {most} tokens in a sequence. Lower --tokens, and raise --batch."
        )
    return config


def _without_ignored(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_ignored(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if not any(ignored in name for ignored in _IGNORED)
    }


def class_name(config: Any) -> str:
    """Of the `Auto` class that gives it a language model's loss."""
    transformers = _library("transformers", "transformers")
    is_masked = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in config.architectures or ())
    options = [
        (
            "AutoModelForSeq2SeqLM",
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            config.is_encoder_decoder,
        ),
        ("AutoModelForCausalLM", transformers.MODEL_FOR_CAUSAL_LM_MAPPING, not is_masked),
        ("AutoModelForMaskedLM", transformers.MODEL_FOR_MASKED_LM_MAPPING, True),
        ("AutoModelForImageTextToText", transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, True),
    ]
    for name, mapping, suits in options:
        if suits and type(config) in mapping:
            return name
    raise InputError(
        f"{config.model_type!r} is no language model, and a forecast needs one that is trained on tokens. "
        "For other models, run recomputed.estimate on the card."
    )


def build(config: Any, dtype: torch.dtype, lora_rank: int | None) -> Any:
    """Call it with the modelled card in place."""
    transformers = _library("transformers", "transformers")
    peft = _library("peft", "peft") if lora_rank else None
    # Some initialisers draw until all their numbers are in range.
    with importlib.import_module("transformers.initialization").no_init_weights():
        model = getattr(transformers, class_name(config)).from_config(
            config, dtype=dtype, trust_remote_code=False
        )
    model.tie_weights()
    if peft is not None:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=lora_rank, target_modules="all-linear")
        ).base_model.model
    return model.train()


@contextlib.contextmanager
def checkpointing(model: Any) -> Iterator[None]:
    # transformers has renamed it.
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
    yield
    getattr(model, f"{name}_checkpointing_disable")()
    model.disable_input_require_grads()


def routes_tokens(config: Any) -> bool:
    return any("expert" in name and value for name, value in config.get_text_config().to_dict().items())


def stacks_of_layers(model: torch.nn.Module) -> list[torch.nn.ModuleList]:
    """The outermost lists of modules."""
    found: list[torch.nn.ModuleList] = []
    for child in model.children():
        found += [child] if isinstance(child, torch.nn.ModuleList) else stacks_of_layers(child)
    return found
