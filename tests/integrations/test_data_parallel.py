"""Each `check_` function runs on both ranks, which have different data and different budgets."""

import contextlib
import functools
import shutil
import types

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import offload
import recomputed
from offload import cgroup, directory
from recomputed.integrations.pipelining import attach
from tests.allocations import run_both
from tests.support import MiB, assert_identical, offloading, recomputing, scheduler_with

LAYERS, ROWS, WIDTH = 4, 64, 32


class Block(nn.Module):
    def __init__(self, region=False):
        super().__init__()
        self.region = region
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + (recomputed.checkpoint(self.update, x) if self.region else self.update(x))

    def update(self, x):
        return self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.1))


class Net(nn.Module):
    def __init__(self, regions=None, skipped=None, block=Block):
        super().__init__()
        self.regions, self.skipped = regions, skipped
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block(region=regions == "inside") for _ in range(LAYERS))

    def forward(self, x):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            if index != self.skipped:
                x = recomputed.checkpoint(block, x) if self.regions == "around" else block(x)
        return x


@functools.cache
def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def shard(model, **options):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh(), **options)
    return model


def local_weights(model):
    return [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]


def train(build, context, steps=2):
    """Two micro-batches a step. Under DDP, the first does not synchronize."""
    torch.manual_seed(0)
    model = build()
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        for syncing in (getattr(model, "no_sync", contextlib.nullcontext), contextlib.nullcontext):
            with context, syncing():
                model(torch.randn(ROWS, WIDTH)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return local_weights(model)


def train_with_one_tight_rank(build, share=0.5, gathered_bytes=0, **limits):
    """Rank 1 evicts nothing, so the ranks would disagree on any collective that a replay made."""
    roomy = scheduler_with()
    train(build, roomy, steps=1)
    limit_bytes = int(roomy.report().peak_activation_bytes * (share, 2)[dist.get_rank()])
    scheduler = scheduler_with(limit_bytes, **limits)
    plain = functools.partial(train, build, contextlib.nullcontext())
    # Gloo's thread may be the one that frees DDP's bucket, and the profiler then does not hear of it.
    bucket_bytes = sum(weight.nbytes for weight in Net().parameters())
    scheduled = functools.partial(train, build, scheduler)
    assert_identical(*run_both(plain, scheduled, limit_bytes + gathered_bytes, ignored_bytes=bucket_bytes))
    report = scheduler.report()
    assert (report.recomputed_bytes + report.offloaded_bytes > 0) == (dist.get_rank() == 0)


def check_ddp(unused, regions):
    def build():
        net = Net(regions, skipped=dist.get_rank() if unused else None)
        return DistributedDataParallel(net, find_unused_parameters=unused)

    train_with_one_tight_rank(build)


@pytest.mark.parametrize("regions", [None, "around"])
@pytest.mark.parametrize("unused", [False, True], ids=["all used", "find_unused_parameters"])
def test_ddp(on_ranks, unused, regions):
    on_ranks(check_ddp, unused, regions)


FSDP = {
    "resharding": {},
    "not resharding": {"reshard_after_forward": False},
    "bf16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
}


def check_fsdp(kind):
    def build():
        return shard(Net(), **FSDP[kind])

    # Weights that stay gathered until backward look like saved tensors from outside.
    gathered_bytes = sum(weight.nbytes for weight in Net().parameters()) * (kind == "not resharding")
    train_with_one_tight_rank(build, 0.7, gathered_bytes)
    train_with_one_tight_rank(build, 0.3, gathered_bytes, disk="64MiB")


@pytest.mark.parametrize("kind", FSDP)
def test_fsdp(on_ranks, kind):
    on_ranks(check_fsdp, kind)


def check_the_update_inside_the_block():
    def run(context):
        torch.manual_seed(0)
        model = shard(Net())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            with context:
                model(torch.randn(ROWS, WIDTH)).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
        return local_weights(model)

    scheduler = recomputing()
    assert_identical(run(scheduler), run(contextlib.nullcontext()))
    assert scheduler.report().recomputed_bytes > 0


def test_sharded_gradients_may_be_clipped_and_applied_inside_the_block(on_ranks):
    on_ranks(check_the_update_inside_the_block)


def check_fsdp_regions(regions):
    scheduler = (recomputing, offloading)[dist.get_rank()]()
    expected = train(lambda: shard(Net()), contextlib.nullcontext())
    assert_identical(train(lambda: shard(Net(regions)), scheduler), expected)
    return scheduler.report()


@pytest.mark.parametrize("regions", [None, "inside", "around"])
def test_fsdp_when_one_rank_drops_all_it_can_and_the_other_offloads(on_ranks, regions):
    dropping, moving = on_ranks(check_fsdp_regions, regions)
    assert dropping.recomputed_bytes > 0
    assert moving.offloaded_bytes > 0


def check_prefetch_under_fsdp(regions):
    def gradients(scheduler):
        torch.manual_seed(0)
        model = shard(Net(regions))
        with scheduler or contextlib.nullcontext():
            loss = model(torch.randn(ROWS, WIDTH)).square().mean()
            assert not hasattr(model.stem.weight, "to_local") and hasattr(
                model.blocks[0].up.weight, "to_local"
            )
            if scheduler and dist.get_rank() == 0:
                scheduler.prefetch().wait()
            loss.backward()
        return [parameter.grad.to_local() for parameter in model.parameters()]

    assert_identical(gradients(recomputing()), gradients(None))


@pytest.mark.parametrize("regions", [None, "inside", "around"])
def test_one_rank_may_prefetch_while_the_weights_are_sharded(on_ranks, regions):
    on_ranks(check_prefetch_under_fsdp, regions)


class Reducing(Block):
    functional = False

    def update(self, x):
        mean = x.detach().mean(0) * 2
        if self.functional:
            mean = collectives.all_reduce(mean, "sum", dist.group.WORLD)
        else:
            dist.all_reduce(mean)
        return super().update(x * mean.cos())


class FunctionallyReducing(Reducing):
    functional = True


def check_collectives(block, regions):
    scheduler = (recomputing, scheduler_with)[dist.get_rank()]()
    expected = train(lambda: Net(block=block), contextlib.nullcontext())
    assert_identical(train(lambda: Net(regions, block=block), scheduler), expected)
    assert (scheduler.report().recomputed_bytes > 0) == (dist.get_rank() == 0 or regions is not None)


@pytest.mark.parametrize("regions", [None, "inside"])
@pytest.mark.parametrize("block", [Reducing, FunctionallyReducing])
def test_a_collective_in_the_forward_is_not_replayed_by_one_rank_alone(on_ranks, block, regions):
    on_ranks(check_collectives, block, regions)


def check_a_data_parallel_stage(wrap, checkpoint):
    def run(scheduler):
        torch.manual_seed(0)
        model = wrap(Net())
        torch.manual_seed(dist.get_rank())
        # Given shapes, because torch 2.13 breaks DDP when it finds them out by itself.
        example = torch.randn(ROWS // 2, WIDTH)
        shapes = {"input_args": example, "output_args": example.clone().requires_grad_()}
        alone = dist.new_subgroups(1)[0]
        stage = pipelining.PipelineStage(model, 0, 1, torch.device("cpu"), group=alone, **shapes)
        schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
        if scheduler:
            attach(schedule, scheduler, checkpoint=checkpoint)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, target in torch.randn(2, 2, ROWS, WIDTH):
            schedule.step(x, target=target)
            optimizer.step()
            optimizer.zero_grad()
        return local_weights(model)

    scheduler = (recomputing, scheduler_with)[dist.get_rank()]()
    assert_identical(run(scheduler), run(None))
    return scheduler.report()


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard], ids=["ddp", "fsdp"])
def test_a_pipeline_stage_may_be_data_parallel(on_ranks, wrap, checkpoint):
    assert on_ranks(check_a_data_parallel_stage, wrap, checkpoint)[0].recomputed_bytes > 0


def check_shares(path):
    free_bytes = 64 * 1024 * MiB
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=free_bytes))
        patch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free_bytes))
        patch.setattr(cgroup, "headroom_bytes", lambda: None)
        assert directory.free_bytes(path) == free_bytes // 2
        scheduler = recomputed.RecomputeScheduler()
        train(Net, scheduler, steps=1)
        resident_bytes = offload.device_for(torch.device("cpu")).used_bytes()
    assert 0.4 * free_bytes < scheduler.report().limit_bytes + resident_bytes < 0.5 * free_bytes


def test_the_defaults_leave_the_other_rank_its_share_of_the_machine(on_ranks, tmp_path):
    on_ranks(check_shares, tmp_path)
