"""`python -m recomputed`, and the measuring that the benchmarks share with it."""

import contextlib
import mmap
import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from recomputed._demo import command, isolation, peak
from recomputed._demo.methods import Method, Plain, Runner, run_step
from recomputed._demo.workload import Workload


@pytest.fixture
def one_process(monkeypatch):
    monkeypatch.setattr(isolation, "in_fresh_process", lambda function, malloc: function())


def test_it_runs_without_numpy_or_any_extra(tmp_path):
    blocked = ("numpy", "transformers", "matplotlib")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({blocked}))\n")
    done = subprocess.run(
        [sys.executable, "-m", "recomputed", "--tiny", "--device", "cpu"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [line.split("|")[1:-1] for line in done.stdout.splitlines() if line.startswith("|")]
    verdicts = {row[0].strip(): row[-1].strip() for row in rows}
    assert verdicts["checkpointed"] == verdicts["scheduled"] == "identical"


class OneBitOff(Method):
    @contextlib.contextmanager
    def start(self, workload):
        def step():
            loss = run_step(workload.forward)
            workload.model.head.weight.grad.view(torch.int32)[-1, -1] ^= 1
            return loss

        yield Runner(step)


def test_one_wrong_bit_fails_the_run(one_process, monkeypatch, capsys):
    monkeypatch.setattr(command, "Scheduled", lambda budget: OneBitOff())
    assert command.main(["--tiny", "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    assert out.count("DIFFERENT") == 1
    assert "Gradients differ from plain in: scheduled." in err


def test_a_budget_that_cannot_be_met_is_reported(one_process, monkeypatch, capsys):
    monkeypatch.setattr(command, "Checkpointed", Plain)
    assert command.main(["--tiny", "--device", "cpu", "--activations", "1KiB"]) == 2
    assert "BudgetError: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--device", "gpu"], "'gpu' is not a supported device. Use cpu, cuda or cuda:N."),
        (["--device", "cuda:99"], "cuda:99 is not available"),
        (["--device"], "expected one argument"),
        (["--activations", "lots"], "lots"),
        (["--device", "cpu", "--disk-dir", "no-such-directory"], "no-such-directory"),
    ],
)
def test_bad_options_are_named(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(argv)
    assert message in capsys.readouterr().err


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
