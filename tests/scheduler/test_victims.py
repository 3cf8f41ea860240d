"""What the ledger evicts when no plan tells it."""

import torch

from tests.models import WIDTH, Stack, train
from tests.support import assert_exact, saved_bytes, scheduler_with


def test_among_equals_it_drops_what_backward_needs_last():
    model = Stack(layers=12)
    report = assert_exact(model, train(256), scheduler_with(saved_bytes(model, train(256)) * 3 // 4))
    dropped = sorted(int(each.name.split(".")[1]) for each in report.modules if each.recomputed_bytes)
    assert dropped and dropped[-1] < 9


def test_it_drops_a_cheap_result_before_a_matmuls():
    def step(model):
        x = torch.randn(256, WIDTH)
        for linear in model:
            x = linear(x).sin()
        x.sum().backward()

    model = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(12))
    scheduler = scheduler_with(saved_bytes(model, step) * 3 // 4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        assert_exact(model, step, scheduler)
    replays = (event for event in profile.events() if event.name == "recomputed::replay")
    assert {child.name for event in replays for child in event.cpu_children} == {"aten::sin"}
