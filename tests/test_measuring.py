"""The measuring that the benchmarks share."""

import mmap
import os
from functools import partial

import pytest
import torch

from examples.benchmarks import isolation, peak
from examples.benchmarks.workload import Workload


@pytest.mark.parametrize("has_proc", [True, False])
def test_the_peak_counts_what_the_block_touched(has_proc, monkeypatch, tmp_path):
    if not has_proc:
        monkeypatch.setattr(peak, "_CLEAR_REFS", tmp_path / "missing" / "clear_refs")
    torch.ones(256 * peak.MiB, dtype=torch.uint8)  # An earlier, higher peak.
    with peak.watch_peak(torch.device("cpu")) as seen:
        # Fresh pages: malloc might hand out ones that earlier tests left resident.
        held = torch.frombuffer(mmap.mmap(-1, 64 * peak.MiB, mmap.MAP_PRIVATE), dtype=torch.uint8).fill_(1)
    assert 0.9 * held.nbytes < seen.above_idle_bytes < 2 * held.nbytes
    assert has_proc or "samples" in seen.source


def test_a_fresh_process_has_only_the_malloc_settings_asked_for(monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    before = dict(os.environ)
    read = partial(eval, "{k: v for k, v in __import__('os').environ.items() if k.startswith('MALLOC_')}")
    assert isolation.in_fresh_process(read, isolation.MALLOC_FOR_TIME) == isolation.MALLOC_FOR_TIME
    assert dict(os.environ) == before


def test_saved_bytes_count_each_storage_once_and_no_weights():
    model = torch.nn.Linear(8, 8)
    batch = torch.ones(4, 8, requires_grad=True)

    def loss_of(x):
        y = model(x).exp()  # The matmul saves x and the weight, and exp saves y.
        return (y * y).sum()

    assert Workload(model, [], loss_of, batch, batch).saved_bytes() == 2 * batch.nbytes
