"""Writes that leave no new version. Each begins late, when the steps have long been checked and repeat."""

import contextlib
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from recomputed import CheckpointError
from tests.hazards.kernels import WRITES_UNSEEN, through_pointer
from tests.support import KiB, assert_identical, on_a_thread, recomputing, scheduler_with

DEPTH, ROWS, WIDTH, SETTLED = 4, 256, 32, 5


@pytest.fixture
def scheduler():
    with contextlib.closing(recomputing()) as scheduler:
        yield scheduler


@pytest.fixture
def model():
    return nn.Sequential(*(m for _ in range(DEPTH) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def step(model, context, moment=None, act=lambda: None, forward=lambda model, x: model(x)):
    """`act` runs at `moment`, which is between the forward and the replays."""
    torch.manual_seed(0)
    x = torch.randn(ROWS, WIDTH)
    with context:
        loss = forward(model, x).square().sum()
        first_loss = model[0].bias.square().sum()
        if moment == "in a hook":
            loss.register_hook(lambda _: (act(), None)[1])
        elif moment == "on a thread":
            on_a_thread(act)
        elif moment == "in the block":
            act()
        if moment not in ("after the block", "between backwards"):
            return torch.autograd.grad(loss, list(model.parameters()))
    if moment == "between backwards":
        torch.autograd.grad(first_loss, model[0].bias)
    act()
    return torch.autograd.grad(loss, list(model.parameters()))


def settle(model, scheduler, **options):
    for _ in range(SETTLED):
        assert_identical(step(model, scheduler, **options), step(model, contextlib.nullcontext(), **options))
    assert scheduler.report().recomputed_bytes


MOMENTS = ["in a hook", "on a thread", "after the block", "between backwards"]


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("write", WRITES_UNSEEN)
def test_a_weight_that_is_written_is_an_error(model, scheduler, write, moment):
    settle(model, scheduler, moment=moment)
    with pytest.raises(CheckpointError, match="with no new version"):
        step(model, scheduler, moment, lambda: WRITES_UNSEEN[write](model[2].bias, 1))


@pytest.mark.parametrize("moment", ["in the block", *MOMENTS[:2]])
@pytest.mark.parametrize("write", ["data", "pointer"])
def test_a_write_that_changes_nothing_is_no_error_until_it_does(model, scheduler, write, moment):
    def adding(amount):
        return lambda: WRITES_UNSEEN[write](model[2].bias, amount)

    settle(model, scheduler, moment=moment)
    settle(model, scheduler, moment=moment, act=adding(0))
    if (write, moment) == ("data", "in the block"):  # The recorder sees that op, and copies the weight first.
        expected = step(model, contextlib.nullcontext())
        assert_identical(step(model, scheduler, moment, adding(1)), expected)
    else:
        with pytest.raises(CheckpointError, match="with no new version"):
            step(model, scheduler, moment, adding(1))


def numpys_own(weight):
    array = weight.detach().clone().numpy().copy()
    weight.data = torch.from_numpy(array)
    return array


def flat_buffer(weight):
    flat = torch.cat([weight.detach()] * 2)
    weight.data = flat[:WIDTH]
    return flat


ALIASES = {
    "data": lambda weight: weight.data,
    "numpy": lambda weight: weight.detach().numpy(),
    "dlpack": lambda weight: np.from_dlpack(weight.detach()),
    "pointer": through_pointer,
    "NumPy's own memory": numpys_own,
    "flat buffer": flat_buffer,
}


@pytest.mark.parametrize(
    ("alias", "is_late"),
    [(name, False) for name in ALIASES] + [(name, True) for name in ("data", "numpy", "dlpack", "pointer")],
)
def test_an_alias_from_before_the_step(model, scheduler, alias, is_late):
    if is_late:
        settle(model, scheduler, moment="in a hook")
    values = ALIASES[alias](model[2].bias)
    if not is_late:
        settle(model, scheduler, moment="in a hook")
    with pytest.raises(CheckpointError, match="with no new version"):
        step(model, scheduler, "in a hook", lambda: values.__iadd__(1))


def test_an_alias_from_before_the_scheduler_in_its_first_step(model):
    values = model[2].bias.data
    with (
        contextlib.closing(recomputing()) as scheduler,
        pytest.raises(CheckpointError, match="no new version"),
    ):
        step(model, scheduler, "in a hook", lambda: values.add_(1))


@pytest.mark.parametrize("write", ["dlpack", "capsule", "pointer", "apply_"])
@pytest.mark.parametrize("was_called_before", [False, True])
def test_an_activation_that_is_written(model, scheduler, write, was_called_before):
    def adding(amount):
        def forward(model, x):
            for layer in model:
                x = layer(x)
                if amount is not None and layer is model[3]:
                    WRITES_UNSEEN[write](x, amount)
            return x

        return forward

    settle(model, scheduler, forward=adding(0 if was_called_before else None))
    with pytest.raises(CheckpointError, match="with no new version"):
        step(model, scheduler, forward=adding(1))


@pytest.mark.parametrize("moment", ["in a hook", "on a thread", "after the block"])
@pytest.mark.parametrize("write", ["data", "numpy", "dlpack", "earlier data"])
def test_an_input_that_earlier_steps_let_go_of(model, scheduler, write, moment):
    shift = torch.randn(ROWS, WIDTH)
    assert shift.nbytes > 16 * KiB  # Smaller inputs are copied at once.
    held = []

    def forward(model, x):
        return model[2:]((model[0](x) + given.pop()).tanh())

    def run(context, act=lambda: None, holds=False):
        given.append(shift.clone())
        held[:] = [given[0], given[0].data] if holds else []
        return step(model, context, moment, act, forward)

    def act():
        held[1].add_(1) if write == "earlier data" else WRITES_UNSEEN[write](held[0], 1)

    given = []
    expected = run(contextlib.nullcontext())
    for _ in range(SETTLED):
        assert_identical(run(scheduler), expected)
    if moment == "after the block":  # It is small enough to be copied when the block ends.
        assert_identical(run(scheduler, act, holds=True), expected)
    else:
        with pytest.raises(CheckpointError, match="with no new version"):
            run(scheduler, act, holds=True)


def count_checksums(model, scheduler):
    with torch.profiler.profile(record_shapes=True) as profile:
        step(model, scheduler)
    return sum(e.name == "aten::sum" and e.input_dtypes[0] == "long int" for e in profile.events())


def test_an_ordinary_loop_pays_for_no_checksum(model, scheduler, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(model.state_dict(), tmp_path / "loaded")
    model.load_state_dict(safetensors.load_file(tmp_path / "loaded"), assign=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(SETTLED):
        with scheduler:
            loss = model(torch.randn(8, WIDTH)).sum()
            loss.data.numpy()
            loss.backward()
            optimizer.step()
        model[0].weight.data.clamp_(-1, 1)
        safetensors.save_file(model.state_dict(), tmp_path / "saved")
    settle(model, scheduler)
    assert count_checksums(model, scheduler) == 0
    step(model, scheduler, "in the block", model[0].weight.data_ptr)
    assert count_checksums(model, scheduler) > 0


def run_alone(program, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a compiler")
def test_a_loaded_extension_may_write_what_it_is_given(tmp_path):
    libraries = Path(torch.__file__).parent / "lib"
    source = "extern void *THPVariableClass; void *tensor_class(void) { return THPVariableClass; }"
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_python"]
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "kernels.so", "-x", "c", "-", *link]
    subprocess.run(command, input=source, text=True, check=True)
    run_alone(
        """
        import ctypes, sys, pytest, torch
        from recomputed import CheckpointError
        from tests.support import recomputing

        ctypes.CDLL(sys.argv[1])
        weight, scheduler = torch.nn.Parameter(torch.randn(64)), recomputing()

        def step(changed_bytes):
            with scheduler:
                x = weight.sin()
                # As C++ gets it, with no call that Python could see.
                ctypes.memset(torch._C.TensorBase.data_ptr(x), 0, changed_bytes)
                x = x.cos().sum()
                x.backward()

        for _ in range(5):
            step(0)
        with pytest.raises(CheckpointError, match="gave other bytes"):
            step(4)
        """,
        tmp_path / "kernels.so",
    )


def test_torch_gets_its_own_functions_back():
    run_alone(
        """
        import torch
        from recomputed import RecomputeScheduler, checkpoint

        def own():
            return dict(vars(torch.Tensor)), torch._fused_adam_, torch.to_dlpack

        before, x = own(), torch.ones(2, requires_grad=True)
        scheduler = RecomputeScheduler("1TiB")
        assert own() != before
        scheduler.close()
        assert own() == before
        checkpoint(torch.sin, x).sum().backward()
        x.data
        assert own() == before
        """
    )


def test_a_subclass_is_told_of_data_as_it_is_without_a_scheduler(scheduler):
    class Logging(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append((func.__name__, func.__self__.__name__, func == torch.Tensor.data.__get__))
            return super().__torch_function__(func, types, args, kwargs)

    calls, x = [], torch.ones(2).as_subclass(Logging)
    with scheduler:
        assert type(x.data) is Logging
        x.data = torch.zeros(2)
    assert calls == [("__get__", "data", True), ("__set__", "data", False)]


def binarised_after_its_save(model, x):
    saving = model.linear(x)
    x.data = x.data.sign()
    return saving + model.linear(x)


def rebound_twice(model, x):
    saving = x.sin()
    x.data = x.data * 2
    saving = saving * x.cos()
    x.data = x.data + 1
    return saving


def a_saved_result(model, x):
    x = x.tanh()
    x.data = x.data.sign()
    return x


def a_result_that_is_an_input_too(model, x):
    x = x.tanh()
    saving = x.sin()
    x.data = x.data.sign()
    return saving


def the_base_of_a_saved_view(model, x):
    saving = x.t().sin()
    x.data = x.data.sign()
    return saving


def a_constant_that_is_let_go_of(model, x):
    scale = x.detach().cos()
    x = x * scale
    scale.data = scale.data.sign()
    return x


REBINDINGS = [
    binarised_after_its_save,
    rebound_twice,
    a_saved_result,
    a_result_that_is_an_input_too,
    the_base_of_a_saved_view,
    a_constant_that_is_let_go_of,
]


@pytest.mark.parametrize("layer", REBINDINGS)
def test_backward_follows_new_data_as_plain_autograd_does(way, layer):
    way.check(layer)


@pytest.mark.parametrize("moment", ["in the block", "in a hook", "after the block"])
def test_new_data_that_first_comes_in_a_late_step(model, moment):
    def forward(model, x):
        held[:] = [model[0](x)]
        return model[2:](held[0].sin())

    def rebind():
        held[0].data = held[0].data.sign()

    held, scheduler = [], scheduler_with()
    for act in [lambda: None] * SETTLED + [rebind] * SETTLED:
        expected = step(model, contextlib.nullcontext(), moment, act, forward)
        assert_identical(step(model, scheduler, moment, act, forward), expected)
