"""Whole models under half of what they save."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.models import ConvNet, Decoder, EncoderDecoder, MixtureOfExperts, Stack, train
from tests.support import KiB, assert_exact, saved_bytes, scheduler_with

MODELS = [Decoder, EncoderDecoder, ConvNet, MixtureOfExperts]


def under_autocast(length, device, enabled):
    def step(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            loss = model(length)
        loss.backward()

    return step


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("kind", MODELS)
def test_half_the_memory_with_no_tier_and_changing_shapes(kind, autocast, device):
    model = kind().to(device)
    budget = saved_bytes(model, under_autocast(28, device, autocast)) // 2
    scheduler = scheduler_with(budget)
    for length in (28, 20, 32, 24, 28):
        report = assert_exact(model, under_autocast(length, device, autocast), scheduler, within=budget)
        assert report.recomputed_bytes > 0
        assert report.offloaded_bytes == report.disk_written_bytes == 0


@pytest.mark.parametrize("kind", MODELS)
def test_a_quarter_of_the_memory_with_a_tier(kind, device):
    model = kind().to(device)
    budget = saved_bytes(model, train(32)) // 4
    report = assert_exact(model, train(32), scheduler_with(budget, disk="64MiB"), steps=3, within=budget)
    assert report.recomputed_bytes + report.offloaded_bytes >= 2 * budget


def count_matmuls(step):
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        step()
    return sum(event.name == "aten::mm" for event in trace.events())


def test_a_deep_bf16_llama_fits_its_first_step_with_about_one_more_forward():
    transformers = pytest.importorskip("transformers")
    layers, tokens, width = 24, torch.randint(64, (2, 64)), 64

    def llama(count):
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=176,
            num_hidden_layers=count,
            num_attention_heads=2,
            vocab_size=64,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config).bfloat16()

    def step(model):
        model(input_ids=tokens, labels=tokens).loss.backward()

    model = llama(layers)
    one_block = saved_bytes(llama(2), step) - saved_bytes(llama(1), step)
    budget = int(1.3 * (layers * tokens.numel() * width * 2 + one_block))
    assert_exact(model, step, scheduler_with(budget), within=budget)

    def first_step(activations):
        with scheduler_with(activations):
            step(model)

    with torch.no_grad():
        forward = count_matmuls(lambda: model(input_ids=tokens))
    # The profiler lists an op twice under a dispatch mode, so the baseline has one too.
    replayed = count_matmuls(lambda: first_step(budget)) - count_matmuls(lambda: first_step("1GiB"))
    assert 0.5 * forward < replayed <= 1.3 * forward


def test_a_thousand_layers_hit_no_recursion_limit(device):
    model = Stack(layers=1000, width=16).to(device)
    report = assert_exact(model, train(16), scheduler_with(200 * KiB), steps=2)
    assert report.recomputed_bytes > 1700 * KiB
