"""`python -m recomputed forecast`. `tests/cuda/test_forecast.py` sets its figures against the allocator's."""

import json
import subprocess
import sys

import pytest

from recomputed._forecast import command, model
from tests.support import MiB

transformers = pytest.importorskip("transformers")

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 2048,
}
WEIGHT_BYTES = 2 * (2 * (4 * 1024 * 1024 + 3 * 1024 * 4096) + 2 * 2048 * 1024)


def folder_with(path, encoding="utf-8", **changes):
    (path / "config.json").write_text(json.dumps(CONFIG | changes), encoding=encoding)
    return str(path)


def test_a_card_that_is_smaller_than_the_state_gets_manage_and_no_code_of_the_models_is_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    folder = folder_with(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model", "AutoConfig": "own.Config"})
    options = ["--tokens", "1,024", "--card", "200 mib", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "recomputed", "forecast", folder, *options], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    found = json.loads(done.stdout)
    assert found["plain_bytes"] > found["least_total_bytes"] > 4 * WEIGHT_BYTES
    assert found["checkpointed_bytes"] >= found["least_total_bytes"]
    assert found["least_managed_bytes"] < found["usable_bytes"] < 200 * MiB
    assert [way for way, fits in found["fits"].items() if fits] == ["manage"]
    assert found["host_bytes"]["manage"] >= 4 * WEIGHT_BYTES - 200 * MiB
    assert 'scheduler.manage(model, optimizer, device="cuda")' in found["lines"]
    compile("\n".join(found["lines"]), "the lines to paste", "exec")
    assert not (tmp_path / "ran").exists()


def test_the_page_says_what_is_modelled_and_what_is_a_bound(tmp_path, capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_local_experts": 4}
    folder = folder_with(tmp_path, model_type="mixtral", **sizes)
    assert command.main([folder, "--tokens", "64", "--card", "1GiB"]) == 0
    out = capsys.readouterr().out
    assert "modelled, not measured" in out and "upper bound" in out and "The plain loop fits" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_save_it(tmp_path, encoding):
    assert model.read_config(f" {folder_with(tmp_path, encoding)}/ ") == CONFIG


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        (None, "Name a folder that has the model's config.json"),
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "unheard_of", "auto_map": {}}, "runs no code from a model's repository"),
        ({"model_type": "vit"}, "is no language model"),
        ({"model_type": "gpt2", "n_positions": 32}, "at most 32 tokens"),
    ],
)
def test_a_model_that_cannot_be_forecast_gets_the_cause(tmp_path, capsys, changes, remedy):
    folder = folder_with(tmp_path, **changes) if changes else str(tmp_path)
    assert command.main([folder, "--tokens", "64", "--card", "1GiB"]) == 2
    assert remedy in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("--card", "24", "without a unit"),
        ("--card", "90%", "24GiB"),
        ("--tokens", "4k", "4096 or 4000"),
        ("--batch", "0", "above 0"),
        ("--dtype", "int4", "bfloat16"),
    ],
)
def test_an_ambiguous_or_wrong_option_is_refused(capsys, option, value, remedy):
    with pytest.raises(SystemExit):
        command.main(["any", "--tokens", "64", "--card", "1GiB", option, value])
    assert remedy in capsys.readouterr().err.splitlines()[-1]
