"""A step that fails on one rank. The ranks live on after their errors, so their exit wakes no one."""

import asyncio
import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import pipelining

from examples.integrations.ranks import Ranks
from recomputed import BudgetError, CheckpointError
from recomputed.integrations.pipelining import attach
from tests.integrations.conftest import HANG_SECONDS, as_a_test
from tests.integrations.test_data_parallel import ROWS, WIDTH, Net
from tests.integrations.test_sharding import INPUT, data_parallel, fully_sharded, tensor_parallel
from tests.support import recomputing, scheduler_with


def on_fresh_ranks(function, *args):
    with contextlib.closing(Ranks()) as ranks:
        return ranks.run(as_a_test, function, *args, timeout_seconds=HANG_SECONDS)


def error_of(step):
    with pytest.raises(BudgetError) as caught:
        step()
    return str(caught.value), caught.value.needed_bytes, " ".join(getattr(caught.value, "__notes__", ()))


def step_under(scheduler, model):
    with scheduler:
        model(torch.randn(ROWS, WIDTH)).sum().backward()


def check_one_failure(build, failing_rank):
    model = build()
    return error_of(
        lambda: step_under(scheduler_with(INPUT if dist.get_rank() == failing_rank else "1GiB"), model)
    )


@pytest.mark.parametrize(("build", "rank"), [(data_parallel, 0), (fully_sharded, 1), (tensor_parallel, 0)])
def test_the_other_rank_raises_the_cause(build, rank):
    errors = on_fresh_ranks(check_one_failure, build, rank)
    (message, needed_bytes, _), (others, others_bytes, note) = errors[rank], errors[1 - rank]
    assert others.startswith(f"Rank {rank} has failed") and message in others and others_bytes == needed_bytes
    assert "process groups have been aborted" in note


def check_a_pipeline():
    rank = dist.get_rank()
    stage = pipelining.PipelineStage(Net(), rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 4, loss_fn=F.mse_loss)
    attach(schedule, scheduler_with(INPUT // 4 if rank else "1GiB"))
    batch = torch.randn(ROWS, WIDTH)
    return error_of(lambda: schedule.step(target=batch) if rank else schedule.step(batch))


def test_a_stage_stops_the_other_stages():
    assert on_fresh_ranks(check_a_pipeline)[0][0].startswith("Rank 1 has failed")


def check_all_failing():
    model = data_parallel()
    for _ in range(2):
        assert error_of(lambda: step_under(scheduler_with(INPUT), model))[2] == ""
    step_under(scheduler_with(), model)
    return model.module.stem.weight.grad.tolist()


def test_ranks_that_all_fail_at_one_place_can_go_on(on_ranks):
    first, second = on_ranks(check_all_failing)
    assert first == second


def check_a_model_of_its_own():
    scheduler = scheduler_with(INPUT)
    if dist.get_rank() == 0:
        error_of(lambda: step_under(scheduler, Net()))
    step_under(scheduler_with(), data_parallel())


def test_a_step_with_no_collectives_fails_alone(on_ranks):
    on_ranks(check_a_model_of_its_own)


def check_a_failure_at_the_end_of_an_async_block():
    scheduler, model = recomputing(), data_parallel()

    async def hook(event):
        await is_over.wait()
        raise CheckpointError("too late")

    async def step():
        async with scheduler:
            model(torch.randn(ROWS, WIDTH)).sum().backward()
            is_over.set()

    is_over = asyncio.Event()
    if dist.get_rank() == 0:
        scheduler.register_prefetch_hook(hook)
    with pytest.raises(RuntimeError, match="too late"):
        asyncio.run(step())
        step_under(scheduler, model)


def test_an_async_block_tells_the_other_rank():
    on_fresh_ranks(check_a_failure_at_the_end_of_an_async_block)


def check_a_new_group(store):
    rank, model = dist.get_rank(), data_parallel()
    scheduler = scheduler_with("1GiB" if rank else INPUT)
    with pytest.raises(RuntimeError):
        with scheduler:
            loss = model(torch.randn(ROWS, WIDTH)).sum()
        loss.backward()  # The rank that has room hears of it here, outside any block.
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    step_under(scheduler_with(), model := data_parallel())
    assert error_of(lambda: step_under(scheduler_with(INPUT), model))[2] == ""


def test_a_new_process_group_starts_afresh(tmp_path):
    on_fresh_ranks(check_a_new_group, tmp_path / "store")
