"""Sums up a step's notes."""

from __future__ import annotations

import collections

from recomputed._ledger.values import Note
from recomputed._plan.trace import Action
from recomputed._report.report import ModuleBytes, Report, Span
from recomputed._step.step import Step

_CHUNKED_LOSS = (
    "If these are a language model's logits, use a chunked loss such as "
    "torch.nn.functional.linear_cross_entropy. Otherwise shrink the batch."
)


def summarize(step: Step) -> Report:
    tally, store = step.tally, step.runtime.store
    saved = [note for note in step.follower.notes if note.saved_from is not None]
    predicted_bytes = step.follower.predicted_peak_bytes
    if step.coast is not None:
        step.coast.count_released()
        saved += step.coast.notes()
        predicted_bytes = step.coast.predicted_peak_bytes()
    elif step.past_coast is not None:
        saved += step.past_coast.notes()
        predicted_bytes = None
    totals: collections.Counter[Action | None] = collections.Counter()
    by_module: dict[str, collections.Counter[Action | None]] = collections.defaultdict(collections.Counter)
    for note in saved:
        nbytes = note.nbytes if note.sent_bytes is None else note.sent_bytes
        totals[note.fate] += nbytes
        if note.fate is not None:
            by_module[note.module][note.fate] += nbytes
    modules = [
        ModuleBytes(name, sums[Action.KEEP], sums[Action.RECOMPUTE], sums[Action.OFFLOAD])
        for name, sums in sorted(by_module.items(), key=lambda item: -item[1].total())
    ]
    floor_bytes, cause, remedy = _floor([note for note in saved if note.fate], bool(store.capacity_bytes))
    start = tally.started_at
    return Report(
        kept_bytes=totals[Action.KEEP],
        recomputed_bytes=totals[Action.RECOMPUTE],
        offloaded_bytes=totals[Action.OFFLOAD],
        shared_bytes=totals[None],
        limit_bytes=max(step.limit_bytes, 0),
        peak_activation_bytes=tally.peak_bytes,
        predicted_peak_bytes=predicted_bytes,
        stall_seconds=tally.seconds("stall"),
        replay_seconds=tally.seconds("replay"),
        replays_ahead=tally.replays_ahead,
        replays_on_demand=tally.replays_on_demand,
        reloads_ahead=tally.reloads_ahead,
        reloads_on_demand=tally.reloads_on_demand,
        disk_written_bytes=store.disk_bytes_written - step.disk_bytes_before,
        pinned_bytes=store.pinned_bytes,
        link_bytes_per_second=store.bytes_per_second if store.capacity_bytes else 0.0,
        floor_bytes=floor_bytes,
        floor_cause=cause,
        floor_remedy=remedy,
        modules=tuple(modules),
        memory=tuple((seconds - start, nbytes) for seconds, nbytes in tally.levels),
        spans=tuple(Span(kind, begin - start, end - start) for kind, begin, end in tally.spans),
    )


def _floor(saved: list[Note], has_tier: bool) -> tuple[int, str, str]:
    if not saved:
        return 0, "", ""
    largest = max(saved, key=lambda note: note.nbytes)
    opaque_bytes = 0 if has_tier else sum(note.nbytes for note in saved if note.maker is None)
    if opaque_bytes > largest.nbytes:
        return (
            opaque_bytes,
            "saved tensors that no recorded op can rebuild",
            "Wrap the custom or compiled code in recomputed.checkpoint(), or add a tier with host= or disk=.",
        )
    cause = f"the largest saved tensor, from {largest.label}" + (
        f" in {largest.module}" * bool(largest.module)
    )
    is_logits = "log_softmax" in str(largest.label)
    return (
        largest.nbytes,
        cause,
        _CHUNKED_LOSS if is_logits else "Shrink the batch, or run that op in chunks.",
    )
