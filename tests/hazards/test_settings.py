"""Settings that differ between a forward and its replay or between steps, and kernels that a mode changes."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

from recomputed import checkpoint, create_selective_checkpoint_contexts
from tests.hazards.programs import flushing_denormals
from tests.regions.programs import OpaqueSine, directly
from tests.support import assert_identical, recomputing

SETTLED = 5
selectively = functools.partial(
    checkpoint,
    context_fn=functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]),
)
CALLS = {
    "scheduler": (recomputing, directly),
    "region": (contextlib.nullcontext, checkpoint),
    "selective region": (contextlib.nullcontext, selectively),
    "both": (recomputing, selectively),
}


@pytest.fixture(params=CALLS)
def assert_steps_exact(request):
    def check(step, settings):
        context, call = CALLS[request.param]
        context = context()
        for setting in settings:
            with context:
                actual = step(call, setting)
            assert_identical(actual, step(directly, setting))
        assert request.param != "scheduler" or context.report().recomputed_bytes

    return check


def test_denormals_are_replayed_as_the_forward_had_them(assert_steps_exact):
    gates = [torch.rand(64, requires_grad=True) for _ in range(4)]
    start = torch.rand(8, 64)

    def chain(x):
        for gate in gates:
            x = x * gate
        return OpaqueSine.apply(x * 1e30)

    def step(call, setting):
        scale, in_forward, in_backward = setting
        with flushing_denormals(in_forward):
            loss = call(chain, start * scale).sum()
        with flushing_denormals(in_backward):
            return torch.autograd.grad(loss, gates)

    flushed, kept = (step(directly, (1e-37, each, False)) for each in (True, False))
    assert not torch.equal(flushed[-1], kept[-1])
    underflows = [(1e-37, True, False), (1e-37, False, True), (1e-37, True, True)]
    assert_steps_exact(step, [(1, True, False)] * SETTLED + underflows)


async def test_an_awaited_backward_flushes_denormals_as_its_caller_does():
    with contextlib.closing(recomputing()) as scheduler:
        for flushes in (False, True, False):
            x = torch.ones(4, requires_grad=True)
            with flushing_denormals(flushes):
                async with scheduler:
                    await scheduler.backward((x * 1e-20 * 1e-20).sum())
            assert bool(x.grad.any()) is not flushes


@torch.library.custom_op("settings::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).float()


project.register_autograd(
    lambda ctx, grad: (grad @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

CALLS_OPS = {
    "custom op": project,
    "matrix_exp": lambda x, weight: torch.linalg.matrix_exp(x * weight / 4).float(),
    "affine_grid": lambda x, weight: (
        F.affine_grid((x * weight)[None, :2, :3], (1, 1, 16, 16), True).float().sum(-1)[0]
    ),
    "bilinear": lambda x, weight: F.bilinear(x, x, weight.expand(16, 16, 16)).float(),
    "cdist": lambda x, weight: torch.cdist(x, weight, compute_mode="use_mm_for_euclid_dist"),
}


@pytest.mark.parametrize("kernel", CALLS_OPS)
def test_autocast_reaches_into_kernels_from_any_step_on(assert_steps_exact, kernel):
    weight, start = torch.randn(16, 16, requires_grad=True), torch.randn(16, 16)

    def layers(x):
        return CALLS_OPS[kernel](CALLS_OPS[kernel](x, weight).sin(), weight).sin().cos()

    def step(call, is_on):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            loss = call(layers, start).sum()
        return loss, torch.autograd.grad(loss, weight)

    assert_steps_exact(step, [False] * (SETTLED + 2) + [True] * SETTLED + [False])


SPECTRA = {
    "svdvals": torch.linalg.svdvals,
    "eigvalsh": torch.linalg.eigvalsh,
    "eigvals": lambda a: torch.linalg.eigvals(a).abs(),
    "spectral norm": lambda a: torch.linalg.matrix_norm(a, 2),
    "nuclear norm": lambda a: torch.norm(a, "nuc"),
    "cond": torch.linalg.cond,
    "with vectors": lambda a: torch.linalg.svd(a, full_matrices=False).S,
}


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_a_spectrum_has_the_bits_that_it_has_with_no_mode(assert_steps_exact, device, spectrum):
    weight = torch.randn(96, 96, device=device, requires_grad=True)

    def step(call, needs_gradient):
        def layer(x):
            return (x * SPECTRA[spectrum](x if needs_gradient else x.detach())).sin().cos()

        return torch.autograd.grad(call(layer, (weight * 2).sin()).sum(), weight)

    assert_steps_exact(step, [False] * 3 + [True])
