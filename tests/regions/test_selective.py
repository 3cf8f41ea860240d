"""Selective contexts: which ops run again, and where the others' results wait."""

import collections
import contextlib
import functools
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import recomputed
from recomputed import (
    BudgetError,
    CheckpointError,
    checkpoint,
    create_selective_checkpoint_contexts,
    is_recomputing,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from recomputed import CheckpointPolicy as Policy
from tests.regions.programs import (
    TENSOR_BYTES,
    WIDTH,
    Block,
    OpaqueSine,
    Tower,
    assert_as_plain,
    batch,
    train,
)
from tests.regions.test_identity import Tagged, plain
from tests.support import assert_identical, scheduler_with

aten = torch.ops.aten
ANSWERS = [*Policy, True, False]
RECOMPUTES = (Policy.MUST_RECOMPUTE, Policy.PREFER_RECOMPUTE, False)
OFFLOADS = (Policy.MUST_CPU_OFFLOAD, Policy.PREFER_CPU_OFFLOAD)


def selective(policy, allow_mutation=False, call=checkpoint, **options):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy, allow_mutation)
    return functools.partial(call, use_reentrant=False, context_fn=contexts, **options)


def for_matmuls(answer):
    return lambda context, op, *args, **kwargs: answer if op is aten.addmm.default else False


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("answer", ANSWERS, ids=str)
def test_every_answer_is_exact(device, context, answer):
    assert_as_plain(Tower(2, dropout=0.2).to(device), train, context, selective(for_matmuls(answer)), steps=3)


@pytest.mark.parametrize("answer", [True, Policy.PREFER_CPU_OFFLOAD], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_caching_every_op_is_exact(device, context, answer, autocast):
    def program(model, call):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = call(model[0], call(model, batch(device))).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    block = Block()
    model = torch.nn.Sequential(block, torch.nn.BatchNorm1d(WIDTH), block).to(device)
    assert_as_plain(model, program, context, selective(lambda *_, **__: answer))


@pytest.mark.parametrize(
    "policy", [*map(for_matmuls, ANSWERS), [aten.addmm.default]], ids=[*map(str, ANSWERS), "list"]
)
@pytest.mark.parametrize("call", [checkpoint, torch.utils.checkpoint.checkpoint], ids=["ours", "torch's"])
def test_a_cached_op_does_not_run_again(device, policy, call):
    loss = selective(policy, call=call)(Block().to(device), batch(device)).sum()
    with Counting() as mode:
        loss.backward()
    again = callable(policy) and policy(None, aten.addmm.default) in RECOMPUTES
    assert (mode.counts[aten.addmm.default], mode.counts[aten.sin.default]) == (2 * again, 2)


def test_torchs_contexts_work_in_our_checkpoint(device, context):
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [aten.addmm.default]
    )
    assert_as_plain(Tower().to(device), train, context, functools.partial(checkpoint, context_fn=contexts))


def test_torchs_selective_checkpoint_works_inside_a_region(device, context):
    contexts = functools.partial(
        torch.utils.checkpoint.create_selective_checkpoint_contexts, [aten.addmm.default]
    )
    inner = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)

    def program(block, call):
        call(lambda x: block(inner(block, x)), batch(device)).sum().backward()

    assert_as_plain(Block().to(device), program, context)


def test_the_policy_sees_the_run_the_result_and_the_arguments(device):
    seen = []

    def policy(context, op, *args, **kwargs):
        if op is aten.add.Tensor:
            seen.append((context.is_recompute, context.op_output.clone(), args[0], kwargs))
        return False

    x = batch(device)
    selective(policy)(lambda x: torch.add(x, x, alpha=2).sin(), x).sum().backward()
    runs = [False, True] if torch.__version__ < "2.13" else [False]
    assert_identical(seen, [(replay, torch.add(x, x, alpha=2), x, {"alpha": 2}) for replay in runs])


@pytest.mark.parametrize("nested", [False, True])
def test_the_policy_is_asked_as_torch_asks_it(device, nested):
    if nested and torch.__version__ < "2.13":
        pytest.skip("its inner checkpoint runs ops of its own")

    def questions(api):
        asked, model = [], torch.nn.Sequential(torch.nn.BatchNorm1d(WIDTH), Block()).to(device)

        def policy(context, op, *args, **kwargs):
            asked.append((op, context.is_recompute))
            return op is aten.addmm.default

        def function(x):
            if not nested:
                return model(x)
            return model(api.checkpoint(plain, x.as_subclass(Tagged), use_reentrant=False))

        contexts = functools.partial(api.create_selective_checkpoint_contexts, policy)
        y = api.checkpoint(function, batch(device), use_reentrant=False, context_fn=contexts)
        y.sum().backward()
        return asked

    assert questions(recomputed) == questions(torch.utils.checkpoint)


@torch.library.custom_op("test_selective::costly", mutates_args=())
def costly(x: torch.Tensor) -> torch.Tensor:
    costly_runs.append(None)
    return x * 2


costly.register_autograd(lambda ctx, grad: grad * 2)
costly_runs = []
saving_costly = selective([torch.ops.test_selective.costly.default])


def _two_results(block):
    def function(x):
        y = costly(x) + 1
        return block(y), block(y * 2)

    for y in saving_costly(function, batch(block.layers[0].weight.device, requires_grad=False)):
        y.sum().backward()


def _gradient_inside(block):
    def function(x):
        y = costly(x) + 1
        return block(y * torch.autograd.grad(block(y).sum(), y)[0])

    saving_costly(function, batch(block.layers[0].weight.device)).sum().backward()


def _unpacked_twice(block):
    y = saving_costly(lambda x: block(costly(x) + 1), batch(block.layers[0].weight.device))
    node = y.grad_fn
    node.register_prehook(lambda _: node.saved_tensors and None)
    y.sum().backward()


@pytest.mark.parametrize("program", [_two_results, _gradient_inside, _unpacked_twice])
def test_must_save_holds_for_every_replay(device, program):
    block = Block().to(device)
    costly_runs.clear()
    program(block)
    assert len(costly_runs) == 1 and block.replays >= 2


@pytest.mark.parametrize("inner_regions", [False, True])
def test_must_save_holds_at_any_budget(device, inner_regions):
    def chain(x):
        for _ in range(6):
            x = OpaqueSine.apply(x)
        return x

    def function(x):
        replays[-1] += is_recomputing()
        x = costly(x) + 1
        return checkpoint(chain, checkpoint(chain, x)) if inner_regions else chain(x)

    x, replays = batch(device).detach().requires_grad_(), [0]
    expected = torch.autograd.grad(chain(chain(function(x))).sum(), x)
    for tensors in range(4, 16):
        costly_runs.clear()
        replays.append(0)
        with contextlib.suppress(BudgetError), scheduler_with(tensors * TENSOR_BYTES):
            y = checkpoint(chain, checkpoint(chain, saving_costly(function, x)))
            assert_identical(torch.autograd.grad(y.sum(), x), expected)
        assert len(costly_runs) <= 1
    assert max(replays) >= (1 if inner_regions else 2)


def test_a_replay_that_calls_a_cached_op_once_more(device):
    def function(x):
        return (x.exp().exp() if is_recomputing() else x.exp()).cos()

    y = selective([aten.exp.default])(function, batch(device))
    with pytest.raises(CheckpointError, match=r"invocation index 1 .*not found in storage"):
        y.sum().backward()


@pytest.mark.parametrize("answer", OFFLOADS, ids=str)
def test_offloading_uses_the_schedulers_tier_and_prefetches(device, answer):
    with contextlib.closing(scheduler_with(disk="64MiB")) as scheduler:
        model = Tower().to(device)
        with scheduler:
            loss = model(selective(for_matmuls(answer)))
            scheduler.prefetch().wait()
            loss.backward()
        report = scheduler.report()
    assert report.offloaded_bytes == 8 * TENSOR_BYTES
    assert report.reloads_on_demand == report.recomputed_bytes == 0


@pytest.mark.parametrize("answer", OFFLOADS, ids=str)
def test_what_is_offloaded_under_a_tight_budget_is_read_back_and_not_recomputed(device, answer):
    with contextlib.closing(scheduler_with(5 * TENSOR_BYTES, disk="64MiB")) as scheduler:
        call = selective(for_matmuls(answer))
        assert_as_plain(Tower(8).to(device), train, scheduler, call, within=5 * TENSOR_BYTES)
        report = scheduler.report()
    assert report.offloaded_bytes >= 16 * TENSOR_BYTES
    assert report.reloads_ahead + report.reloads_on_demand >= 11


@pytest.mark.parametrize("answer", OFFLOADS, ids=str)
def test_on_cpu_with_no_tier_the_tensor_is_kept(answer):
    for context in (contextlib.nullcontext(), scheduler_with()):
        block = Block()
        with context:
            y = selective(for_matmuls(answer))(block, batch("cpu"))
        assert block.alive() == 2
        del y


def test_must_save_binds_the_scheduler(device):
    model, budget = Tower(depth=6).to(device), 16 * TENSOR_BYTES
    assert_as_plain(model, train, scheduler_with(budget), selective(for_matmuls(Policy.PREFER_SAVE)))
    with pytest.raises(BudgetError, match="MUST_SAVE"), scheduler_with(budget):
        train(model, selective(for_matmuls(Policy.MUST_SAVE)))


@pytest.mark.parametrize(("answer", "count"), [(Policy.MUST_RECOMPUTE, 8), (Policy.PREFER_RECOMPUTE, 0)])
def test_must_recompute_binds_the_scheduler(device, answer, count):
    scheduler = scheduler_with()
    model = assert_as_plain(Tower().to(device), train, scheduler, selective(for_matmuls(answer)))
    assert scheduler.report().recomputed_bytes == count * TENSOR_BYTES
    assert model.replays() == [int(count > 0)] * 4


@pytest.mark.parametrize("answer", [True, Policy.MUST_CPU_OFFLOAD], ids=str)
def test_a_changed_cache_entry_raises_unless_allowed(device, replaying, answer):
    block, x = Block().to(device), batch(device, requires_grad=False)

    def function(x):
        return block(block.layers[0](x).clamp_(min=0))

    def policy(context, op, *args, **kwargs):
        return answer if op is aten.addmm.default and args[1].min() < -2 else False

    with pytest.raises(RuntimeError, match="has been mutated"), replaying:
        selective(policy)(function, x).sum().backward()
    with replaying:
        actual = torch.autograd.grad(selective(policy, True)(function, x).sum(), block.layers[1].weight)
    assert_identical(actual, torch.autograd.grad(function(x).sum(), block.layers[1].weight))


@pytest.mark.parametrize("explicit", [False, True])
def test_skipping_a_random_op_leaves_later_draws_alone(device, replaying, explicit):
    def program(block, call):
        generator = torch.Generator(device).manual_seed(1) if explicit else None

        def function(x):
            x = block(x + torch.randn(WIDTH, device=device, generator=generator))
            return block(x + torch.rand(WIDTH, device=device, generator=generator))

        call(function, batch(device)).sum().backward()

    call = selective(lambda context, op, *args, **kwargs: op.overloadpacket is aten.randn)
    assert_as_plain(Block().to(device), program, replaying, call)


def test_skipping_a_random_op_does_not_rewind_a_generator_that_is_not_preserved(device):
    def program(block, call):
        y = call(lambda x: block(x + torch.randn(WIDTH, device=device)), batch(device))
        (y * torch.rand_like(y)).sum().backward()

    call = selective([aten.randn.default], preserve_rng_state=False)
    assert_as_plain(Block().to(device), program, call=call)


@pytest.mark.parametrize(
    "call", [selective([]), functools.partial(checkpoint, debug=True)], ids=["selective", "debug"]
)
def test_a_kernel_that_conjugates_lazily(device, call):
    matrix = torch.randn(4, 3, dtype=torch.cfloat, device=device, requires_grad=True)
    results = call(torch.linalg.pinv, matrix), torch.linalg.pinv(matrix)
    assert_identical(*([y, torch.autograd.grad(y.abs().sum(), matrix)] for y in results))


def test_nested_selective_regions(device, context):
    def program(model, call):
        call(lambda: model.blocks[0](model(call) * batch(device))).sum().backward()

    assert_as_plain(Tower(dropout=0.2).to(device), program, context, selective([aten.addmm.default]), steps=2)


def test_a_selective_region_replayed_early(device, context):
    def program(model, call):
        with recompute_handle_collector_ctx() as handles:
            loss = model(call)
        for handle in handles:
            recompute_handle(handle, "s")
        with recompute_session_ctx("s"):
            loss.backward()

    assert_as_plain(Tower().to(device), program, context, selective([aten.addmm.default]))


@pytest.mark.parametrize(("respects", "count"), [(True, 3), (False, 1), (None, 1)])
def test_cached_results_go_through_the_surrounding_hooks_on_request(device, respects, count):
    calls = collections.Counter()

    def pack(tensor):
        calls["pack"] += 1
        return tensor.detach().clone()

    def unpack(tensor):
        calls["unpack"] += 1
        return tensor

    def program(block, call):
        calls.clear()
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            y = call(block, batch(device))
        calls["alive"] = block.alive()
        y.sum().backward()

    call = selective([aten.addmm.default], respect_saved_tensors_hooks=respects)
    assert_as_plain(Block().to(device), program, call=call)
    assert calls == {"pack": count, "unpack": count, "alive": 0 if respects else 2}


@pytest.mark.parametrize("runs_backward", [False, True])
def test_the_cache_is_freed_with_the_graph(device, context, no_collector, runs_backward):
    cached = []

    def policy(context, op, *args, **kwargs):
        cached.append(weakref.ref(context.op_output.untyped_storage()))
        return True

    with context:
        y = selective(policy)(lambda x: (x * 2).sin().cos() * 2, batch(device)).sum()
        if runs_backward:
            y.backward()
        del y
        assert cached and not any(storage() is not None for storage in cached)


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        ([aten.mm], ValueError, r"aten\.mm\.default"),
        ([torch.mm], ValueError, "to be an OpOverload"),
        ("mm", TypeError, "function or a list"),
        (lambda _, op, *args: None if op is aten.mm.default else False, TypeError, "returned None"),
        (lambda *_: 1, TypeError, "returned 1"),
    ],
)
def test_a_bad_policy(policy, error, message):
    with pytest.raises(error, match=message):
        selective(policy)(lambda x: x @ x.t(), batch("cpu"))
