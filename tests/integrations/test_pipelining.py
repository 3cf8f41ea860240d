"""Each `check_` function runs on both ranks."""

import collections
import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.pipelining import schedules

import recomputed
from recomputed import BudgetError
from recomputed.integrations.pipelining import attach
from tests.allocations import run_both
from tests.models import Opaque
from tests.support import KiB, assert_identical, offloading, recomputing, scheduler_with

WIDTH, ROWS, MICROBATCHES = 32, 64, 4

SINGLE = ["GPipe", "1F1B"]
LOOPED = ["Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"]
SENDS_TO_ITSELF = pytest.mark.skipif(torch.__version__ < (2, 13), reason="gloo cannot run it in this torch")
V_SHAPED = [pytest.param(kind, marks=SENDS_TO_ITSELF) for kind in ("ZBVZeroBubble", "DualPipeV")]


class Block(nn.Module):
    """Three groups of parameters, buffers and dropout."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.1, self.training))


class OpaqueBlock(Block):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(Opaque.apply(self.up(Opaque.apply(self.norm(x)))))


class RegionBlock(OpaqueBlock):
    def forward(self, x):
        return recomputed.checkpoint(super().forward, x)


class LockstepBlock(OpaqueBlock):
    """A region with a collective, which replays for each session and not for the ledger."""

    def __init__(self):
        super().__init__()
        self.group = dist.new_subgroups(1)[0]

    def forward(self, x):
        return recomputed.checkpoint(self.reduce_and_run, x)

    def reduce_and_run(self, x):
        dist.all_reduce(torch.ones(1), group=self.group)
        return super().forward(x)


class Pipeline:
    def __init__(self, kind, block=Block, depth=2):
        rank = dist.get_rank()
        indices = [rank] if kind in SINGLE else [rank, rank + 2] if kind in LOOPED else [rank, 3 - rank]
        torch.manual_seed(rank)
        self.model = nn.ModuleList(nn.Sequential(*(block() for _ in range(depth))) for _ in indices)
        self.stages = [
            pipelining.PipelineStage(module, index, 2 * len(indices), torch.device("cpu"))
            for module, index in zip(self.model, indices, strict=True)
        ]
        self.schedule = schedules.get_schedule_class(kind)(
            self.stages[0] if kind in SINGLE else self.stages, MICROBATCHES, loss_fn=F.mse_loss
        )
        self.blocks = [block for stage in self.model for block in stage]
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def run(self, method):
        x, target = torch.randn(2, MICROBATCHES * ROWS, WIDTH)
        args = [x] if any(stage.is_first for stage in self.stages) else []
        losses = []
        last = {"target": target, "losses": losses} if any(stage.is_last for stage in self.stages) else {}
        output = method(*args, **last)
        return {"losses": [loss.detach() for loss in losses], "output": output}

    def train(self, steps=1):
        results = []
        for step in range(steps):
            results.append(self.run(self.schedule.step))
            if step == 0:
                # To learn a stage's shapes, torch has run it on uninitialized memory.
                for block in self.blocks:
                    block.norm.reset_running_stats()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return {"steps": results, "state": self.model.state_dict(), "next draw": torch.rand(4)}

    def calls_in_a_step(self):
        """Of each block. The first step is left out, as torch calls the stage to learn its shapes."""
        self.train()
        for block in self.blocks:
            block.calls = 0
        self.train()
        return {block.calls for block in self.blocks}


def train_exactly(kind, scheduler, block=Block, steps=2, within=None, **options):
    def scheduled():
        pipeline = Pipeline(kind, block)
        attach(pipeline.schedule, scheduler, **options)
        return pipeline.train(steps)

    expected, actual = run_both(lambda: Pipeline(kind, block).train(steps), scheduled, within)
    assert_identical(actual, expected)
    return scheduler.report()


def check_a_tight_budget(kind):
    roomy = train_exactly(kind, scheduler_with(), steps=1)
    assert roomy.recomputed_bytes == 0
    limit_bytes = roomy.peak_activation_bytes * (5 + dist.get_rank()) // 10
    report = train_exactly(kind, scheduler_with(limit_bytes), steps=3, within=limit_bytes)
    assert report.recomputed_bytes > 0


@pytest.mark.parametrize("kind", SINGLE + LOOPED + V_SHAPED)
def test_each_schedule_trains_to_the_same_weights_under_a_tight_budget(on_ranks, kind):
    on_ranks(check_a_tight_budget, kind)


def check_waiting(kind):
    replayed, reloaded = (
        train_exactly(kind, recomputing()),
        train_exactly(kind, offloading()),
    )
    return replayed, reloaded


@pytest.mark.parametrize("kind", ["GPipe", "1F1B"])
def test_a_stage_that_waits_for_its_gradient_has_everything_back_before_backward(on_ranks, kind):
    (replayed, reloaded), (last_replayed, _) = on_ranks(check_waiting, kind)
    assert replayed.replays_ahead >= MICROBATCHES
    assert replayed.replays_on_demand == 0
    assert reloaded.offloaded_bytes > 0
    assert reloaded.reloads_on_demand == 0
    assert last_replayed.replays_ahead == 0 < last_replayed.replays_on_demand


def check_the_order_of_posting(kind):
    pipeline, scheduler, events = Pipeline(kind), recomputing(), []
    attach(pipeline.schedule, scheduler)
    pipeline.train()

    class Work:
        def __init__(self, work):
            self.work = work

        def wait(self):
            events.append("wait")
            return self.work.wait()

    def post(ops, desc=None):
        events.append("post")
        return [Work(work) for work in real_post(ops, desc)]

    real_post = schedules._batch_p2p
    scheduler.register_prefetch_hook(lambda event: event.ahead and events.append("replay"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedules, "_batch_p2p", post)
        pipeline.train()
        assert schedules._batch_p2p is post
    return [event for event, before in zip(events, [None, *events], strict=False) if event != before]


@pytest.mark.parametrize("kind", ["GPipe", "1F1B"])
def test_each_micro_batch_is_replayed_between_posting_and_waiting(on_ranks, kind):
    events, _ = on_ranks(check_the_order_of_posting, kind)
    around = [events[i - 1 : i + 2] for i, event in enumerate(events) if event == "replay"]
    assert around == [["post", "replay", "wait"]] * MICROBATCHES


def check_whole_stages(kind, checkpoint):
    train_exactly(kind, scheduler_with(), OpaqueBlock, checkpoint=checkpoint)
    pipeline = Pipeline(kind, OpaqueBlock)
    attach(pipeline.schedule, scheduler_with(), checkpoint=checkpoint)
    return pipeline.calls_in_a_step()


@pytest.mark.parametrize("kind", ["GPipe", "InterleavedZeroBubble"])
@pytest.mark.parametrize(
    ("checkpoint", "replays"), [("never", 0), ("except_last", MICROBATCHES - 1), ("always", MICROBATCHES)]
)
def test_whole_stages_replay_once_for_each_chosen_micro_batch(on_ranks, kind, checkpoint, replays):
    assert on_ranks(check_whole_stages, kind, checkpoint) == [{MICROBATCHES + replays}] * 2


def check_regions_in_zero_bubble(kind, block):
    train_exactly(kind, recomputing(), block)
    pipeline = Pipeline(kind, block)
    attach(pipeline.schedule, recomputing())
    return pipeline.calls_in_a_step()


@pytest.mark.parametrize("block", [RegionBlock, LockstepBlock])
def test_the_input_and_weight_passes_share_one_replay(on_ranks, block):
    assert on_ranks(check_regions_in_zero_bubble, "InterleavedZeroBubble", block) == [{2 * MICROBATCHES}] * 2


def check_evaluation(kind, grad_enabled):
    def evaluate(pipeline):
        pipeline.train()
        with torch.set_grad_enabled(grad_enabled), recomputed.recompute_handle_collector_ctx() as handles:
            result = pipeline.run(pipeline.schedule.eval)
        assert handles == []
        assert scheduler.report().recomputed_bytes == 0
        return result, pipeline.train()

    scheduler = scheduler_with()
    expected = evaluate(Pipeline(kind))
    pipeline = Pipeline(kind)
    attach(pipeline.schedule, scheduler, checkpoint="always")
    assert_identical(evaluate(pipeline), expected)
    assert scheduler.report().recomputed_bytes > 0


@pytest.mark.parametrize(("kind", "grad_enabled"), [("GPipe", True), ("InterleavedZeroBubble", False)])
def test_evaluation_checkpoints_nothing(on_ranks, kind, grad_enabled):
    on_ranks(check_evaluation, kind, grad_enabled)


def check_labels():
    names = collections.Counter()
    for scheduler in (recomputing(), offloading()):
        pipeline = Pipeline("GPipe")
        attach(pipeline.schedule, scheduler)
        pipeline.train()
        with torch.autograd.profiler.profile() as profile:
            pipeline.train()
        names.update(event.name for event in profile.function_events)
    return {name for name in names if name.startswith("recomputed::")}


def test_profiler_labels_name_the_stage_and_the_micro_batch(on_ranks):
    for stage, labels in enumerate(on_ranks(check_labels)):
        for microbatch in range(MICROBATCHES):
            for work in ["replay", "offload"] + ["prefetch"] * (stage == 0):
                assert f"recomputed::{work} (stage {stage}, micro-batch {microbatch})" in labels
        assert all(f"(stage {stage}, micro-batch" in label for label in labels)


def lone_schedule(module):
    """A pipeline of one stage, whose failure leaves no peer waiting."""
    stage = pipelining.PipelineStage(module, 0, 1, torch.device("cpu"), group=dist.new_subgroups(1)[0])
    return stage, pipelining.ScheduleGPipe(stage, MICROBATCHES, loss_fn=F.mse_loss)


def check_an_exception(work):
    module, scheduler, failures = nn.Sequential(Block(), Block()), scheduler_with(), []
    stage, schedule = lone_schedule(module)
    attach(schedule, scheduler, checkpoint="always")
    x, target = torch.randn(2, MICROBATCHES * ROWS, WIDTH)
    schedule.step(x, target=target)

    def fail_from_the_second(*args):
        failures.append(KeyError(len(failures)))
        if len(failures) > 1:
            raise failures[-1]

    if work == "forward":
        module[1].register_forward_pre_hook(fail_from_the_second)
    else:
        module[1].up.weight.register_hook(fail_from_the_second)
    attributes, post = set(vars(stage)), schedules._batch_p2p
    with pytest.raises(KeyError) as caught:
        schedule.step(x, target=target)
    assert caught.value is failures[1]
    assert caught.value.__notes__ == [f"In the {work} of stage 0, micro-batch 1."]
    assert set(vars(stage)) == attributes
    assert schedules._batch_p2p is post
    with scheduler_with():  # It would raise inside a block that had stayed open.
        pass


@pytest.mark.parametrize("work", ["forward", "backward"])
def test_the_first_exception_reaches_the_caller_as_itself(on_ranks, work):
    on_ranks(check_an_exception, work)


def check_too_small_a_budget():
    _, schedule = lone_schedule(nn.Sequential(Block(), Block()))
    attach(schedule, scheduler_with(KiB))
    x, target = torch.randn(2, MICROBATCHES * ROWS, WIDTH)
    with pytest.raises(BudgetError, match="activations=1 KiB"):
        schedule.step(x, target=target)


def test_too_small_a_budget_is_a_budget_error(on_ranks):
    on_ranks(check_too_small_a_budget)


@contextlib.contextmanager
def no_cycle_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def check_nothing_is_left(kind):
    pipeline, scheduler, storages = Pipeline(kind, LockstepBlock), scheduler_with(), []
    attach(pipeline.schedule, scheduler)
    pipeline.train()
    for block in pipeline.blocks:
        block.down.register_forward_pre_hook(
            lambda _, args: storages.append(weakref.ref(args[0].untyped_storage()))
        )
    with no_cycle_collector():
        pipeline.train()
        assert len(storages) == 2 * MICROBATCHES * len(pipeline.blocks)
        assert not any(storage() for storage in storages)


@pytest.mark.parametrize("kind", ["1F1B", "InterleavedZeroBubble"])
def test_a_step_leaves_no_replayed_tensor_behind(on_ranks, kind):
    on_ranks(check_nothing_is_left, kind)


def check_attaching_again():
    pipeline, first, second = Pipeline("GPipe"), recomputing(), recomputing()
    attach(pipeline.schedule, first)
    attach(pipeline.schedule, second)
    pipeline.train()
    assert first.report().recomputed_bytes == 0 < second.report().recomputed_bytes


def test_attaching_again_replaces_the_scheduler(on_ranks):
    on_ranks(check_attaching_again)


def check_bad_arguments():
    pipeline = Pipeline("GPipe")
    with pytest.raises(TypeError, match="not PipelineStage"):
        attach(pipeline.stages[0], scheduler_with())
    with pytest.raises(TypeError, match="RecomputeScheduler, not '1GiB'"):
        attach(pipeline.schedule, "1GiB")
    with pytest.raises(ValueError, match="'except_last' or 'always', not True"):
        attach(pipeline.schedule, scheduler_with(), checkpoint=True)
    assert "step" not in vars(pipeline.schedule)


def test_bad_arguments_are_refused(on_ranks):
    on_ranks(check_bad_arguments)
