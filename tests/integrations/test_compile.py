import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import recomputed
from tests.allocations import run_both
from tests.support import assert_identical, offloading, recomputing, scheduler_with

pytestmark = [
    # The compiler imports parts of torch that torch has deprecated.
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    # Dynamo reads `.grad` of its inputs, and can hide this warning only if it is not an error.
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]

LAYERS, ROWS, WIDTH = 4, 64, 32


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Backend:
    """Traces forward and backward as Inductor's front end does, and counts graphs and their calls."""

    def __init__(self):
        self.graphs = self.calls = 0
        self.compile = aot_autograd(fw_compiler=self._forward, bw_compiler=lambda g, _: make_boxed_func(g))

    def _forward(self, graph, inputs):
        def run(*args):
            self.calls += 1
            return graph(*args)

        self.graphs += 1
        return make_boxed_func(run)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x)), 0.1))


@pytest.fixture
def model(device):
    return nn.Sequential(*(Block() for _ in range(LAYERS))).to(device)


def gradients(model, forward, context=None):
    torch.manual_seed(1)
    model.zero_grad()
    with context or contextlib.nullcontext():
        x = torch.randn(ROWS, WIDTH, device=next(model.parameters()).device, requires_grad=True)
        forward(x).sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


def in_regions(blocks):
    def forward(x):
        for block in blocks:
            x = recomputed.checkpoint(block, x)
        return x

    return forward


@pytest.mark.parametrize("compiled_first", [False, True], ids=["compiled inside", "compiled before"])
def test_a_compiled_model_stays_compiled_and_its_tensors_are_offloaded(model, compiled_first):
    backend, scheduler = Backend(), offloading()
    compiled = torch.compile(model, backend=backend.compile, fullgraph=True)
    before = [gradients(model, compiled)] if compiled_first else []
    inside = [gradients(model, compiled, scheduler) for _ in range(3)]
    after = gradients(model, compiled)
    assert (backend.graphs, backend.calls) == (1, 4 + compiled_first)
    for result in (*before, *inside):
        assert_identical(result, after)
    assert scheduler.report().offloaded_bytes >= LAYERS * ROWS * 4 * WIDTH * 4


@pytest.mark.parametrize("join", [lambda blocks: nn.Sequential(*blocks), in_regions], ids=["bare", "regions"])
def test_compiled_blocks_are_called_again(model, join, device):
    backend = Backend()
    blocks = [torch.compile(block, backend=backend.compile, fullgraph=True) for block in model]
    roomy = scheduler_with()
    expected = gradients(model, nn.Sequential(*blocks))
    assert_identical(gradients(model, nn.Sequential(*blocks), roomy), expected)

    limit_bytes = roomy.report().kept_bytes * 6 // 10
    scheduler = scheduler_with(limit_bytes)
    for _ in range(6):
        backend.calls = 0
        assert_identical(gradients(model, join(blocks), scheduler), expected)
        assert LAYERS < backend.calls <= 2 * LAYERS
    run_both(
        lambda: gradients(model, nn.Sequential(*blocks)),
        lambda: gradients(model, join(blocks), scheduler),
        limit_bytes,
        device,
    )
    assert backend.graphs == 1


def test_regions_around_compiled_blocks_under_autocast_compile_nothing_after_the_first_step(model, device):
    def autocast(forward):
        return torch.autocast(device.type, torch.bfloat16)(forward)

    backend, scheduler = Backend(), recomputing()
    blocks = [torch.compile(block, backend=backend.compile, fullgraph=True) for block in model]
    expected = gradients(model, autocast(nn.Sequential(*blocks)))
    assert_identical(gradients(model, autocast(in_regions(blocks)), scheduler), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(gradients(model, autocast(in_regions(blocks)), scheduler), expected)
    assert scheduler.report().recomputed_bytes > 0


# With it, a region on CUDA draws from a generator of its own, and even two plain steps differ.
@torch._functorch.config.patch(graphsafe_rng_functionalization=False)
def test_a_region_inside_compiled_code_does_not_break_the_graph(model):
    backend, scheduler = Backend(), offloading()
    compiled = torch.compile(in_regions(list(model)), backend=backend.compile, fullgraph=True)
    expected = gradients(model, compiled)
    assert_identical(gradients(model, compiled, scheduler), expected)
    assert (backend.graphs, backend.calls) == (1, 2)
    assert scheduler.report().offloaded_bytes > 0


def test_eager_code_between_graphs_is_still_recorded(model):
    def forward(x):
        return model[2](middle(model[0](x)))

    middle = torch.compiler.disable(model[1])
    backend, scheduler = Backend(), recomputing()
    compiled = torch.compile(forward, backend=backend.compile)
    model = model[:3]
    expected = gradients(model, compiled)
    graphs = backend.graphs
    for _ in range(2):
        assert_identical(gradients(model, compiled, scheduler), expected)
    assert backend.graphs == graphs
    assert scheduler.report().recomputed_bytes > 0


def test_a_retained_session_survives_inductor_overwriting_its_saved_tensors(device):
    weight = nn.Parameter(torch.randn(WIDTH, WIDTH, device=device))
    x = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: (x @ weight).sin(), fullgraph=True)
    dy = torch.randn_like(x)
    expected = torch.autograd.grad(compiled(x), (x, weight), dy)

    def twice(y):
        # With donation on, torch would refuse to keep the graph. The compiled kernels stay as they are.
        with torch._functorch.config.patch(donated_buffer=False):
            return [torch.autograd.grad(y, (x, weight), dy, retain_graph=True) for _ in range(2)]

    assert not torch.equal(twice(compiled(x))[1][0], expected[0]), "Inductor has overwritten nothing"
    for context in (contextlib.nullcontext(), recomputing(), offloading()):
        with torch.compiler.set_stance("fail_on_recompile"), context:
            y = recomputed.checkpoint(compiled, x)
            with recomputed.recompute_session_ctx("retained", retain_on_unpack=True):
                assert_identical(twice(y), [expected] * 2)
            recomputed.clear_recompute_session("retained")


def test_a_whole_compiled_model_that_does_not_fit_is_told_to_compile_its_blocks(model):
    compiled, roomy = torch.compile(model, backend="aot_eager"), scheduler_with()
    gradients(model, compiled, roomy)
    half = roomy.report().kept_bytes // 2
    with pytest.raises(recomputed.BudgetError, match=r"no tier lowers it.*block\.compile\(\)") as caught:
        gradients(model, compiled, scheduler_with(half, disk="1GiB"))
    gradients(model, compiled, scheduler_with(caught.value.needed_bytes, disk="1GiB"))
    blocks = nn.Sequential(*(torch.compile(block, backend="aot_eager") for block in model))
    gradients(model, blocks, scheduler_with(half, disk="1GiB"))


def test_a_compiled_block_updates_its_statistics_once(device):
    def run(scope):
        torch.manual_seed(0)
        layers = [nn.Sequential(Block(), nn.BatchNorm1d(WIDTH)).to(device) for _ in range(LAYERS)]
        model = nn.Sequential(*(torch.compile(layer, backend="aot_eager") for layer in layers))
        return [gradients(model, model, scope) for _ in range(5)], list(model.buffers())

    scheduler = recomputing()
    assert_identical(run(scheduler), run(None))
    assert scheduler.report().recomputed_bytes > 10 * scheduler.report().kept_bytes
