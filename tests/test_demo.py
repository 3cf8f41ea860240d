"""`python -m recomputed`."""

import os
import subprocess
import sys

import pytest
import torch

from recomputed._demo import command, run


@pytest.fixture
def one_process(monkeypatch):
    monkeypatch.setattr(command, "_train_apart", run.train)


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


def test_one_wrong_bit_fails_the_run(one_process, monkeypatch, capsys):
    def step(self, real=run.Run.step):
        result = real(self)
        self.model.head.weight.grad.view(torch.int32)[-1, -1] ^= self._scope is self.scheduler
        return result

    monkeypatch.setattr(run.Run, "step", step)
    assert command.main(["--tiny", "--device", "cpu"]) == 1
    out, err = capsys.readouterr()
    assert out.count("DIFFERENT") == 1
    assert "Gradients differ from plain in: scheduled." in err


def test_a_budget_that_cannot_be_met_is_reported(one_process, capsys):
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
