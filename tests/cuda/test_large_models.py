"""A model that is larger than the card, from loading to resuming, and an update that is put off."""

import contextlib
import copy
import functools
import gc
import importlib.util
import io
import itertools
import signal
from unittest import mock

import pytest
import torch

from offload.cuda import CudaDevice
from recomputed import BudgetError, CheckpointPolicy, MemoryBudget, RecomputeScheduler
from recomputed._state import listener
from recomputed._state.pager import Pager
from tests.cuda.card import move_to, registered_bytes, room_for, start_afresh
from tests.cuda.test_managed import on_host
from tests.managed.loops import Loop, Net, adamw
from tests.managed.optimizers import Lion, ScheduleFree
from tests.support import MiB, always, assert_identical

pytestmark = [
    pytest.mark.usefixtures("late", "timeless", "no_unheard_code"),
    # Outside the block nothing caps the allocator.
    pytest.mark.filterwarnings("ignore:The process reached"),
]

#: 25 MiB of weights, and the card has 16 beside cuBLAS's workspaces.
LARGE, ROOM_BYTES = functools.partial(Net, 24, 512), 16 * MiB
OPTIMIZERS = {
    "fused": functools.partial(adamw, fused=True),
    "foreach": adamw,
    "Adagrad, which starts with state": torch.optim.Adagrad,
    "Lion": Lion,
    "schedule-free": functools.partial(ScheduleFree, foreach=True),
}


@pytest.fixture
def no_unheard_code():
    """Earlier tests may have compiled something."""
    torch.compiler.reset()


@contextlib.contextmanager
def small_card():
    start_afresh()
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    (x @ x).sum().backward()
    with room_for(ROOM_BYTES):
        yield torch.cuda.memory_reserved() + ROOM_BYTES


def begin(make_optimizer, total=None, host="256MiB"):
    torch.manual_seed(0)
    model = LARGE()
    if total is None:
        return Loop(model.cuda(), make_optimizer(list(model.parameters())), contextlib.nullcontext(), rows=8)
    optimizer, scheduler = (
        make_optimizer(list(model.parameters())),
        RecomputeScheduler(MemoryBudget(total=total, host=host)),
    )
    scheduler.manage(model, optimizer, device="cuda")
    return Loop(model, optimizer, scheduler, rows=8)


def both(program, make_optimizer=OPTIMIZERS["fused"]):
    """What it returns under `manage`, on a small card, must be what it returns without."""
    expected = program(begin(make_optimizer))
    with small_card() as total:
        loop = begin(make_optimizer, total)
        with contextlib.closing(loop.block):
            assert_identical(program(loop), expected)


def weights_of(loop):
    return on_host(loop.model.parameters())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_is_moved_trained_saved_and_resumed_to_the_plain_weights(name):
    plain = begin(OPTIMIZERS[name])
    plain.step(3)
    expected, file = weights_of(plain), io.BytesIO()
    del plain
    with small_card() as total:
        loop = begin(OPTIMIZERS[name], total)
        assert all(weight.is_cuda for weight in loop.optimizer.param_groups[0]["params"])
        loop.step(2)
        torch.save([loop.model.state_dict(), loop.optimizer.state_dict(), torch.cuda.get_rng_state()], file)
        del loop
        gc.collect()
        loop = begin(OPTIMIZERS[name], total)
        with contextlib.closing(loop.block):
            file.seek(0)
            weights, state, random = torch.load(file, map_location="cpu")
            loop.model.load_state_dict(weights)
            loop.optimizer.load_state_dict(state)
            torch.cuda.set_rng_state(random)
            loop.step()
            assert_identical(weights_of(loop), expected)


def test_a_tier_that_is_too_small_is_refused_before_anything_has_moved():
    model = LARGE()
    with small_card() as total, pytest.raises(BudgetError, match='raise it to host="'):
        RecomputeScheduler(MemoryBudget(total=total, host="1MiB")).manage(model, device="cuda")
    assert all(weight.is_cpu for weight in model.parameters())


def two_forwards_under_autocast(loop):
    for _ in range(2):
        with loop.block:
            with torch.autocast("cuda", torch.bfloat16):
                loss = loop.model(8) - loop.model(8)
            loss.backward()
        loop.optimizer.step()
    return weights_of(loop)


def test_casts_and_partial_gradients_leave_the_card_too():
    both(two_forwards_under_autocast)


@contextlib.contextmanager
def copies():
    """The bytes of each copy that leaves the card, and of each that comes in."""
    sizes, start_copy = {"cpu": [], "cuda": []}, CudaDevice.start_copy

    def note(device, target, *rest):
        sizes[target.device.type].append(rest[-1])
        start_copy(device, target, *rest)

    with mock.patch.object(CudaDevice, "start_copy", note):
        yield sizes["cpu"], sizes["cuda"]


def test_the_update_crosses_the_link_in_the_next_forward():
    with small_card() as total, contextlib.closing((loop := begin(OPTIMIZERS["fused"], total)).block):
        loop.step(2)
        loop.backward()
        with copies() as (_, incoming):
            torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)
            loop.optimizer.step()
            in_the_step = sum(incoming)
            with torch.no_grad():
                loop.model(8)
        assert in_the_step < ROOM_BYTES and sum(incoming) > 3 * 24 * MiB


def through_a_pointer(loop):
    weight = loop.model.layers[9].weight
    address = weight.data_ptr()
    return (
        torch._C._construct_storage_from_data_pointer(address, weight.device, weight.nbytes)
        .cpu()
        .tolist()[:4096]
    )


def on_another_stream(loop):
    move_to(torch.cuda.Stream())
    found = weights_of(loop)
    move_to(torch.cuda.default_stream())
    return found


def after_the_rate_has_changed(loop):
    loop.optimizer.param_groups[0]["lr"].mul_(100)
    return weights_of(loop)


def after_other_memory_was_assigned(loop):
    old = loop.model.layers[9].weight.detach()
    loop.model.layers[9].weight.data = torch.zeros_like(old)
    return [old.cpu(), *weights_of(loop)]


def by_a_signals_handler_in_the_forward(loop):
    found, use, signals = [], Pager.use_for_update, [signal.SIGUSR1]

    def signal_once(*args):
        if signals:
            signal.raise_signal(signals.pop())
        use(*args)

    before = signal.signal(signal.SIGUSR1, lambda *_: found.extend(weights_of(loop)))
    with mock.patch.object(Pager, "use_for_update", signal_once), torch.no_grad():
        loop.model(8)
    signal.signal(signal.SIGUSR1, before)
    assert bool(found) == isinstance(loop.block, RecomputeScheduler)
    return found or weights_of(loop)


def as_a_truth_value(loop):
    weight = loop.model.layers[9].weight.detach()
    torch._foreach_zero_([layer.weight.detach() for layer in loop.model.layers])
    return bool(weight[0, 0])


READS = {
    "a signal's handler": by_a_signals_handler_in_the_forward,
    "a truth value": as_a_truth_value,
    "a pointer": through_a_pointer,
    "DLPack": lambda loop: torch.from_dlpack(loop.model.layers[9].weight.detach()).cpu(),
    "a copy": lambda loop: copy.deepcopy(loop.model.layers[9]).weight.detach().cpu(),
    "the state": lambda loop: on_host(state["exp_avg"] for state in loop.optimizer.state.values()),
    "another stream": on_another_stream,
    "another rate": after_the_rate_has_changed,
    "other memory": after_other_memory_was_assigned,
}


@pytest.mark.parametrize("name", READS)
def test_any_read_sees_the_finished_update(name):
    def program(loop):
        loop.step(2)
        return READS[name](loop)

    both(program, lambda weights: torch.optim.AdamW(weights, torch.tensor(0.01), fused=True))


@pytest.mark.parametrize("cause", ["compiling", "an extension", "an import", "the end of the scheduler"])
def test_nothing_is_left_undone_where_a_read_might_not_be_heard_of(cause, monkeypatch):
    plain = begin(OPTIMIZERS["fused"])
    plain.step(2)
    expected = plain.model.layers[9].weight.detach().cpu()
    del plain
    monkeypatch.setattr(listener, "is_extension_loaded", lambda: cause == "an extension")
    with small_card() as total:
        loop = begin(OPTIMIZERS["fused"], total)
        loop.step(2)
        if cause == "compiling":
            torch.compiler.reset()
            torch.compile(torch.sin, backend="eager")(torch.ones(1))
        elif cause == "an import":
            importlib.util.module_from_spec(importlib.util.find_spec("yaml._yaml"))
        elif cause == "the end of the scheduler":
            loop.block.itself = loop.block  # As a Trainer's cycles would have it.
            loop.block = None
            gc.collect()
        torch.autograd._enable_record_function(False)
        try:
            assert_identical(loop.model.layers[9].weight.detach().cpu(), expected)
        finally:
            torch.autograd._enable_record_function(True)


def test_a_frozen_weight_leaves_the_card_once_unless_it_is_written():
    def program(loop):
        frozen = loop.model.layers[1:].requires_grad_(False)
        loop.step(3)
        with copies() as (outgoing, _):
            loop.step()
        # The two trained weights, with their gradients and moments, and the parts of the tied one's gradient.
        assert outgoing.count(MiB) <= 12
        with torch.no_grad():
            loop.model(8)
            frozen[-1].weight.data.mul_(2)
            torch.add(frozen[-2].weight, 1, out=frozen[-2].weight)
        loop.step(2)
        return weights_of(loop)

    both(program)


def test_trainer_places_its_models_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    from recomputed.integrations.transformers import attach

    class Distilling(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                target = self.teacher(8)
            return (model(8) - target).square()

    def run(total, **resuming):
        options = {"max_steps": 3, "save_steps": 2, "report_to": [], "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(tmp_path, **options)
        torch.manual_seed(0)
        model = LARGE()
        model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
        trainer = Distilling(model, arguments, train_dataset=[{"x": 0}] * 24)
        trainer.teacher, trainer.args._n_gpu = LARGE().requires_grad_(False), 1
        if total is None:
            trainer.teacher.cuda()
        else:
            attach(trainer, RecomputeScheduler(MemoryBudget(total=total, host="256MiB")), manage=True)
        trainer.train(**resuming)
        return on_host(model.parameters())

    expected = run(None)
    for resuming in ({}, {"resume_from_checkpoint": str(tmp_path / "checkpoint-2")}):
        with small_card() as total:
            assert_identical(run(total, **resuming), expected)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")
def test_lightning_places_its_module_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")
    from recomputed.integrations.lightning import RecomputeCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model = LARGE()

        def training_step(self, _):
            torch.manual_seed(self.global_step)
            return self.model(8)

        def configure_optimizers(self):
            return adamw(self.parameters())

    def run(total, epochs, **resuming):
        budget = total and MemoryBudget(total=total, host="256MiB")
        callbacks = [RecomputeCallback(RecomputeScheduler(budget), manage=True)] if total else []
        options = {
            "logger": False,
            "enable_progress_bar": False,
            "default_root_dir": tmp_path / str(bool(total)),
        }
        trainer = lightning.Trainer(devices=1, max_epochs=epochs, callbacks=callbacks, **options)
        trainer.fit(module := Module(), torch.utils.data.DataLoader([0, 0]), **resuming)
        return on_host(module.parameters()), trainer.checkpoint_callback.best_model_path

    expected, _ = run(None, 2)
    with small_card() as total:
        _, path = run(total, 1)
    with small_card() as total:
        assert_identical(run(total, 2, ckpt_path=path)[0], expected)


@pytest.mark.software_gpu
@pytest.mark.parametrize("is_closed", [False, True])
def test_what_stayed_in_pinned_memory_is_unpinned_with_the_model(is_closed):
    with small_card() as total:
        before, loop = registered_bytes(), begin(OPTIMIZERS["fused"], total)
        loop.step(2)
        if is_closed:
            loop.block.close()
        assert registered_bytes() > before
        del loop
        for _ in range(3):
            gc.collect()
        assert registered_bytes() <= before


def test_a_replay_that_can_never_fit_ends_in_an_error():
    """Each try brings in weights, which then give way for the next."""
    calls = itertools.count()

    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *weights):
            assert x.data_ptr()  # As a kernel would, so that it is run again whole.
            call = next(calls)
            assert call < 200
            for weight in weights:
                x = x @ weight
            return x.new_empty(ROOM_BYTES) if call else x

        @staticmethod
        def backward(ctx, gradient):
            return gradient, *[None] * 6

    model = LARGE()
    with small_card() as total:
        scheduler = RecomputeScheduler(total, policy=always(CheckpointPolicy.MUST_RECOMPUTE))
        scheduler.manage(model, device="cuda")
        x = torch.ones(512, 512, device="cuda", requires_grad=True)
        with contextlib.closing(scheduler), pytest.raises(BudgetError), scheduler:
            Greedy.apply(x, *(layer.weight for layer in model.layers[:6])).sin().sum().backward()
    assert next(calls) > 2
