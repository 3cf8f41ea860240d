"""Under `torch.compile` a region becomes torch's own. Around compiled code it stays ours."""

import functools

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

from recomputed import CheckpointPolicy as Policy
from recomputed import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
    is_recomputing,
    recompute_handle_collector_ctx,
)
from tests.regions.programs import WIDTH, Block, OpaqueSine, assert_as_plain, batch
from tests.support import assert_identical

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*not a leaf Tensor")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(x, weight):
    return (x @ weight).sin()


def matmuls_in_backward(function, device):
    """Compile `function(x, weight)` as one graph, and check its gradients against `layer`'s."""
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep, partition_fn=min_cut_rematerialization_partition)
    inputs = [torch.randn(WIDTH, WIDTH, device=device, requires_grad=True) for _ in range(2)]
    result = torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    assert_identical(
        torch.autograd.grad(result.sum(), inputs), torch.autograd.grad(layer(*inputs).sum(), inputs)
    )
    return sum(node.target is aten.mm.default for node in graphs[-1].graph.nodes)


def with_policy(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda x, weight: checkpoint(layer, x, weight, context_fn=contexts)


def for_matmuls(answer):
    return lambda context, op, *args, **kwargs: answer if op is aten.mm.default else False


decorated = checkpoint()(layer)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: checkpoint(layer, x, weight=w, use_reentrant=False, early_stop=False),
        lambda x, w: decorated(x, w),
        lambda x, w: decorated(x, weight=w),
        lambda x, w: checkpoint_sequential([lambda x: layer(x, w), torch.clone], 2, x),
    ],
    ids=["call", "decorator", "keyword", "sequential"],
)
def test_the_compiler_recomputes_a_region(device, function):
    with recompute_handle_collector_ctx() as handles:
        assert matmuls_in_backward(function, device) == 3
    assert handles == []


@pytest.mark.parametrize(
    ("policy", "count"),
    [
        (for_matmuls(Policy.MUST_SAVE), 2),
        (for_matmuls(Policy.PREFER_SAVE), 2),
        (for_matmuls(True), 2),
        ([aten.mm.default], 2),
        (for_matmuls(Policy.MUST_RECOMPUTE), 3),
        (for_matmuls(Policy.PREFER_RECOMPUTE), 3),
        (for_matmuls(False), 3),
    ],
)
def test_save_and_recompute_policies_are_translated(device, policy, count):
    assert matmuls_in_backward(with_policy(policy), device) == count


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (Policy.MUST_CPU_OFFLOAD, ValueError, "MUST_CPU_OFFLOAD"),
        (Policy.PREFER_CPU_OFFLOAD, ValueError, "PREFER_CPU_OFFLOAD"),
        ("save", TypeError, "returned 'save'"),
    ],
)
@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="its checkpoint leaves a context_fn's mode on the stack after an error"
)
def test_an_answer_that_the_compiler_cannot_follow(answer, error, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as caught:
        matmuls_in_backward(with_policy(for_matmuls(answer)), "cpu")
    assert type(caught.value.inner_exception) is error


def small_model(device):
    return torch.nn.Sequential(
        torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH), torch.nn.Tanh()
    ).to(device)


def test_a_region_around_compiled_code(device, replaying):
    runs = []

    def program(model, call):
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

        def function(x):
            runs.append(is_recomputing())
            return OpaqueSine.apply(compiled(x))

        call(function, batch(device)).sum().backward()

    assert_as_plain(small_model(device), program, replaying)
    assert runs == [False, False, True]


def test_a_graph_break_inside_a_compiled_region(device):
    def function(x, weight):
        x = layer(x, weight)
        torch._dynamo.graph_break()
        return layer(x, weight)

    x, weight = batch(device), torch.randn(WIDTH, WIDTH, device=device, requires_grad=True)
    result = torch.compile(lambda x: checkpoint(function, x * 2, weight), backend="aot_eager")(x)
    assert_identical(*(torch.autograd.grad(y.sum(), weight) for y in (result, function(x * 2, weight))))


@pytest.mark.parametrize("caches", [True, False])
@pytest.mark.parametrize("reached", ["directly", "through eager code"])
def test_a_replay_under_autocast_runs_the_forwards_graph(device, replaying, reached, caches):
    def program(model, call):
        torch.compiler.reset()
        compile_ = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
        part = compile_(lambda x: model[0](x))
        function = compile_(model[0]) if reached == "directly" else lambda x: model[1](part(x))
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=caches):
            loss = call(function, batch(device)).sum()
        with torch.compiler.set_stance("fail_on_recompile"):
            loss.backward()

    model = torch.nn.Sequential(small_model(device), Block().to(device))
    assert_as_plain(model, program, replaying)


def test_a_replay_leaves_no_stale_weight_in_autocasts_cache(device, replaying):
    torch.compile(lambda x: x + 1, backend="eager")(batch(device))

    def program(block, call):
        for _ in range(2):
            with torch.autocast(device.type, torch.bfloat16):
                loss = call(block, batch(device)).sum()
            loss.backward()
            with torch.no_grad():
                block.layers[0].weight.mul_(2)

    assert_as_plain(Block().to(device), program, replaying)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_replay_inside_autocast_leaves_its_cache_alone(device, compiles):
    if compiles:
        torch.compile(lambda x: x + 1, backend="eager")(batch(device))

    def program(model, call):
        with torch.autocast(device.type, torch.bfloat16):
            y = model[0](batch(device))
            call(model[1], batch(device)).sum().backward()
            model[0](y).sum().backward()

    assert_as_plain(torch.nn.Sequential(Block(), Block()).to(device), program)
