"""FSDP2 and tensor parallelism, with no edit. Each `check_` function runs on both ranks."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

import recomputed
from recomputed import CheckpointError
from recomputed._compat import groups
from tests.integrations.test_data_parallel import LAYERS, ROWS, WIDTH, Block, Net, local_weights, shard, train
from tests.support import assert_identical, offloading, recomputing, scheduler_with

INPUT = ROWS * WIDTH * 4


def counting_collectives(work):
    before = sum(groups.count_collectives().values())
    return work(), sum(groups.count_collectives().values()) - before


def assert_same_with_one_tight_rank(build, tight):
    """Returns that rank's report."""
    scheduler = (tight, scheduler_with)[dist.get_rank()]()
    expected, plain_count = counting_collectives(lambda: train(build, contextlib.nullcontext(), steps=3))
    actual, count = counting_collectives(lambda: train(build, scheduler, steps=3))
    assert_identical(actual, expected)
    assert count == plain_count
    return scheduler.report()


class Auxiliary(Block):
    """Its extra loss is made after its result, so backward gets there before FSDP2 has gathered."""

    def forward(self, x):
        hidden = self.up(self.norm(x))
        result = x + self.down(F.gelu(hidden))
        self.extra = hidden.softmax(-1).square().mean()
        return result


class InPlace(Block):
    def forward(self, x):
        return x.clone().add_(self.update(x)).tanh_()


class Twice(Net):
    def forward(self, x):
        x = super().forward(super().forward(x))
        return x + sum(vars(block).pop("extra", 0) for block in self.blocks)


def nested():
    model = Net()
    for block in model.blocks:
        fully_shard(block.up, mesh=init_device_mesh("cpu", (2,)))
    return shard(model)


SHARDED = {
    "plain": lambda: shard(Net()),
    "not resharding": lambda: shard(Net(), reshard_after_forward=False),
    "bf16": lambda: shard(Net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "regions inside": lambda: shard(Net("inside")),
    "regions around": lambda: shard(Net("around")),
    "each block twice": lambda: shard(Twice()),
    "an auxiliary loss": lambda: shard(Twice(block=Auxiliary)),
    "a result that is saved": lambda: shard(Net(block=InPlace)),
    "nested": nested,
}


def check_fsdp(kind):
    return assert_same_with_one_tight_rank(SHARDED[kind], recomputing)


@pytest.mark.parametrize("kind", SHARDED)
def test_what_is_made_from_gathered_weights_is_rebuilt_with_no_extra_collective(on_ranks, kind):
    tight, roomy = on_ranks(check_fsdp, kind)
    assert roomy.recomputed_bytes == roomy.replays_on_demand == 0
    if kind in ("nested", "an auxiliary loss"):
        assert tight.recomputed_bytes > tight.kept_bytes / 2
    else:
        assert tight.kept_bytes <= 2 * (LAYERS + 2) * INPUT < tight.recomputed_bytes


def check_the_least_budget():
    return assert_same_with_one_tight_rank(SHARDED["plain"], lambda: scheduler_with((LAYERS + 14) * INPUT))


def test_it_needs_one_input_for_each_block_and_the_tensors_of_one(on_ranks):
    assert on_ranks(check_the_least_budget)[0].recomputed_bytes > 0


def check_an_update_before_backward():
    model = shard(Net())
    with pytest.raises(CheckpointError, match="modified in place"), recomputing():
        loss = model(torch.randn(ROWS, WIDTH)).sum()
        model.blocks[-1].up.weight.data.to_local().add_(1)
        loss.backward()


def test_shards_that_change_before_backward_are_loud(on_ranks):
    on_ranks(check_an_update_before_backward)


def check_a_region_around_several_blocks():
    def run(context):
        torch.manual_seed(0)
        model = Net()
        for block in model.blocks:
            fully_shard(block, mesh=init_device_mesh("cpu", (2,)))
        pairs = [nn.Sequential(*model.blocks[i : i + 2]) for i in (0, 2)]
        model.forward = lambda x: functools.reduce(
            lambda x, pair: recomputed.checkpoint(pair, x), pairs, model.stem(x)
        )
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        with context:
            model(torch.randn(ROWS, WIDTH)).sum().backward()
        return [weight.grad.to_local() for weight in model.parameters()]

    scheduler = scheduler_with((32, 1000)[dist.get_rank()] * INPUT)
    assert_identical(run(scheduler), run(contextlib.nullcontext()))
    return scheduler.report()


def test_a_region_that_gathers_replays_on_every_rank_and_is_reported_so(on_ranks):
    for report in on_ranks(check_a_region_around_several_blocks):
        assert report.replays_on_demand >= 2 and report.recomputed_bytes > 40 * INPUT
        assert max(report.kept_bytes, report.floor_bytes) <= 32 * INPUT and report.shared_bytes <= 2 * INPUT


def check_submitting():
    model, scheduler = shard(Net()), recomputing()
    with scheduler:
        loss = model(torch.randn(ROWS, WIDTH)).sum()
        results, count = counting_collectives(
            lambda: [scheduler.submit(h).wait() for h in scheduler.pending()]
        )
        assert results.count(False) >= LAYERS and count == 0
        loss.backward()


def test_what_needs_gathered_weights_is_left_to_backward(on_ranks):
    on_ranks(check_submitting)


def tensor_parallel(sequence=False, local=False, regions=None, fsdp=False):
    model = Net(regions)
    meshes = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    layout = Shard(0) if sequence else Replicate()
    for block in model.blocks:
        plan = {
            "up": parallel.ColwiseParallel(input_layouts=layout, use_local_output=local),
            "down": parallel.RowwiseParallel(output_layouts=layout),
        }
        if sequence:
            plan["norm"] = parallel.SequenceParallel(sequence_dim=0)
        parallel.parallelize_module(block, meshes["tensor"], plan)
        block.update = lambda x, block=block: block.down(F.gelu(block.up(block.norm(x))).sin())
    for module in (*model.blocks, model) if fsdp else ():
        fully_shard(module, mesh=meshes["data"])
    return model


PARALLEL = {
    "DTensor activations": {},
    "local activations": {"local": True},
    "sequence parallel": {"sequence": True},
    "under FSDP2": {"fsdp": True},
}


def check_tensor_parallel(kind, tight):
    return assert_same_with_one_tight_rank(functools.partial(tensor_parallel, **PARALLEL[kind]), tight)


@pytest.mark.parametrize("kind", PARALLEL)
def test_dtensor_activations_are_counted_dropped_and_offloaded(on_ranks, kind):
    # On each rank, each block saves three tensors of half the hidden width.
    hidden_bytes = LAYERS * 3 * 2 * INPUT
    dropping, roomy = on_ranks(check_tensor_parallel, kind, recomputing)
    assert roomy.kept_bytes > hidden_bytes and dropping.recomputed_bytes >= hidden_bytes
    # Only what collectives have made has to stay.
    assert dropping.kept_bytes <= (LAYERS * (2 if kind == "sequence parallel" else 1) + 1) * INPUT
    assert on_ranks(check_tensor_parallel, kind, offloading)[0].offloaded_bytes >= hidden_bytes


def check_tensor_parallel_regions():
    scheduler, build = (
        (recomputing, scheduler_with)[dist.get_rank()](),
        functools.partial(tensor_parallel, regions="inside"),
    )
    assert_identical(train(build, scheduler), train(build, contextlib.nullcontext()))
    return scheduler.report()


def test_a_region_with_a_collective_replays_on_every_rank(on_ranks):
    assert all(report.replays_on_demand >= LAYERS for report in on_ranks(check_tensor_parallel_regions))


def check_writes():
    def leaf():
        return nn.Parameter(distribute_tensor(torch.randn(64, 64), init_device_mesh("cpu", (2,)), [Shard(0)]))

    with pytest.raises(RuntimeError, match="modified by an inplace operation"), recomputing():
        saved = leaf() * 2
        result = saved.sin()
        saved.add_(1)
        result.to_local().sum().backward()

    weight = leaf()
    expected = torch.autograd.grad((weight * 2).sin().cos().to_local().sum(), weight)[0]
    with recomputing() as scheduler:
        loss = (weight * 2).sin().cos().to_local().sum()
        with torch.no_grad():
            weight.add_(1)
        loss.backward()
    assert scheduler.report().recomputed_bytes > 0
    assert_identical(weight.grad.to_local(), expected.to_local())

    with recomputing():
        loss = (weight * 2).sin().cos().to_local().sum()
    with torch.no_grad():
        weight.add_(1)
    with pytest.raises(CheckpointError, match="modified in place"):
        loss.backward()


def test_a_write_to_a_dtensor_is_exact_or_loud(on_ranks):
    on_ranks(check_writes)


def check_estimate(build):
    torch.manual_seed(0)
    model, batch = build(), torch.randn(ROWS * (1 + dist.get_rank() * (build is not tensor_parallel)), WIDTH)
    optimizer = torch.optim.AdamW(model.parameters())
    before = [weight.clone() for weight in local_weights(model)]
    found = recomputed.estimate(lambda: model(batch).square().mean().backward(), progress=False)
    assert_identical(local_weights(model), before)
    assert not optimizer.state and all(weight.grad is None for weight in model.parameters())
    with scheduler_with(found.least_activation_bytes):
        model(batch).square().mean().backward()
    return found


def data_parallel():
    return nn.parallel.DistributedDataParallel(Net())


def fully_sharded():
    return shard(Net())


@pytest.mark.parametrize("build", [data_parallel, fully_sharded, tensor_parallel])
def test_estimate_answers_for_the_worst_rank(on_ranks, build):
    first, second = on_ranks(check_estimate, build)
    assert first == second and first.least_activation_bytes < first.plain_activation_bytes / 2


def check_estimate_alone():
    model, batch = Net(), torch.randn(ROWS, WIDTH)
    return (
        dist.get_rank()
        or recomputed.estimate(lambda: model(batch).sum().backward(), progress=False).plain_activation_bytes
    )


def test_one_rank_may_estimate_a_model_of_its_own(on_ranks):
    assert on_ranks(check_estimate_alone)[0] > LAYERS * 8 * INPUT
