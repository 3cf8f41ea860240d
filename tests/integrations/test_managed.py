"""`manage` under DDP, FSDP2 and `torch.compile`. Each `check_` function runs on both ranks."""

import contextlib
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.integrations.test_data_parallel import local_weights, mesh
from tests.managed.loops import Net, adamw, is_in_a_file, offloaded_bytes, on_disk, start, starving
from tests.support import assert_identical

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="maps a file over a tensor's memory")


def train_with_one_tight_rank(make_model, make_optimizer=adamw, before_step=lambda: None):
    """Rank 1 moves nothing, so the ranks would disagree on anything that depended on the room."""

    def train(budget):
        loop = start(budget, make_optimizer, make_model)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            with getattr(loop.model, "no_sync", contextlib.nullcontext)():
                loop.backward()
            loop.backward()
            before_step()
            torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        return loop

    expected = local_weights(train(None).model)
    with contextlib.nullcontext() if dist.get_rank() else starving():
        loop = train(on_disk())
        moved = [nbytes > 0 for nbytes in offloaded_bytes(loop.block.report())]
        assert_identical(local_weights(loop.model), expected)
        loop.block.close()
    return moved


def check_ddp(as_views):
    return train_with_one_tight_rank(lambda: DistributedDataParallel(Net(), gradient_as_bucket_view=as_views))


@pytest.mark.parametrize("as_views", [False, True], ids=["copies", "gradient_as_bucket_view"])
def test_ddp(on_ranks, as_views):
    (state, gradients, weights), roomy = on_ranks(check_ddp, as_views)
    assert state and weights and (gradients or as_views) and not any(roomy)


def check_fsdp2(name):
    def make_model():
        model = Net(4, 256)
        for module in (*model.layers[1:], model):
            fully_shard(module, mesh=mesh())
        return model

    return train_with_one_tight_rank(make_model, functools.partial(getattr(torch.optim, name), lr=0.01))


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_under_fsdp2_only_the_optimizers_state_moves(on_ranks, name):
    assert on_ranks(check_fsdp2, name) == [[True, False, False], [False, False, False]]


def check_collectives_in_the_background():
    """Rank 1 joins only after rank 0's backward, so rank 0's are all unfinished while it moves state."""
    side, works, late = dist.new_group(), [], []

    def reduce(weight):
        if dist.get_rank():
            late.append(weight.grad)
        else:
            works.append(dist.all_reduce(weight.grad, async_op=True))

    def run(budget):
        loop = start(budget)
        torch.manual_seed(dist.get_rank())
        for weight in loop.model.parameters():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(reduce)
        for _ in range(2):
            loop.backward()
            assert dist.get_rank() or not any(
                is_in_a_file(w.grad) for w in loop.model.layers[2:].parameters()
            )
            dist.barrier(side)
            while late:
                dist.all_reduce(late.pop(0))
            while works:
                works.pop().wait()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
        return dict(loop.model.state_dict())

    expected = run(None)
    with starving():
        assert_identical(run(on_disk()), expected)


def test_a_gradient_stays_while_a_collective_has_it(on_ranks):
    on_ranks(check_collectives_in_the_background)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
def test_a_compiled_model():
    def run(budget):
        torch.compiler.reset()
        loop = start(budget)
        loop.model.compile(backend="aot_eager")
        loop.step(3)
        return loop

    with starving():
        loop = run(on_disk())
        assert all(offloaded_bytes(loop.block.report()))
        assert_identical(loop.model.state_dict(), run(None).model.state_dict())
