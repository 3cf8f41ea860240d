"""Small programs that each lean on one wait of the scheduler."""

import asyncio
import contextlib
import functools

import torch

from recomputed import (
    CheckpointPolicy,
    checkpoint,
    never_recompute,
    recompute_handle,
    recompute_handle_collector_ctx,
)
from recomputed._native import build
from tests.cuda.card import move_to, reuse_freed_blocks
from tests.models import Opaque
from tests.support import MiB, scheduler_with

aten = torch.ops.aten
SIDE = 64
NBYTES = 4 * SIDE * SIDE


class Program:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.weight = torch.nn.Parameter(torch.randn(SIDE, SIDE, device="cuda") / SIDE)
        self.first, self.second = torch.cuda.Stream(), torch.cuda.Stream()

    def begin(self):
        self.weight.grad = None
        torch.cuda.synchronize()
        torch.cuda.set_stream(self.first)

    def update(self):
        with torch.no_grad():
            self.weight.mul_(0.5)

    def pack_something(self):
        """The ledger takes over what the program has let go of only when it is next called."""
        return (self.weight - 1).sin().sum()

    def replay_on_side(self, op):
        """As backward does for the node after the one that it is at. Returns the value."""
        step = self.scheduler._steps.last
        (value,) = [
            value for value, label in self.table().saved().items() if getattr(label, "func", None) is op
        ]
        step.native.end_forward()
        step.engine.run(self.table().on_side, lambda: self.table().restore_ahead(value))
        return value

    def table(self):
        return build.load().Moves(self.scheduler._steps.last.native)

    def verify(self, value):
        assert self.scheduler._steps.last.engine.run(self.table().verify, value)


def program(*, dropped=(), offloaded=(), activations=MiB, side_stream=True, steps=2):
    """Runs its body again, because the checks of a first step block the host, which orders everything."""

    def policy(saved):
        if saved.op in dropped:
            return CheckpointPolicy.MUST_RECOMPUTE
        return CheckpointPolicy.MUST_CPU_OFFLOAD if saved.op in offloaded else CheckpointPolicy.MUST_SAVE

    def decorate(body):
        @functools.wraps(body)
        def run():
            scheduler = scheduler_with(activations, host=MiB, policy=policy, side_stream=side_stream)
            with contextlib.closing(scheduler):
                p = Program(scheduler)
                for p.step in range(steps):
                    p.begin()
                    body(p)

        return run

    return decorate


# The program's own streams


def _sealed_on_another_stream(p, make):
    with p.scheduler:
        x = make()
        loss = x.sin().sum()
        del x
        with torch.cuda.stream(p.second):
            p.pack_something()
    del loss


@program(offloaded=[aten.add.Tensor])
def offloaded_from_another_stream(p):
    _sealed_on_another_stream(p, lambda: p.weight + 1)


@program(offloaded=[aten.add.Tensor])
def slice_packed_on_another_stream(p):
    _sealed_on_another_stream(p, lambda: (p.weight + 1)[:2])


@program(dropped=[aten.add.Tensor])
def verified_on_another_stream(p):
    _sealed_on_another_stream(p, lambda: p.weight + 1)


@program()
def swapped_on_another_stream(p):
    weight, first, second = (torch.ones(4 * SIDE, 2 * SIDE, device="cuda") for _ in range(3))
    weight = torch.nn.Parameter(weight, requires_grad=False)
    with p.scheduler:
        weight.data.copy_(first)
        loss = (weight * p.weight.sum()).sum()
        p.second.wait_stream(p.first)
        first.mul_(1)
        with torch.cuda.stream(p.second):
            weight.data.copy_(second)
    del loss


@program(dropped=[aten.add.Tensor], steps=1)
def suspected_on_another_stream(p):
    with p.scheduler:
        loss = (p.weight + 1).sin().sum() + p.pack_something()
        with torch.cuda.stream(p.second):
            torch.ones(1, device="cuda")
            p.weight.data_ptr()
        p.weight.data.mul_(1)
    del loss


@program(dropped=[aten.add.Tensor])
def suspected_after_an_update(p):
    with p.scheduler:
        p.update()
        loss = (p.weight + 1).sin().sum() + p.pack_something()
        if p.step:
            with torch.cuda.stream(p.second):
                torch.ones(1, device="cuda")
                p.weight.data_ptr()
        else:
            loss.backward()  # A graph that outlived its block would bring suspicion too early.
    del loss


@program(offloaded=[None])
def made_by_opaque_code_on_another_stream(p):
    with p.scheduler:
        with torch.cuda.stream(p.second):
            result = Opaque.apply(p.weight)
        p.pack_something()
    del result


@program(offloaded=[aten.add.Tensor, aten.sub.Tensor], activations=NBYTES)
def made_on_a_stream_that_saves_nothing(p):
    with p.scheduler:
        with torch.cuda.stream(p.second):
            x = p.weight + 1
        p.first.wait_stream(p.second)
        loss = x.sin().sum()
        del x
        loss = loss + p.pack_something() + p.pack_something()
        with torch.cuda.stream(p.second), torch.no_grad():
            reuse_freed_blocks()


@program(dropped=[aten.cos.default], side_stream=False)
def prefetched_on_another_stream(p):
    with p.scheduler:
        loss = (p.weight + 1).cos().sin().sum() + p.pack_something()
        with torch.cuda.stream(p.second):
            p.scheduler.prefetch().wait()
        loss.backward()


@program(dropped=[aten.add.Tensor], side_stream=False)
def read_from_another_streams_pool(p):
    with p.scheduler:
        loss = (p.weight + 1).sin().sum()
        with torch.cuda.stream(p.second):
            p.scheduler.prefetch().wait()
        loss.backward()
    with torch.cuda.stream(p.second):
        reuse_freed_blocks()


def handle_replayed_on_another_stream():
    scheduler = scheduler_with(policy=lambda saved: CheckpointPolicy.PREFER_RECOMPUTE)
    with contextlib.closing(scheduler):
        p = Program(scheduler)
        for _ in range(2):
            p.begin()
            with scheduler, recompute_handle_collector_ctx() as handles:
                loss = checkpoint(Opaque.apply, p.weight + 1, use_reentrant=False).sum()
            with torch.cuda.stream(p.second):
                recompute_handle(handles[0], "session")
            loss.backward()


@program(dropped=[None])
def region_called_on_a_stream_that_it_leaves(p):
    def region(x):
        p.first.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(p.first):
            return Opaque.apply(x).sum()

    x = torch.ones(SIDE, SIDE, device="cuda", requires_grad=True)
    p.second.wait_stream(p.first)
    with p.scheduler:
        with torch.cuda.stream(p.second):
            loss = checkpoint(region, x, use_reentrant=False)
        loss.backward()
    del loss
    with torch.cuda.stream(p.second):
        reuse_freed_blocks()


@program()
def awaited_on_another_stream(p):
    async def step():
        async with p.scheduler:
            loss = p.weight.sin().sum()
            move_to(p.second)
            await p.scheduler.backward(loss)
        p.update()

    asyncio.run(step())


# The side stream


@program(dropped=[aten.add.Tensor])
def replayed_ahead(p):
    with p.scheduler:
        (p.weight + 1).sin().exp().sum().backward()
    assert p.scheduler.report().replays_ahead


@program(dropped=[aten.cos.default])
def replayed_ahead_from_a_kept_value(p):
    with p.scheduler:
        (p.weight + 1).cos().sin().exp().sum().backward()


@program(dropped=[aten.add.Tensor, aten.cos.default])
def replayed_from_a_value_of_the_side_stream(p):
    with p.scheduler:
        loss = (p.weight + 1).cos().sin().sum()
        p.replay_on_side(aten.add.Tensor)
        loss.backward()


@program(dropped=[aten.add.Tensor])
def verified_after_a_replay_ahead(p):
    with p.scheduler:
        loss = (p.weight + 1).sin().sum()
        p.verify(p.replay_on_side(aten.add.Tensor))
    del loss


@program(dropped=[aten.add.Tensor])
def verified_from_a_value_of_the_side_stream(p):
    with p.scheduler:
        loss = (p.weight + 1).cos().sin().sum()
        source = p.replay_on_side(aten.add.Tensor)
        p.verify(next(value for value in p.table().saved() if value is not source))
    del loss


def _replay_a_branch_that_backward_skips(p):
    with p.scheduler:
        skipped = (p.weight + 1).sin().sum()
        loss = p.pack_something()
    return loss, skipped


@program(dropped=[aten.add.Tensor])
def weight_updated_after_a_replay_that_was_not_needed(p):
    loss, _skipped = _replay_a_branch_that_backward_skips(p)
    loss.backward()
    assert p.scheduler.report().replays_ahead
    p.update()


@program(dropped=[aten.add.Tensor])
def weight_updated_on_the_stream_that_called_backward(p):
    loss, _skipped = _replay_a_branch_that_backward_skips(p)
    move_to(p.second)
    loss.backward()
    p.update()


@never_recompute
class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].mul_(gradient)


@program(dropped=[aten.add.Tensor])
def source_of_a_replay_overwritten_by_backward(p):
    with p.scheduler:
        y = Overwriting.apply(p.weight)
        z, loss = y + 1, y.sum()
        del y
        skipped = z.sin().sum()
        del z
        p.replay_on_side(aten.add.Tensor)
        loss.backward()
    del skipped


@program(offloaded=[None])
def source_of_an_offload_overwritten_by_backward(p):
    with p.scheduler:
        Overwriting.apply(p.weight).sum().backward()
    assert p.scheduler.report().offloaded_bytes == NBYTES


@program(dropped=[aten.mul.Tensor])
def source_of_a_replay_freed_with_its_graph(p):
    with p.scheduler:
        x = p.weight + 1
        losses = x.sin().sum(), (x * 2).sin().sum()
        del x
        p.replay_on_side(aten.mul.Tensor)
        del losses
        with torch.no_grad():
            reuse_freed_blocks()


@program(dropped=[aten.add.Tensor])
def weight_updated_inside_backward(p):
    def update(_):
        p.update()

    bias = torch.nn.Parameter(torch.ones(SIDE, SIDE, device="cuda"))
    with p.scheduler, p.weight.register_post_accumulate_grad_hook(update):
        loss = p.pack_something()
        skipped = (p.weight.detach() + bias).sin().sum()
        (loss + (bias - 1).sin().sum()).backward()
    del skipped


@program(dropped=[aten.add.Tensor])
def weight_updated_during_a_replay_ahead(p):
    with p.scheduler:
        loss = (p.weight + 1).sin().sum()
        p.replay_on_side(aten.add.Tensor)
        p.update()
    del loss


# The copy streams


@program(offloaded=[aten.add.Tensor, aten.cos.default, aten.sin.default], activations=2 * NBYTES)
def reloaded(p):
    with p.scheduler:
        (p.weight + 1).cos().sin().sin().sum().backward()
    report = p.scheduler.report()
    assert report.reloads_ahead + report.reloads_on_demand
