"""Kernels that write behind the dispatcher, inside a custom Function."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import CheckpointError

from recomputed import CheckpointPolicy, never_recompute
from tests.hazards import kernels
from tests.hazards.ways import Model, Way
from tests.support import always, scheduler_with


@pytest.fixture(params=["recompute", "offload", "planner"])
def way(request):
    """These kernels run on the host only."""
    with contextlib.closing(Way(request.param, torch.device("cpu"), learning_steps=2)) as way:
        yield way


@pytest.fixture(params=[kernels.through_numpy, kernels.through_pointer], ids=["numpy", "pointer"])
def array(request):
    # Comparing a first replay is only a net, which is skipped when there is no room. These hold without it.
    request.getfixturevalue("first_drops_unchecked")
    return request.param


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
def test_a_kernel_fills_its_output(way, array, allocate):
    way.check(lambda model, x: kernels.FillsItsOutput.apply(x, array, allocate))


def test_a_kernel_fills_an_output_that_was_made_with_grad_on(way, array):
    allocate = torch.enable_grad()(torch.zeros_like)
    way.check(lambda model, x: kernels.FillsItsOutput.apply(x, array, allocate))


def test_a_kernel_overwrites_its_input_in_forward(way, array):
    def layer(model, x):
        before = (x + 1).sin()
        return before * kernels.OverwritesItsInput.apply(x, array) * (x + 2).sin()

    way.check(layer)


def test_a_kernel_overwrites_an_input_that_another_op_saved(way, array):
    way.check(lambda model, x: x.sin() * kernels.OverwritesItsInput.apply(x, array))


@pytest.mark.parametrize("passes", [1, 2])
def test_a_kernel_overwrites_its_saved_tensor_in_backward(way, array, passes):
    def layer(model, x):
        return x.cos() * (x + 1).sin() * kernels.OverwritesWhatItSaved.apply(x, array)

    def backward(model, loss):
        for remaining in reversed(range(passes)):
            loss.backward(retain_graph=bool(remaining))

    way.check(layer, backward)


def test_a_hidden_update_that_is_zero_on_the_first_step(way, array):
    way.check(lambda model, x: kernels.UpdatesInPlace.apply(x, array, model.seed))


def test_a_hidden_update_passes_the_first_comparison_and_is_still_not_replayed(way):
    way.check(lambda model, x: kernels.UpdatesInPlace.apply(x, kernels.through_pointer, model.seed))


@pytest.mark.parametrize(
    "wrap", [lambda t: [t], lambda t: {"residual": t}, lambda t: ({0: [t]},)], ids=["list", "dict", "nested"]
)
def test_a_kernel_writes_a_tensor_in_a_container(way, array, wrap):
    def layer(model, x):
        residual = x.detach().cos()
        return kernels.AddsToOthers.apply(x, wrap(residual), array) * residual

    way.check(layer)


def test_a_function_that_runs_no_op_writes_a_second_argument(way, array):
    def layer(model, x):
        residual = x.detach().cos()
        return kernels.AddsAndScales.apply(x, residual, array) * residual

    way.check(layer)


@torch.library.custom_op("recomputed_tests::shift_", mutates_args=())
def shift_(x: torch.Tensor) -> torch.Tensor:
    kernels.through_pointer(x)[...] += 1
    return x.cos()


def test_a_custom_op_writes_an_argument_without_saying_so(way, request):
    request.getfixturevalue("first_drops_unchecked")
    way.check(lambda model, x: (x + 1).sin() * shift_(x.detach()) * x.sin())


def test_a_bare_kernel_is_caught_by_the_first_replay():
    def layer(model, x):
        kernels.through_pointer(x)[...] += 1
        return x.sin()

    with contextlib.closing(Way("recompute", torch.device("cpu"))) as way:
        assert way.check(layer).kept_bytes > way.check(lambda model, x: x.sin()).kept_bytes


def test_must_recompute_is_refused_for_the_result_of_a_kernel_that_is_excluded():
    @never_recompute
    class Excluded(kernels.FillsItsOutput):
        pass

    model = Model(torch.device("cpu"), 0)
    scheduler = scheduler_with(policy=always(CheckpointPolicy.MUST_RECOMPUTE))
    with pytest.raises(CheckpointError, match="code that the recorder cannot see into"), scheduler:
        model.loss(lambda model, x: Excluded.apply(x, kernels.through_pointer)).backward()
