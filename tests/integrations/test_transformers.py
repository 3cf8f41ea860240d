import copy
import dataclasses
import functools
import pickle
import weakref

import pytest
import torch

import recomputed
from tests.allocations import run_both
from tests.hazards.ways import no_cycle_collector
from tests.managed.loops import on_disk, starving
from tests.support import assert_identical, offloading, recomputing, scheduler_with

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from recomputed.integrations.transformers import attach, estimate, use_regions  # noqa: E402

LAYERS, VOCABULARY = 2, 64
ARGUMENTS = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
CHECKPOINTING = next(n for n in ("activation_checkpointing", "gradient_checkpointing") if n in ARGUMENTS)


def make_model(lora=False):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        vocab_size=VOCABULARY,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    if lora:
        peft = pytest.importorskip("peft")
        adapters = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapters)
    return model


@pytest.fixture
def make_trainer(device, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        pytest.skip("Trainer would use DataParallel: leave one device visible")
    tokens = torch.randint(VOCABULARY, (16, 32))
    data = [{"input_ids": row, "labels": row} for row in tokens]

    def make(scheduler=None, lora=False, **options):
        arguments = transformers.TrainingArguments(
            **{
                "output_dir": tmp_path,
                "use_cpu": device.type == "cpu",
                "max_steps": 3,
                "per_device_train_batch_size": 2,
                "learning_rate": 0.01,
                "logging_steps": 1,
                "save_strategy": "no",
                "report_to": "none",
                "disable_tqdm": True,
                "dataloader_pin_memory": False,
                **options,
            }
        )
        trainer = transformers.Trainer(make_model(lora), arguments, train_dataset=data, eval_dataset=data[:2])
        if scheduler is not None:
            attach(trainer, scheduler)
        return trainer

    return make


def train(trainer, **options):
    torch.manual_seed(0)
    trainer.train(**options)
    return trainer.model.state_dict()


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_accumulation_steps": 2, "bf16": True},
        {"lora": True, "gradient_accumulation_steps": 2, "bf16": True},
        {"lora": True, CHECKPOINTING: True},
    ],
    ids=["plain", "accumulation-bf16", "lora-accumulation-bf16", "lora-checkpointing"],
)
def test_training_under_half_the_memory_gives_the_same_weights_and_losses(make_trainer, options, device):
    options = {"eval_strategy": "steps", "eval_steps": 2, **options}
    roomy = scheduler_with()
    train(make_trainer(roomy, max_steps=1, **options))
    limit_bytes = roomy.report().peak_activation_bytes // 2
    plain, trainer = make_trainer(**options), make_trainer(scheduler_with(limit_bytes), **options)
    assert_identical(*run_both(lambda: train(plain), lambda: train(trainer), limit_bytes, device))
    for name in ("loss", "eval_loss"):
        assert logged(trainer, name) == logged(plain, name) != []
    assert min(logged(trainer, "recomputed/recomputed_bytes")) > 0


def test_a_resumed_run_ends_where_a_plain_one_does(make_trainer, tmp_path):
    expected = train(make_trainer())
    train(make_trainer(offloading(), save_strategy="steps", save_steps=2))
    scheduler = offloading()
    resumed = train(make_trainer(scheduler), resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_identical(resumed, expected)
    assert scheduler.report().offloaded_bytes > 0


def layer_calls(trainer):
    calls = []
    for layer in trainer.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    with recomputed.recompute_handle_collector_ctx() as handles:
        train(trainer)
    return len(calls), len(handles)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_checkpoints_become_regions_that_replay_only_if_needed(make_trainer, reentrant):
    options = {"max_steps": 1, CHECKPOINTING: True, f"{CHECKPOINTING}_kwargs": {"use_reentrant": reentrant}}
    plain, trainer = make_trainer(**options), make_trainer(scheduler_with(), **options)
    assert layer_calls(plain) == (2 * LAYERS, 0)
    assert layer_calls(trainer) == (LAYERS, LAYERS)
    assert_identical(trainer.model.state_dict(), plain.model.state_dict())
    assert layer_calls(trainer) == (LAYERS, LAYERS), "train() has reset the function"


def test_someone_elses_checkpoint_function_is_left_alone(make_trainer):
    def own(function, *args):
        return function(*args)

    trainer = make_trainer(recomputing(), max_steps=1)
    trainer.model._set_gradient_checkpointing(True, functools.partial(own))
    assert layer_calls(trainer) == (LAYERS, 0)


def test_figures_reach_the_callbacks_with_the_training_loss_only(make_trainer):
    class Recorder(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            entries.append(dict(logs))

    entries, replaced, scheduler = [], recomputing(), recomputing()
    trainer = make_trainer(replaced, max_steps=1, eval_strategy="steps")
    attach(trainer, scheduler)
    trainer.add_callback(Recorder())
    trainer.train()
    training, evaluation, _ = entries
    assert training["recomputed/recomputed_bytes"] == scheduler.report().recomputed_bytes > 0
    assert not any(name.startswith("recomputed/") for name in evaluation)
    assert replaced.report().recomputed_bytes == 0


def test_training_can_start_again_after_an_exception(make_trainer):
    def fail(*_):
        raise KeyError("in the model")

    expected, trainer = train(make_trainer()), make_trainer(recomputing())
    with trainer.model.lm_head.register_forward_hook(fail), pytest.raises(KeyError, match="in the model"):
        trainer.train()
    with scheduler_with():  # It would raise inside a block that had stayed open.
        pass
    assert_identical(train(trainer), expected)


def test_bad_arguments_are_refused(make_trainer):
    trainer = make_trainer()
    with pytest.raises(TypeError, match="Trainer, not LlamaForCausalLM"):
        attach(trainer.model, scheduler_with())
    with pytest.raises(TypeError, match="RecomputeScheduler, not '1GiB'"):
        attach(trainer, "1GiB")


def test_trainers_finder_shrinks_the_batch_until_the_budget_is_met(make_trainer):
    options = {"per_device_train_batch_size": 16, "auto_find_batch_size": True, "max_steps": 1}
    trainer = make_trainer(scheduler_with("400KiB"), **options)
    assert trainer.train().global_step == 1
    assert trainer.state.train_batch_size < 16


def toggle(model):
    """As TRL does around a pass without gradients."""
    model._set_gradient_checkpointing(False)
    getattr(model, f"{CHECKPOINTING}_enable")()


def test_checkpoints_stay_regions_when_the_loss_turns_them_off_and_on(make_trainer):
    trainer = make_trainer(scheduler_with(), max_steps=1, **{CHECKPOINTING: True})
    compute_loss = trainer.compute_loss
    trainer.compute_loss = lambda model, *args, **kwargs: (
        toggle(model) or compute_loss(model, *args, **kwargs)
    )
    assert layer_calls(trainer) == (LAYERS, LAYERS)


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_outside_trainer_gets_regions_that_its_copies_keep(lora):
    original = make_model(lora).train()
    use_regions(original)
    models = [original, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    for model in models:
        toggle(model)
        tokens = torch.randint(8, (1, 4))
        with recomputed.recompute_handle_collector_ctx() as handles:
            model(input_ids=tokens, labels=tokens).loss.backward()
        assert len(handles) == LAYERS


def test_regions_do_not_make_a_model_refer_to_itself():
    model = make_model(False)
    use_regions(model)
    alive = weakref.ref(model)
    with no_cycle_collector():
        del model
        assert alive() is None


def test_with_manage_training_and_resuming_give_the_same_weights(make_trainer, device, tmp_path, monkeypatch):
    monkeypatch.setattr("recomputed._state.inventory.LEAST_BYTES", 8192)
    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    expected = train(make_trainer(**options))
    with starving():
        for resuming in ({}, {"resume_from_checkpoint": str(tmp_path / "checkpoint-2")}):
            trainer = make_trainer(**options, save_strategy="steps", save_steps=2)
            attach(trainer, recomputed.RecomputeScheduler(on_disk()), manage=True)
            assert_identical(train(trainer, **resuming), expected)
            for kind in ("weight", "gradient", "optimizer"):
                assert logged(trainer, f"recomputed/offloaded_{kind}_bytes")[-1] > 0
    with pytest.raises(TypeError, match="True or False"):
        attach(trainer, scheduler_with(), manage="yes")


@pytest.mark.parametrize("options", [{}, {"lora": True, CHECKPOINTING: True}], ids=["plain", "lora"])
def test_an_estimate_is_of_the_longest_batch_and_changes_nothing(make_trainer, options, capsys):
    def ragged(*args):
        trainer = make_trainer(*args, per_device_train_batch_size=1, max_steps=16, **options)
        trainer.train_dataset = [
            {name: row[: 32 if index == 11 else 4] for name, row in example.items()}
            for index, example in enumerate(trainer.train_dataset)
        ]
        return trainer

    trainer = ragged()
    found = estimate(trainer)
    assert "trying activations=" in capsys.readouterr().err
    assert trainer.optimizer is None
    assert_identical(train(trainer), train(ragged()))
    train(roomy := ragged(scheduler_with()))
    kept = logged(roomy, "recomputed/kept_bytes")
    assert found.plain_activation_bytes == pytest.approx(max(kept), rel=0.1)


def test_running_out_of_memory_in_the_optimizer_points_to_manage(make_trainer):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    trainer = make_trainer(scheduler_with())
    trainer.create_optimizer().register_step_pre_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError, match="manage=True"):
        train(trainer)
