"""An unpack on the Python path: brings the value back, and starts on those that come next."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from recomputed import _compat
from recomputed._graph.rows import Context, Row
from recomputed._memory.geometry import copy_bytes
from recomputed._memory.lineage import chain_to
from recomputed._memory.queue import Queue
from recomputed._memory.restore import restore, start_urgent_reload
from recomputed._memory.values import ABSENT, ARRIVING, SHARED, Value
from recomputed._step.caller import current_caller
from recomputed._step.saved import Saved

if TYPE_CHECKING:
    from recomputed._step.step import Step

_GRAD, _IN_NODE, _IN_CUSTOM_NODE, _KEEPS_GRAPH = map(
    int, (Context.GRAD, Context.IN_NODE, Context.IN_CUSTOM_NODE, Context.KEEPS_GRAPH)
)


def current_context() -> int:
    context, node = _GRAD * torch.is_grad_enabled(), _compat.running_node()
    if node is None:
        return context
    if not _compat.is_custom_node(node):
        return context | _IN_NODE
    return context | _IN_NODE | _IN_CUSTOM_NODE | _KEEPS_GRAPH * _compat.backward_keeps_graph()


def sets_global_random_state(step: Step, saved: Saved) -> bool:
    _enter(step)
    chain = chain_to(saved.tracked.value) if saved.is_dropped() else None
    return chain is not None and chain.sets_global_random_state


def unpack(step: Step, saved: Saved, context: int) -> torch.Tensor:
    table, stats, ledger = step.table, step.stats, step.ledger
    step.log.add_event(Row.UNPACK, saved.index, context)
    _enter(step)
    value = saved.tracked.value
    if value.info.first_use is None:
        value.info.first_use = stats.clock
    value.info.last_use = stats.clock
    table.lock([value], 1)
    try:
        ledger.look()
        start_urgent_reload(ledger, value, ahead=False)
        queue = step.queue
        if queue is None and (table.in_tier or (table.streams.has_side and stats.evicted)):
            queue = step.queue = make_queue(step)
        if queue is not None:
            queue.visit(value)
            if table.in_tier:
                queue.start_reloads(step.lookahead)
        if value.state is ABSENT or value.state is ARRIVING:
            restore(ledger, value)
            ledger.keep_to_known_fit()
        if table.streams.active:
            table.wait_until_readable(value)
            table.streams.join()
        tensor = _hand_out(step, saved, context)
    finally:
        table.lock([value], -1)
    if value is not saved.tracked.value:
        table.settle(value)
    if queue is not None and table.streams.has_side:
        queue.replay_on_side(may_set_global_random_state=current_caller() is None)
    stats.clock += 1
    stats.mark_level(table.used_bytes)
    return tensor


def _enter(step: Step) -> None:
    if step.ledger.in_forward:
        step.storages.end_forward()
    if step.read_in_background:
        step.check_background_reads()
    step.enter_backward(step.table.measured_bytes, step.stats.clock, was_short=step.stats.evicted)


def _hand_out(step: Step, saved: Saved, context: int) -> torch.Tensor:
    tracked = saved.tracked
    value, storage = tracked.value, tracked.value.storage
    assert storage is not None
    if context & _IN_CUSTOM_NODE and value.state is not SHARED:
        # Its kernels may overwrite what they are given, as Inductor's do.
        if value.info.is_in_region and context & _KEEPS_GRAPH:
            storage = copy_bytes(step.table.device, storage, 0, value.nbytes)
        elif value.recipe is not None or value.parcel is not None or value.uses:
            successor = Value.new(value.log, value.info, value.nbytes)
            step.table.supersede(tracked, successor, step.ledger.copy_for_replays(value))
    step.log.add(Row.HAND_OUT, storage is not tracked.value.storage)
    if context == _IN_NODE:
        return saved.geometry.on(storage)
    # It may be written or saved again, and sharing the version counter lets that be noticed.
    tensor = saved.witness.detach()
    _compat.set_data(tensor, saved.geometry.on(storage))
    step.storages.retrack(tracked, storage)
    return tensor


def make_queue(step: Step, scope: str | None = None) -> Queue:
    uses = {}
    for tracked in step.saved_storages:
        info = tracked.value.info
        if scope is None or info.scope == scope:
            # Until a step has shown the order, the best guess is the reverse of the order of saving.
            guess = -info.saved_last, -(info.saved_from or 0)
            uses[tracked.value] = step.advice.expected_uses(info) or guess
    return Queue(step.ledger, uses)
