"""`examples/finetune.py`, offline, on a tiny model."""

import codecs
import re

import pytest
import torch

from examples import finetune
from tests.managed.loops import starving
from tests.pretrained import save_small_llama

TEXT = "Crème brûlée\nfor two\n"


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return save_small_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model_dir, capsys):
    def run(*argv):
        common = ["--model", model_dir, "--device", "cpu", "--steps", 3, "--length", 64]
        status = finetune.main([str(arg) for arg in (*common, *argv)])
        return status, *capsys.readouterr()

    return run


def test_a_tight_budget_trains_the_same_weights_as_a_roomy_one(run, tmp_path):
    weights = []
    for activations in ("1MiB", "1GiB"):
        output = tmp_path / activations
        status, out, _ = run("--activations", activations, "--learning-rate", 0.01, "--output", output)
        assert status == 0
        losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", out)]
        assert len(losses) == 3
        assert losses[-1] < losses[0]
        weights.append(finetune.load_model(str(output))[1].state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_managed_loop_trains_the_same_weights_as_checkpointing(run, monkeypatch):
    monkeypatch.setattr("recomputed._state.inventory.LEAST_BYTES", 8192)
    with starving():
        outs = [run(*argv)[1] for argv in (["--budget", "100%"], ["--checkpointing"], ["--steps", 2])]
    managed, checkpointed, shorter = (re.search(r"weights (\w+), peak memory", out)[1] for out in outs)
    assert managed == checkpointed != shorter
    assert outs[0].count("in a tier") == 3


def test_a_run_that_was_stopped_goes_on_to_the_same_weights(run, tmp_path, monkeypatch):
    monkeypatch.setattr("recomputed._state.inventory.LEAST_BYTES", 8192)
    resumable = "--budget", "100%", "--state", tmp_path / "runs/one.pt", "--save-every", 1
    with starving():
        outs = [run(*argv)[1] for argv in ([*resumable, "--steps", 2], resumable, ["--plain"])]
    _, resumed, plain = (re.search(r"weights (\w+), peak memory", out)[1] for out in outs)
    assert resumed == plain and "step 2/3" not in outs[1]
    (tmp_path / "runs/one.pt").write_text("something else")
    status, _, error = run(*resumable)
    assert status == 2 and "is not from a run of this model" in error


def test_a_text_shorter_than_a_sequence_is_used_whole(run, tmp_path):
    (tmp_path / "text").write_text("hello")
    status, out, _ = run("--text", tmp_path / "text")
    assert status == 0
    assert "5 tokens, 2 x 5 a step" in out


def test_a_budget_that_cannot_be_met_is_one_message(run):
    status, _, err = run("--budget", "1MiB")
    assert status == 1
    assert "BudgetError: " in err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_text_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    (tmp_path / "text").write_bytes(("\ufeff" + TEXT.replace("\n", newline)).encode(encoding))
    assert finetune.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("saved", "named"), [("utf-8", None), ("cp1252", "cp1252"), ("utf-16-le", "utf-16-le")]
)
def test_unmarked_text_is_utf8_or_named(saved, named, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode(saved))
    assert finetune.read_text(tmp_path / "text", named) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"a", "too short"),
        (b"one\ncaf\xe9", "line 2 has the byte 0xe9"),
        ("plain".encode("utf-16-le"), "--encoding utf-16-le"),
    ],
)
def test_unusable_text_is_explained(data, message, run, tmp_path):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    status, _, err = run("--text", tmp_path / "text")
    assert status == 2
    assert message in err


def test_unusable_options_are_explained(run, tmp_path):
    file = tmp_path / "file"
    file.write_text("text")
    for argv, message in [
        (["--activations", "lots"], "activations"),
        (["--output", file], "--output"),
        (["--model", tmp_path], "--model"),
        (["--text", file, "--encoding", "klingon"], "--encoding klingon"),
    ]:
        status, _, err = run(*argv)
        assert status == 2
        assert message in err


@pytest.mark.parametrize("argv", [["--device", "gpu"], ["--device", "cuda:99"], ["--steps", "0"]])
def test_bad_values_are_usage_errors(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune.main(argv)
    assert f"argument {argv[0]}: " in capsys.readouterr().err
