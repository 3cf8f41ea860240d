"""Two ranks with CUDA tensors. gloo stands in for NCCL: it has streams of its own, and uses the host."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

from examples.integrations.ranks import Ranks
from recomputed import BudgetError
from tests import software_gpu
from tests.integrations.test_data_parallel import ROWS, WIDTH, Net, local_weights
from tests.integrations.test_sharding import counting_collectives
from tests.support import assert_identical, offloading, recomputing, scheduler_with


@pytest.fixture(scope="module")
def ranks():
    with contextlib.closing(Ranks()) as ranks:
        yield ranks


def fully_sharded(model):
    mesh = init_device_mesh("cuda", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model):
    plan = {"up": parallel.ColwiseParallel(use_local_output=False), "down": parallel.RowwiseParallel()}
    mesh = init_device_mesh("cuda", (2,))
    for block in model.blocks:
        parallel.parallelize_module(block, mesh, plan)
    return model


def train(spread, context):
    torch.cuda.set_device(0)
    torch.manual_seed(0)
    model = spread(Net().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for batch in torch.randn(3, ROWS, WIDTH, device="cuda"):
        with context:
            model(batch * (1 + dist.get_rank())).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.detach().cpu() for weight in local_weights(model)]


def check_exactness(spread, tight):
    warnings.simplefilter("ignore")
    scheduler = (tight, scheduler_with)[dist.get_rank()]()
    train(spread, contextlib.nullcontext())  # DTensor shares its random state once.
    expected = counting_collectives(lambda: train(spread, contextlib.nullcontext()))
    weights, collectives = counting_collectives(lambda: train(spread, scheduler))
    assert_identical(weights, expected[0])
    assert collectives == expected[1]
    assert not (software_gpu.IS_PRESENT and software_gpu.take_races())
    return scheduler.report()


@pytest.mark.parametrize("spread", [DistributedDataParallel, fully_sharded, tensor_parallel])
def test_a_tight_rank_gives_the_plain_weights_with_the_same_collectives(ranks, spread):
    assert ranks.run(check_exactness, spread, recomputing, timeout_seconds=150)[0].recomputed_bytes > 0
    assert ranks.run(check_exactness, spread, offloading, timeout_seconds=150)[0].offloaded_bytes > 0


def check_a_failure():
    with pytest.raises(BudgetError) as caught:
        train(fully_sharded, scheduler_with(["1GiB", "1KiB"][dist.get_rank()]))
    return str(caught.value)


def test_ranks_fail_together(ranks):
    with contextlib.closing(ranks):
        other, own = ranks.run(check_a_failure, timeout_seconds=150)
    assert other.startswith("Rank 1 has failed") and own in other
