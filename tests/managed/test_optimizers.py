"""The user's own optimizer does the arithmetic, whichever it is, and everyone else sees one step."""

import asyncio
import contextlib
import faulthandler
import functools
import itertools
import signal
import sys
import threading

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from recomputed import RecomputeScheduler
from recomputed._state.pager import Pager
from tests.managed.loops import WEIGHT_BYTES, Net, adamw, is_in_a_file, on_disk, start
from tests.managed.optimizers import Lion, ScheduleFree
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("starved")


def imported(module, name, **options):
    return lambda parameters: getattr(pytest.importorskip(module), name)(parameters, **options)


def in_groups(parameters):
    return optim.AdamW(
        [{"params": parameters[:4], "lr": 0.1}, {"params": parameters[4:], "weight_decay": 0.5}]
    )


def with_an_override(parameters):
    """bitsandbytes finds it by the parameter's position."""
    optimizer = imported("bitsandbytes.optim", "AdamW8bit")(parameters)
    optimizer.mng = type(optimizer.mng).__new__(type(optimizer.mng))
    optimizer.mng.initialize()
    optimizer.mng.index2config[0, 3] = {"lr": 0.5}
    return optimizer


def with_a_duplicate(parameters):
    with pytest.warns(UserWarning, match="duplicate"):
        return adamw([*parameters, parameters[0]])


class Renamed(optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, 0.02)


class Normalized(optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1e-3)
        super().step()


class WithItsOwnGroups(optim.AdamW):
    def _init_group(self, group, *lists):
        group["lr"] = 0.1 / len(group["params"])
        return super()._init_group(group, *lists)


class WithOtherListOps(optim.SGD):
    def step(self):
        weights = [weight.detach() for weight in self.param_groups[0]["params"]]
        torch._foreach_copy_(weights[:-1], weights[1:])
        torch._foreach_sub_(weights, torch._foreach_max(weights), alpha=0.1)
        torch._foreach_addcmul_(weights, weights, weights, torch.arange(len(weights)) / 100)


class ThroughNumPy(optim.SGD):
    def step(self):
        weights = [weight.detach() for weight in self.param_groups[0]["params"]]
        torch._foreach_mul_(weights, 0.9)
        for weight in weights:
            weight.numpy()[:] += 0.001


_BY_LIST = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
OPTIMIZERS = {
    **{name: getattr(optim, name) for name in (*_BY_LIST, "AdamW", "Muon")},
    **{f"{name}, foreach": functools.partial(getattr(optim, name), foreach=True) for name in _BY_LIST},
    "AdamW, foreach": functools.partial(optim.AdamW, foreach=True, amsgrad=True),
    "AdamW, fused": functools.partial(optim.AdamW, fused=True),
    "Adagrad, fused": functools.partial(optim.Adagrad, fused=True),
    "SGD, fused": functools.partial(optim.SGD, momentum=0.9, fused=True),
    "SGD, which writes gradients": functools.partial(optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "groups": in_groups,
    "a subclass": Renamed,
    "Lion": Lion,
    "schedule-free": functools.partial(ScheduleFree, foreach=False),
    "schedule-free, foreach": functools.partial(ScheduleFree, foreach=True),
    "one that couples its parameters": Normalized,
    "one that counts its parameters": WithItsOwnGroups,
    "one whose list ops reduce, or depend on their order": WithOtherListOps,
    "one that mixes lists and NumPy": ThroughNumPy,
    "a parameter listed twice": with_a_duplicate,
    "8-bit": imported("bitsandbytes.optim", "AdamW8bit"),
    "8-bit with an override": with_an_override,
    "Adafactor of transformers": imported("transformers.optimization", "Adafactor"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_and_the_state_are_the_plain_loops(name):
    outcomes = []
    for budget in (None, on_disk()):
        loop = start(budget, OPTIMIZERS[name], functools.partial(Net, 4))
        loop.step(3)
        outcomes.append(loop.outcome())
    assert_identical(*outcomes)
    assert all(map(is_in_a_file, loop.model.parameters()))
    state = filter(torch.is_tensor, tree_leaves(list(loop.optimizer.state.values())))
    assert all(is_in_a_file(tensor) for tensor in state if tensor.nbytes >= WEIGHT_BYTES)


@pytest.mark.parametrize(("form", "tensors"), [("fused", 3), ("foreach", 5)])
def test_ops_on_lists_are_regrouped_by_parameter(form, tensors):
    loop = start(on_disk(), functools.partial(adamw, **{form: True}))
    loop.step()
    loop.backward()
    before = loop.block.report().disk_written_bytes
    loop.optimizer.step()
    # Op by op, a `foreach` step would write nine tensors for each parameter.
    assert loop.block.report().disk_written_bytes - before <= (10 * tensors + 1) * WEIGHT_BYTES


@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_and_lr_schedulers_see_one_step_whenever_they_were_added(when):
    def run(is_managed):
        loop, calls = start(), []
        optimizer, weight = loop.optimizer, loop.model.layers[-1].weight

        def note(name, given, args, kwargs):
            calls.append(
                (name, given is optimizer, len(given.param_groups[0]["params"]), weight.sum().item())
            )

        def manage(now):
            if is_managed and now == when:
                loop.block = RecomputeScheduler(on_disk())
                loop.block.manage(loop.model, optimizer)

        manage("before")
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_pre_hook(functools.partial(note, "pre"))
        optimizer.register_step_post_hook(functools.partial(note, "post"))
        manage("after")
        with register_optimizer_step_post_hook(functools.partial(note, "global")):
            for _ in range(3):
                loop.step()
                schedule.step()
        assert is_in_a_file(optimizer.state[weight]["exp_avg"]) == is_managed
        return calls, loop.outcome()

    (calls, outcome), (expected_calls, expected) = run(True), run(False)
    assert calls == expected_calls and len(calls) == 9
    assert_identical(outcome, expected)


@pytest.mark.parametrize("is_inside", [False, True], ids=["block in the closure", "step in the block"])
def test_a_closure_runs_once_and_its_loss_is_returned(is_inside):
    def run(budget):
        loop, losses = start(budget), []
        for _ in range(6):
            loop.optimizer.zero_grad()
            if is_inside:
                with loop.block:
                    losses.append(loop.optimizer.step(closure=loop.backward))
            else:
                losses.append(loop.optimizer.step(loop.backward))
        return losses, loop.outcome()

    assert_identical(run(on_disk()), run(None))


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_the_same_steps(fused):
    def run(budget):
        loop, scaler = start(budget, functools.partial(adamw, fused=fused)), torch.amp.GradScaler("cpu")
        for index in range(4):
            with loop.block:
                scaler.scale(loop.model()).backward()
            if index == 2:
                loop.model.layers[5].weight.grad[7, 7] = torch.inf
            scaler.step(loop.optimizer)
            scaler.update()
            loop.optimizer.zero_grad()
        assert scaler.get_scale() == 2**15
        return loop.outcome()

    assert_identical(run(on_disk()), run(None))


def test_the_step_can_wait_for_another_thread_that_reads_its_state(monkeypatch):
    loop, sqrt, sums = start(on_disk()), torch.Tensor.sqrt, []
    loop.step()

    def as_a_collective_would(tensor):
        (thread := threading.Thread(target=lambda: sums.append(tensor.sum()), daemon=True)).start()
        thread.join()
        return sqrt(tensor)

    monkeypatch.setattr(torch.Tensor, "sqrt", as_a_collective_would)
    loop.step()
    assert len(sums) == 10


def test_lbfgs_calls_its_closure_many_times_and_has_its_history_moved():
    def run(budget):
        loop = start(budget, lambda weights: optim.LBFGS([w for w in weights if w.requires_grad], max_iter=3))
        for _ in range(2):
            loop.optimizer.step(lambda: (loop.optimizer.zero_grad(), loop.backward())[1])
        history = next(iter(loop.optimizer.state.values()))["old_dirs"]
        assert {is_in_a_file(each) for each in history} == {budget is not None}
        return dict(loop.model.state_dict())

    assert_identical(run(on_disk()), run(None))


def test_a_step_that_raises_leaves_what_it_has_done_and_the_signal_handlers(monkeypatch):
    def run(budget):
        loop = start(budget, functools.partial(adamw, foreach=True))
        loop.backward()
        with pytest.raises(ZeroDivisionError):
            loop.optimizer.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return [state["exp_avg"].numpy().tobytes() for state in loop.optimizer.state.values()]

    monkeypatch.setattr(torch, "_foreach_addcdiv_", lambda *_: 1 / 0)
    assert run(on_disk()) == run(None)


@pytest.mark.parametrize("when", ["in backward", "after the block"])
def test_with_an_optimizer_for_each_parameter_the_work_grows_in_proportion(when):
    def calls_in_a_step(layers):
        model, calls = Net(layers), itertools.count()
        optimizers = {weight: adamw([weight]) for weight in model.parameters() if weight.requires_grad}
        for weight in optimizers if when == "in backward" else ():
            weight.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        with contextlib.closing(RecomputeScheduler(on_disk())) as scheduler:
            scheduler.manage(model, *optimizers.values())
            for profile in (None, None, lambda *_: next(calls)):
                sys.setprofile(profile)
                with scheduler:
                    model().backward()
                for optimizer in optimizers.values() if when == "after the block" else ():
                    optimizer.step()
                model.zero_grad()
                sys.setprofile(None)
        return next(calls)

    assert calls_in_a_step(48) < 4.5 * calls_in_a_step(12)


def test_several_models_and_optimizers_in_several_calls():
    def run(is_managed):
        first, second = start(), start(make_optimizer=optim.Muon)
        if is_managed:
            first.block = second.block = RecomputeScheduler(on_disk())
            first.block.manage([first.model, second.model], first.optimizer)
            first.block.manage(second.optimizer, first.optimizer)
        for _ in range(2):
            first.step(), second.step()
        assert is_in_a_file(second.optimizer.state[second.model.head.weight]["momentum_buffer"]) == is_managed
        return first.outcome(), second.outcome()

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_whole_update(number, monkeypatch, request):
    request.addfinalizer(
        functools.partial(signal.signal, number, signal.signal(number, signal.default_int_handler))
    )
    expected = start()
    expected.step(2)
    loop = start(on_disk())
    loop.step()
    loop.backward()
    torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01, foreach=True)
    sqrt = torch.Tensor.sqrt
    monkeypatch.setattr(torch.Tensor, "sqrt", lambda self: (signal.raise_signal(number), sqrt(self))[1])
    with pytest.raises(KeyboardInterrupt):
        loop.optimizer.step()
    assert_identical(loop.model.state_dict(), expected.model.state_dict())
    assert signal.getsignal(number) is signal.default_int_handler


def signalled_in_each_part(monkeypatch, *numbers):
    use = Pager.use_for_update

    def signal_and_use(pager, entries, *rest):
        for number in numbers if len(entries) == 4 else ():
            signal.raise_signal(number)
        use(pager, entries, *rest)

    monkeypatch.setattr(Pager, "use_for_update", signal_and_use)


def handle(request, number, handler):
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))


def test_any_handler_that_saves_sees_a_whole_step_even_after_another_has_raised(monkeypatch, request):
    make_optimizer, saved = functools.partial(adamw, fused=True), []
    expected = start(None, make_optimizer)
    expected.step(2)
    loop = start(on_disk(), make_optimizer)
    loop.step()
    handle(request, signal.SIGHUP, signal.default_int_handler)
    for number in (signal.SIGUSR1, signal.SIGRTMIN):
        handle(request, number, lambda *_: saved.append(loop.outcome()))
    signalled_in_each_part(monkeypatch, signal.SIGUSR1, signal.SIGHUP, signal.SIGRTMIN)
    with pytest.raises(KeyboardInterrupt):
        loop.step()
    assert len(saved) == 2
    for each in saved:
        assert_identical(each["weights"], dict(expected.model.state_dict()))
        assert_identical(each["state"], expected.optimizer.state_dict()["state"])


async def test_an_asyncio_handler_runs_once_for_each_signal(monkeypatch):
    loop, calls, events = (
        start(on_disk(), functools.partial(adamw, fused=True)),
        [],
        asyncio.get_running_loop(),
    )
    events.add_signal_handler(signal.SIGUSR1, calls.append, None)
    events.add_signal_handler(signal.SIGUSR2, (is_done := asyncio.Event()).set)
    signalled_in_each_part(monkeypatch, signal.SIGUSR1)
    loop.step()
    signal.raise_signal(signal.SIGUSR2)
    await is_done.wait()
    assert len(calls) == 10


def test_a_handler_in_c_outlives_the_step(request, tmp_path):
    handle(request, signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "stacks", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        request.addfinalizer(lambda: faulthandler.unregister(signal.SIGUSR1))
        start(on_disk()).step()
        signal.raise_signal(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "stacks").read_text()
