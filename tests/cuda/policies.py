"""Policies that bring about both replays and transfers, whatever the planner makes of the device's times."""

import itertools

import torch

from recomputed import CheckpointPolicy


def in_turn():
    """Drops, offloads and keeps in turn."""
    answers = itertools.cycle(
        [CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.PREFER_CPU_OFFLOAD, CheckpointPolicy.PREFER_SAVE]
    )
    return lambda saved: next(answers)


def by_op(saved):
    """The same answers in every step."""
    is_product = saved.op is torch.ops.aten.addmm.default
    return CheckpointPolicy.PREFER_CPU_OFFLOAD if is_product else CheckpointPolicy.PREFER_RECOMPUTE
