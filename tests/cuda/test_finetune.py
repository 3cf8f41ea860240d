"""`examples/finetune.py --device cuda`, on a small model."""

import re

import pytest
import torch

from examples import finetune
from tests.cuda.card import start_afresh
from tests.pretrained import save_small_llama
from tests.software_gpu import card_of
from tests.support import MiB

pytestmark = [pytest.mark.software_gpu, pytest.mark.usefixtures("timeless")]


@pytest.fixture
def run(tmp_path, capsys):
    """Returns the hash of the weights, the reserved MiB and the whole output."""
    model_dir = save_small_llama(tmp_path, width=256, layers=10)

    def run(*argv):
        start_afresh()
        assert finetune.main(["--model", str(model_dir), "--device", "cuda", "--steps", "9", *argv]) == 0
        out = capsys.readouterr().out
        digest, peak_mib = re.search(r"weights (\w+), peak memory (\d+) MiB", out).groups()
        return digest, int(peak_mib), out

    return run


def test_it_gets_the_plain_weights_in_checkpointings_memory_and_in_less(run):
    plain, plain_mib, _ = run("--plain")
    _, least_mib, _ = run("--checkpointing")
    assert least_mib < plain_mib

    digest, peak_mib, out = run("--no-manage", "--budget", f"{least_mib}MiB")
    assert digest == plain and peak_mib <= least_mib

    with card_of((least_mib - 24) * MiB):
        with pytest.raises(torch.OutOfMemoryError):
            run("--checkpointing")
        digest, _, out = run("--budget", "90%")
    assert digest == plain and "in a tier" in out


def test_a_run_that_is_stopped_resumes_to_the_same_weights(run, tmp_path):
    managed = "--batch-size", "1", "--length", "32", "--budget", "90%", "--state", str(tmp_path / "run.pt")
    plain, _, _ = run("--plain", "--steps", "3", *managed[:4])
    with card_of(52 * MiB):
        run(*managed, "--steps", "2", "--save-every", "2")
        digest, _, out = run(*managed, "--steps", "3")
    assert digest == plain and "resumed after step 2" in out
