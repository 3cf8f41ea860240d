"""Every benchmark at its tiny size, so that none can rot. Nothing here asserts on a measured figure."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from examples.benchmarks import (
    depth,
    estimate,
    floors,
    gpu,
    growth,
    isolation,
    managed,
    overhead,
    parity,
    prefetch,
    total,
    vocabulary,
)
from examples.benchmarks.frontier import command as frontier
from examples.benchmarks.frontier import results
from examples.benchmarks.frontier.results import Family, Frontier, Point
from examples.benchmarks.methods import Plain, Scheduled
from examples.benchmarks.modelled import command as modelled
from examples.benchmarks.steps import command as steps
from examples.benchmarks.timing import time_methods
from examples.benchmarks.workload import Workload

pytest.importorskip("transformers")

TINY = ["--tiny", "--rounds", "1"]


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    """Importing torch again for each method would take minutes. What would travel is still pickled."""

    def sent(value):
        return pickle.loads(pickle.dumps(value))

    monkeypatch.setattr(isolation, "in_fresh_process", lambda function, malloc: sent(sent(function)()))
    monkeypatch.setattr(isolation, "fresh_process", lambda malloc: ThreadPoolExecutor(1))


def rows_of(out):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in out.splitlines()]
    return {row[0]: row[1:] for row in cells if row}


@pytest.mark.parametrize(
    "script",
    [frontier, total, managed, depth, overhead, prefetch, gpu, parity, vocabulary, steps, growth],
    ids=lambda s: s.__name__,
)
def test_each_runs_with_identical_gradients(script, capsys):
    subsets = {
        frontier: ["--workload", "encoder", "--only", r"4 \+|checkpoint 12|iB$"],
        parity: ["--workload", "fused"],
        vocabulary: ["--model", "narrow, fp32"],
    }
    assert script.main([*TINY, *subsets.get(script, [])]) == 0
    out = capsys.readouterr().out
    assert f"torch {torch.__version__}" in out
    assert "identical" in out
    assert "DIFFERENT" not in out
    assert not re.search(r"\b(met|missed|targets?)\b", out, re.IGNORECASE)


def test_the_estimate_is_set_against_measurements(capsys):
    assert estimate.main([*TINY, "--workload", "convnet"]) == 0
    assert sum(name.startswith("activations=") for name in rows_of(capsys.readouterr().out)) > 1


def test_the_modelled_benchmark_says_that_it_is_modelled(capsys, monkeypatch):
    monkeypatch.setattr(modelled, "GPU_SETTLING_STEPS", 3)
    assert modelled.main([*TINY, "--workload", "resnet"]) == 0
    out = capsys.readouterr().out
    assert "Modelled" in out and float(rows_of(out)["the same memory"][0]) > 0


def test_the_floors_run(capsys):
    assert floors.main(TINY) == 0
    assert float(rows_of(capsys.readouterr().out)["16 MiB to the disk and back"][0]) > 0


def test_the_llamas_frontier_has_the_disks_floor(tmp_path, capsys):
    saved = tmp_path / "results.json"
    assert frontier.main([*TINY, "--workload", "llama", "--only", "disk", "--json", str(saved)]) == 0
    out = capsys.readouterr().out
    rows = rows_of(out[: out.rindex("| Method")])
    assert sum("disk=" in name for name in rows) == 2
    assert float(rows["floor: 16 MiB to the disk and back"][1]) > 0
    assert list(results.load(saved)["llama"].floors) == ["16 MiB to the disk and back"]


def test_varying_lengths_are_paired_by_round():
    model, lengths = torch.nn.Linear(1, 1), []

    def loss_of(batch):
        lengths.append(batch.shape[1])
        return model(batch).sum()

    def build():
        return Workload(model, [], loss_of, torch.ones(1, 16, 1), torch.ones(1, 1, 1))

    methods = {"plain": Plain(), "scheduled": Scheduled({"activations": "1MiB"})}
    time_methods({name: (build, overhead.VaryingLength(method)) for name, method in methods.items()}, 50)
    assert lengths[-100::2] == lengths[-99::2]
    assert set(lengths[-100:]) == set(range(9, 17))


def test_a_subset_is_saved_beside_earlier_workloads(tmp_path):
    saved = tmp_path / "results.json"
    for workload in ("encoder", "convnet"):
        assert frontier.main([*TINY, "--workload", workload, "--only", "t 12", "--json", str(saved)]) == 0
    names = {workload: [p.name for p in found.points] for workload, found in results.load(saved).items()}
    assert names == {"encoder": ["plain", "checkpoint 12"], "convnet": ["plain", "checkpoint 12"]}


def test_saved_results_are_set_against_peers_and_drawn_again(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    points = [
        Point("plain", Family.PLAIN, 400, 1.0, 1.0, True),
        Point("checkpoint 12", Family.CHECKPOINT, 60, 1.3, 1.3, True),
        Point("activations=32MiB, disk=2GiB", Family.SCHEDULER_WITH_DISK, 62, 1.08, 1.08, True),
        Point("activations=48MiB", Family.SCHEDULER, 55, 1.33, 1.33, True),
        Point("activations=1GiB", Family.SCHEDULER, 407, 1.05, 1.05, True),
    ]
    saved, picture = tmp_path / "results.json", tmp_path / "frontier.png"
    results.save({"llama": Frontier("a CPU", False, 25, 1.0, points, {})}, saved)
    assert frontier.main(["--replot", "--json", str(saved), "--plot", str(picture)]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert rows["activations=32MiB, disk=2GiB"][-1] == "checkpoint 12: 1.300 at 60.0 MiB"
    assert rows["activations=48MiB"][-1] == "none; leanest is checkpoint 12: 1.300 at 60.0 MiB"
    assert rows["activations=1GiB"][-1] == "plain: 1.000 at 400.0 MiB"
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_different_gradients_fail_the_frontier(tmp_path):
    points = [Point("plain", Family.PLAIN, 9, 1, 1, True), Point("wrong", Family.SCHEDULER, 5, 1, 1, False)]
    results.save({"encoder": Frontier("a CPU", False, 25, 1.0, points, {})}, tmp_path / "results.json")
    assert frontier.main(["--replot", "--json", str(tmp_path / "results.json")]) == 1


def test_a_file_that_holds_something_else_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "other.json").write_text("[1]")
    with pytest.raises(SystemExit, match="2"):
        frontier.main([*TINY, "--json", str(tmp_path / "other.json")])
    assert "cannot read saved results" in capsys.readouterr().err


def test_the_gpu_benchmark_outlives_a_peer_that_does_not_fit(monkeypatch, capsys):
    def start(self, workload):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Plain, "start", start)
    assert gpu.main([*TINY, "--workload", "lora"]) == 0
    rows = rows_of(capsys.readouterr().out)
    assert rows["plain"][0] == "out of memory"
    assert rows["checkpoint 4"][1] == "1.000"
