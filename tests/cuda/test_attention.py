"""CUDA's attention kernels return seeds that they have not filled. A replay's may differ."""

import contextlib
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from recomputed import CheckpointPolicy
from tests.support import always, assert_exact, saved_bytes, scheduler_with

KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
LENGTH, WIDTH, STEPS = 40, 32, 6


class Attending(nn.Module):
    def __init__(self, dropout=0.0, after=torch.sin):
        super().__init__()
        self.project, self.dropout, self.after = nn.Linear(WIDTH, 3 * WIDTH), dropout, after

    def forward(self, x):
        query, key, value = self.project(x).chunk(3, -1)
        return self.after(F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout))


def layers(count=4, **options):
    return nn.Sequential(*(Attending(**options) for _ in range(count))).to("cuda", torch.bfloat16)


def step_with(kernel):
    def step(model):
        with sdpa_kernel(kernel):
            model(torch.randn(2, 2, LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)).sum().backward()

    return step


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_attention_is_recomputed(kernel, dropout, caplog):
    def policy(saved):
        is_attention = "attention" in str(saved.op)
        return CheckpointPolicy.MUST_RECOMPUTE if is_attention else CheckpointPolicy.PREFER_SAVE

    model = layers(dropout=dropout)
    with caplog.at_level(logging.INFO, "recomputed"), contextlib.closing(scheduler_with(policy=policy)) as it:
        report = assert_exact(model, step_with(kernel), it, STEPS)
    assert report.recomputed_bytes >= len(model) * 4 * LENGTH * WIDTH * 2
    assert "other bytes" not in caplog.text


def scaled_without_a_recipe(x):
    with torch.no_grad():
        scale = x.float().repeat(1, 1, 1, 8).cos()
    return (x.repeat(1, 1, 1, 8) * scale)[..., :WIDTH].to(x.dtype)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_a_block_that_becomes_a_region_may_hold_attention(kernel, caplog):
    model, step = layers(12, after=scaled_without_a_recipe), step_with(kernel)
    scheduler = scheduler_with(saved_bytes(model, step) // 2, policy=always(None))
    with caplog.at_level(logging.INFO, "recomputed"):
        assert_exact(model, step, scheduler, STEPS)
    assert "becomes a region" in caplog.text and "other bytes" not in caplog.text
