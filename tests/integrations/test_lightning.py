import pickle
import signal

import pytest
import torch

from recomputed import RecomputeScheduler
from tests.allocations import run_both
from tests.managed.loops import on_disk, starving
from tests.models import Decoder
from tests.support import assert_identical, offloading, recomputing, scheduler_with

lightning = pytest.importorskip("lightning")

from recomputed.integrations.lightning import RecomputeCallback  # noqa: E402

pytestmark = [
    # Lightning's advice on workers and devices, and its own use of a name that torch has deprecated.
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]

BATCHES = 4


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = Decoder(layers=3)

    def training_step(self, length):
        return self.model(int(length))

    def validation_step(self, length):
        self.log("validation loss", self.model(int(length)), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Manual(Automatic):
    """Two updates in a batch, so that weights change inside the scheduler's step."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, length):
        for _ in range(2):
            self.manual_backward(self.model(int(length)))
            self.optimizers().step()
            self.optimizers().zero_grad()


class WithClosure(Automatic):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.01, max_iter=2)


class Memory(lightning.pytorch.loggers.Logger):
    name = version = "memory"

    def __init__(self):
        super().__init__()
        self.entries = []

    def log_metrics(self, metrics, step=None):
        self.entries.append(metrics)

    def log_hyperparams(self, params):
        pass

    def series(self, name):
        return [entry[name] for entry in self.entries if name in entry]


@pytest.fixture
def fit(device, tmp_path):
    def run(module, *callbacks, batches=BATCHES, **options):
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=1 if device.type == "cpu" else [device.index],
            callbacks=list(callbacks),
            logger=Memory(),
            default_root_dir=tmp_path,
            max_epochs=1,
            log_every_n_steps=1,
            num_sanity_val_steps=0,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            **options,
        )
        loader = torch.utils.data.DataLoader
        trainer.fit(module, loader([16] * batches), loader([8]))
        return module.state_dict(), trainer.logger

    return run


def assert_no_step_is_open():
    with scheduler_with():  # It would raise inside another scheduler's block.
        pass


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (Automatic, {"gradient_clip_val": 0.1, "val_check_interval": 2}),
        (Automatic, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
        (Manual, {"batches": 2}),
        (WithClosure, {"batches": 2}),
    ],
    ids=["clipping", "bf16-accumulation", "manual", "lbfgs"],
)
def test_training_under_half_the_memory_gives_the_same_weights(fit, module, options, device):
    roomy = scheduler_with()
    fit(module(), RecomputeCallback(roomy), **{**options, "batches": 2})
    limit_bytes = roomy.report().peak_activation_bytes // 2
    (expected, plain_log), (weights, log) = run_both(
        lambda: fit(module(), **options),
        lambda: fit(module(), RecomputeCallback(scheduler_with(limit_bytes)), **options),
        limit_bytes,
        device,
    )
    assert_identical(weights, expected)
    assert log.series("validation loss") == plain_log.series("validation loss") != []
    assert min(log.series("recomputed/recomputed_bytes")) > 0


def test_each_batch_logs_its_figures(fit):
    scheduler = offloading()
    _, log = fit(Automatic(), RecomputeCallback(scheduler))
    assert log.series("recomputed/offloaded_bytes") == [scheduler.report().offloaded_bytes] * BATCHES
    assert scheduler.report().offloaded_bytes > 0


class Failing(Automatic):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def on_before_backward(self, loss):
        raise self.error


@pytest.mark.parametrize(("error", "seen"), [(KeyError, KeyError), (KeyboardInterrupt, SystemExit)])
def test_an_exception_ends_the_step_and_the_callback_works_again(fit, error, seen):
    callback, handler = RecomputeCallback(recomputing()), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(seen):
            fit(Failing(error()), callback)
    finally:
        signal.signal(signal.SIGINT, handler)  # Lightning ignores Ctrl-C after the first.
    assert_no_step_is_open()
    assert_identical(fit(Automatic(), callback, batches=1)[0], fit(Automatic(), batches=1)[0])


def test_running_out_of_memory_is_explained_and_later_callbacks_still_hear_of_it(fit):
    class Later(lightning.Callback):
        def on_exception(self, trainer, module, exception):
            heard.append(exception)

    heard = []
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(Failing(torch.OutOfMemoryError()), RecomputeCallback(scheduler_with(total="99%")), Later())
    assert "Raise total" in caught.value.__notes__[-1]
    assert heard == [caught.value]
    assert_no_step_is_open()


def test_a_batch_that_is_skipped_leaves_no_step_open(fit):
    class Skipping(Automatic):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 1 else None

        def on_train_epoch_end(self):
            assert_no_step_is_open()
            ends.append(self.global_step)

    ends = []
    fit(Skipping(), RecomputeCallback(recomputing()))
    assert ends == [1]


def test_the_callback_can_be_sent_to_a_spawned_process(fit):
    callback = RecomputeCallback(scheduler_with("256KiB"))
    fit(Automatic(), callback, batches=1)
    _, log = fit(Automatic(), pickle.loads(pickle.dumps(callback)), batches=1)
    assert log.series("recomputed/recomputed_bytes")[0] > 0


def test_a_size_in_place_of_the_scheduler_is_refused():
    with pytest.raises(TypeError, match="RecomputeScheduler, not '1GiB'"):
        RecomputeCallback("1GiB")


class Sized(Automatic):
    batch_size, validation_step = 2, None

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(4096), self.batch_size, collate_fn=len)


def test_the_tuners_batch_sizes_meet_the_budget(tmp_path, monkeypatch):
    from lightning.pytorch.tuner import Tuner
    from lightning.pytorch.utilities import memory

    # Lightning knows an error by the word "CUDA", which stands where this one has "CPU".
    is_on_cuda = memory.is_cuda_out_of_memory
    monkeypatch.setattr(
        memory,
        "is_cuda_out_of_memory",
        lambda e: is_on_cuda(type(e)(*(a.replace("CPU", "CUDA") for a in e.args))),
    )
    scheduler = scheduler_with("600KiB")
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[RecomputeCallback(scheduler)],
        default_root_dir=tmp_path,
        max_steps=2,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    module = Sized()
    assert 8 <= Tuner(trainer).scale_batch_size(module, steps_per_trial=1, max_trials=8) < 128
    trainer.fit(module)
    assert scheduler.report().recomputed_bytes > 0
    assert_no_step_is_open()


@pytest.mark.parametrize(
    ("module", "options"),
    [(Automatic, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}), (Manual, {"batches": 2})],
)
def test_with_manage_the_weights_are_the_same(fit, module, options, monkeypatch):
    monkeypatch.setattr("recomputed._state.inventory.LEAST_BYTES", 8192)
    expected, _ = fit(module(), **options)
    with starving():
        weights, log = fit(module(), RecomputeCallback(RecomputeScheduler(on_disk()), manage=True), **options)
    assert_identical(weights, expected)
    for kind in ("weight", "gradient", "optimizer"):
        assert log.series(f"recomputed/offloaded_{kind}_bytes")[-1] > 0
