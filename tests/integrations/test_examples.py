"""Each example runs, and its budget is one that makes the scheduler work."""

import contextlib

import pytest
import torch

from examples.benchmarks import on_ranks as comparing
from examples.benchmarks import pipeline as benchmark
from examples.benchmarks import sharded
from examples.integrations import chunked_loss, compiled, data_parallel, pipeline, torch_checkpoint
from tests.support import assert_identical, scheduler_with


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in a singleton."""
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


def test_trainer(fresh_accelerate):
    pytest.importorskip("peft")
    from examples.integrations import trainer

    assert trainer.main().recomputed_bytes > 0


def test_accelerate_gives_the_same_weights(fresh_accelerate, device):
    from examples.integrations import accelerate_loop

    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Accelerate would pick the GPU")
    scheduler = scheduler_with("2MiB")
    weights = accelerate_loop.train(scheduler).state_dict()
    assert_identical(weights, accelerate_loop.train(contextlib.nullcontext()).state_dict())
    assert scheduler.report().recomputed_bytes > 0
    assert accelerate_loop.main().recomputed_bytes > 0


@pytest.mark.filterwarnings("ignore:.*(num_workers|LeafSpec)")
def test_lightning():
    pytest.importorskip("lightning")
    from examples.integrations import lightning_callback

    assert lightning_callback.main().recomputed_bytes > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_compiled():
    assert compiled.main(backend="aot_eager").recomputed_bytes > 0
    torch.compiler.reset()


def test_torch_checkpoint():
    assert torch_checkpoint.main().offloaded_bytes > 0


def test_a_chunked_loss_lowers_the_floor():
    results = chunked_loss.main()
    loss, whole = results.pop("whole_loss")
    assert "chunked loss" in whole.floor_remedy
    assert ("fused_loss" in results) == hasattr(torch.nn.functional, "linear_cross_entropy")
    for chunked_value, chunked in results.values():
        assert chunked_value == pytest.approx(loss)
        assert chunked.floor_bytes < whole.floor_bytes / 2


def test_data_parallel(on_ranks):
    for reports in on_ranks(data_parallel.train_both):
        assert reports["DDP"].recomputed_bytes > 0
        assert reports["FSDP2"].recomputed_bytes > 0


def test_pipeline(on_ranks):
    first, last = on_ranks(pipeline.train)
    assert first.replays_ahead > 0
    assert last.recomputed_bytes > 0


@pytest.mark.parametrize(
    ("script", "options"),
    [(benchmark, []), (sharded, ["--model", "mlp"]), (sharded, ["--sharding", "tensor"])],
    ids=["pipeline", "fsdp", "tensor parallel"],
)
def test_the_benchmarks_on_ranks_run_with_identical_gradients(script, options, on_ranks, monkeypatch, capsys):
    monkeypatch.setattr(comparing, "_on_fresh_ranks", lambda function, malloc: on_ranks(function))
    assert script.main(["--tiny", "--rounds", "1", *options]) == 0
    assert capsys.readouterr().out.count("identical") == 3
