"""Custom Functions and custom ops get recipes by themselves, and stay exact or loud."""

import contextlib
import ctypes
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from recomputed import BudgetError, CheckpointError, never_recompute
from tests.hazards.kernels import through_numpy, through_pointer
from tests.support import assert_exact, outcome, recomputing, saved_bytes, scheduler_with

WIDTH, DEPTH, STEPS = 32, 6, 5
TENSOR_BYTES = 4 * WIDTH * WIDTH


class Layers(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.register_buffer("running", torch.ones(WIDTH))

    def forward(self):
        x = torch.randn(WIDTH, WIDTH, device=self.running.device)
        for linear in self.linears:
            x = self.layer(self, linear(x)).sin().cos()
        return x.sum()


def step(model):
    model().backward()


def tanh_function(fill, allocate=torch.empty_like):
    """A Function whose kernel is `fill(out, x, *extra)`."""

    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *extra):
            out = allocate(x)
            fill(out, x, *extra)
            ctx.save_for_backward(out)
            return out

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 - ctx.saved_tensors[0] ** 2), *[None] * (len(ctx.needs_input_grad) - 1)

    return Tanh


def kernel(out, x, array=through_pointer):
    array(out)[...] = np.tanh(array(x))


@contextlib.contextmanager
def counting_calls(function):
    """A counter in the Function would be state that it changes."""
    calls = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and frame.f_code is function.__code__ and calls.append(1)
    )
    try:
        yield calls
    finally:
        sys.setprofile(None)


def check_all_recomputed(layer, steps=STEPS):
    report = assert_exact(Layers(layer), step, recomputing(), steps)
    assert report.kept_bytes == TENSOR_BYTES  # The batch.


def check_not_called_again(function, layer, reason):
    model, scheduler = Layers(layer), recomputing()
    assert_exact(model, step, scheduler, STEPS)
    with counting_calls(function.forward) as calls:
        outcome(model, step, scheduler)
    assert len(calls) == DEPTH
    with pytest.raises(BudgetError, match=reason):
        outcome(model, step, scheduler_with(4 * TENSOR_BYTES))


def test_a_function_of_ops_alone_is_rebuilt_without_its_python():
    calls = []

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(1)
            ctx.save_for_backward(x.cos())
            return x.sin().mul_(1)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    check_all_recomputed(lambda model, x: Sine.apply(x))
    assert len(calls) == 2 * STEPS * DEPTH


@pytest.mark.parametrize("array", [through_pointer, through_numpy])
@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
def test_a_function_with_a_kernel_is_called_again(array, allocate):
    apply = tanh_function(lambda out, x: kernel(out, x, array), allocate).apply  # Bound before any block.
    check_all_recomputed(lambda model, x: apply(x))


def test_a_kernel_that_takes_its_pointers_in_c_is_found_by_what_it_writes():
    def fill(out, x):
        ctypes.memmove(*map(torch._C.TensorBase.data_ptr, (out, x)), x.nbytes)
        out.tanh_()

    function = tanh_function(fill, torch.zeros_like)
    check_all_recomputed(lambda model, x: function.apply(x))


def test_a_function_with_setup_context():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(x, scale=1):
            kernel(out := torch.empty_like(x), x * scale)
            return out

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (1 - ctx.saved_tensors[0] ** 2), None

    check_all_recomputed(lambda model, x: Tanh.apply(x))


@pytest.mark.parametrize("owns_up", [False, True])
def test_a_kernel_that_works_in_place_is_replayed_on_a_copy(owns_up):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            through_pointer(x)[...] *= 2
            if owns_up:
                ctx.mark_dirty(x)
            return x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    check_all_recomputed(lambda model, x: (x + 1).sin() * Double.apply(x))


@pytest.mark.parametrize("by_op", [False, True])
def test_a_statistic_that_it_updates_is_updated_once(by_op):
    def fill(out, x, running):
        kernel(out, x * running)
        if by_op:
            running.mul_(0.9)
        else:
            through_pointer(running)[...] *= 0.9

    function = tanh_function(fill)
    check_all_recomputed(lambda model, x: function.apply(x, model.running))


def test_a_second_call_draws_the_same_numbers_under_the_same_autocast():
    function = tanh_function(lambda out, x: kernel(out, F.dropout(x @ x).float()))

    def layer(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return function.apply(x)

    check_all_recomputed(layer)


def test_a_second_call_finds_attributes_and_gradient_flags():
    def fill(out, x, options):
        kernel(out, x * options["scale"].factor * (1 + x.requires_grad))

    def layer(model, x):
        scale = x.detach().cos()
        scale.factor = 0.5
        return function.apply(x, {"scale": scale})

    function = tanh_function(fill)
    check_all_recomputed(layer)


def test_padding_that_is_never_filled_is_no_mismatch():
    def allocate(x):
        padded = torch.empty(WIDTH, WIDTH + 1)
        through_pointer(padded)[...] = np.random.default_rng().random()
        return padded[:, :WIDTH]

    function = tanh_function(kernel, allocate)
    check_all_recomputed(lambda model, x: function.apply(x))


def test_a_weight_that_is_written_before_backward_is_copied_first():
    function = tanh_function(lambda out, x, bias: kernel(out, x + bias))

    def step(model):
        loss = model()
        with torch.no_grad():
            model.linears[0].bias.add_(1)
        loss.backward()

    model = Layers(lambda model, x: function.apply(x, model.linears[0].bias))
    assert assert_exact(model, step, recomputing(), STEPS).kept_bytes == TENSOR_BYTES


def test_it_fits_a_third_of_what_it_saves():
    function = tanh_function(kernel)
    model = Layers(lambda model, x: function.apply(x))
    assert_exact(model, step, scheduler_with(saved_bytes(model, step) // 3), 7)


class Counter:
    calls = 0


def count_in_class(out, x, _):
    Counter.calls += 1
    kernel(out, x)


def count_in_argument(out, x, log):
    log.append(None)
    kernel(out, x)


@pytest.mark.parametrize("fill", [count_in_class, count_in_argument])
def test_what_changes_python_state_is_not_called_again(fill):
    function = tanh_function(fill)
    check_not_called_again(function, lambda model, x: function.apply(x, []), "Tanh .* changes Python state")


def test_what_draws_from_pythons_generator_is_not_called_again():
    function = tanh_function(lambda out, x: kernel(out, x + 0 * random.random()))
    check_not_called_again(function, lambda model, x: function.apply(x), "draws from Python")


def test_what_writes_a_tensor_that_it_was_not_given_is_not_called_again():
    total = torch.zeros(())
    function = tanh_function(lambda out, x: (total.add_(1), kernel(out, x)))
    check_not_called_again(
        function, lambda model, x: function.apply(x), "writes a tensor that it was not given"
    )


@pytest.fixture
def _one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def check_collectives_kept(layer):
    report = assert_exact(Layers(layer), step, recomputing(), STEPS)
    # Gloo's thread may hold a result for a moment after the call has returned, which makes it shared.
    assert report.kept_bytes + report.shared_bytes >= (1 + DEPTH) * TENSOR_BYTES


@pytest.mark.usefixtures("_one_rank")
def test_what_runs_a_collective_is_not_called_again():
    function = tanh_function(lambda out, x: (torch.distributed.all_reduce(torch.ones(1)), kernel(out, x)))
    check_not_called_again(function, lambda model, x: function.apply(x), "runs a collective")


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("kind", ["ops", "torch's", "compiled"])
@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:The .grad attribute"
)
def test_the_result_of_a_collective_is_kept_whatever_is_around_it(kind):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn.functional import all_reduce

    def summed(x):
        return functional.all_reduce(x.detach(), "sum", torch.distributed.group.WORLD) + x

    function = tanh_function(lambda out, x: torch.distributed.all_reduce(out), torch.tanh).apply
    apply = {"ops": function, "torch's": all_reduce, "compiled": torch.compile(summed, backend="aot_eager")}[
        kind
    ]
    check_collectives_kept(lambda model, x: apply(x))


def test_an_excluded_function_is_not_called_again():
    function = never_recompute(tanh_function(kernel))
    check_not_called_again(function, lambda model, x: function.apply(x), "Tanh .* excluded")


def test_nothing_in_an_excluded_module_is_rebuilt():
    model, scheduler = (
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Sigmoid(), nn.Tanh()),
        recomputing(),
    )

    def kept_bytes():
        for _ in range(3):
            with scheduler:
                model(torch.randn(WIDTH, WIDTH)).sum().backward()
        return scheduler.report().kept_bytes

    assert kept_bytes() == TENSOR_BYTES
    assert never_recompute(model[2]) is model[2]
    assert kept_bytes() == 3 * TENSOR_BYTES  # Also what it is given, and what it makes.
    assert "_compiled_call_impl" not in vars(model[2])


@pytest.mark.parametrize("wrong", [tanh_function(kernel).apply, nn.Linear, "Tanh"])
def test_only_a_function_or_a_module_can_be_excluded(wrong):
    with pytest.raises(TypeError, match="Pass "):
        never_recompute(wrong)


def drifting_function():
    """Its kernel reads a number that torch knows nothing of."""
    shift = np.zeros(1, np.float32)
    return tanh_function(lambda out, x: kernel(out, x + float(shift[0]))), shift


def test_a_kernel_that_behaves_differently_later_raises_once():
    function, shift = drifting_function()
    model, scheduler = Layers(lambda model, x: function.apply(x)), recomputing()

    def drifting_step(model):
        shift[0] = 0
        loss = model()
        shift[0] = 1e-3
        loss.backward()

    with contextlib.closing(scheduler):
        assert_exact(model, step, scheduler, STEPS)
        with pytest.raises(CheckpointError, match=r"Tanh does not repeat itself.*never_recompute"):
            outcome(model, drifting_step, scheduler)
        assert assert_exact(model, drifting_step, scheduler, STEPS).kept_bytes > TENSOR_BYTES


def test_a_kernel_that_starts_to_write_its_input_later_is_caught():
    amount = np.zeros(1, np.float32)

    def fill(out, x):
        kernel(out, x)
        through_pointer(x)[...] += amount[0]

    function = tanh_function(fill)

    def layer(model, x):
        model.unused = [function.apply(x), *getattr(model, "unused", ())]
        return x + 1

    model, scheduler = Layers(layer), recomputing()
    assert_exact(model, step, scheduler, STEPS)
    amount[0] = 1
    with pytest.raises(CheckpointError, match="Tanh"):
        outcome(model, step, scheduler)
    assert_exact(model, step, scheduler, STEPS)


def test_a_kernel_that_never_repeats_itself_is_found_out_before_the_drop():
    function = tanh_function(lambda out, x: kernel(out, x + np.random.default_rng().random()))
    scheduler = recomputing()
    for _ in range(STEPS):
        outcome(Layers(lambda model, x: function.apply(x)), step, scheduler)
    assert scheduler.report().kept_bytes == (1 + DEPTH) * TENSOR_BYTES


def test_a_function_that_raises_leaves_the_step_usable():
    def fail(out, x):
        through_pointer(x)[...] += 1
        raise KeyError

    def layer(model, x):
        with contextlib.suppress(KeyError):
            function.apply(x)
        return x

    function = tanh_function(fail)
    assert assert_exact(Layers(layer), step, recomputing(), STEPS).recomputed_bytes


@torch.library.custom_op("recomputed_tests::squash", mutates_args=())
def squash(x: torch.Tensor, noise: float) -> torch.Tensor:
    kernel(out := torch.empty_like(x), (x @ x).float())
    return out + noise * torch.rand(()) if noise else out


squash.register_autograd(
    lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_custom_op_is_replayed(autocast):
    def layer(model, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return squash(x, 0)

    check_all_recomputed(layer)


def test_a_custom_op_with_no_gradient_is_replayed():
    check_all_recomputed(lambda model, x: x * squash(x.detach(), 0))


def test_a_custom_op_that_draws_without_saying_so_is_kept():
    model = Layers(lambda model, x: x * squash(x.detach(), 1))
    assert assert_exact(model, step, recomputing(), STEPS).kept_bytes > DEPTH * TENSOR_BYTES


@torch.library.custom_op("recomputed_tests::gathered", mutates_args=())
def gathered(x: torch.Tensor) -> torch.Tensor:
    torch.distributed.all_reduce(out := x.clone())
    return out


@pytest.mark.usefixtures("_one_rank")
def test_a_custom_op_with_a_collective_inside_is_kept():
    check_collectives_kept(lambda model, x: x * gathered(x.detach()))


def test_full_backward_hooks_cost_nothing():
    def kept_and_recomputed(hooked):
        model = Layers(lambda model, x: x)
        for linear in model.linears[1:] if hooked else ():
            linear.register_full_backward_hook(lambda *_: None)
        report = assert_exact(model, step, recomputing(), 3)
        return report.kept_bytes, report.recomputed_bytes

    assert kept_and_recomputed(True) == kept_and_recomputed(False)


def test_torch_is_left_as_it_was():
    function = tanh_function(kernel)
    before = (
        dict(vars(torch.autograd.function.FunctionMeta)),
        dict(vars(torch.Tensor)),
        dict(vars(torch._C._nn)),
    )
    outcome(Layers(lambda model, x: function.apply(x)), step, recomputing())
    assert before == (vars(torch.autograd.function.FunctionMeta), vars(torch.Tensor), vars(torch._C._nn))
