"""Sums up a step's infos."""

from __future__ import annotations

import collections

from recomputed._graph.log import Action
from recomputed._memory.shortage import Circumstances, describe_floor
from recomputed._plan.floor import find_floor
from recomputed._plan.share import StateBytes
from recomputed._report.report import ModuleBytes, Report, Span
from recomputed._step.step import Step


def summarize(step: Step) -> Report:
    log, stats, store, limit = step.log, step.stats, step.runtime.store, step.runtime.limit
    infos = log.infos()
    saved = [info for info in infos if info.saved_from is not None and not info.is_rebuilt]
    predicted_bytes = step.advice.predicted_peak_bytes
    failed = step.transfers.failed_offloads
    totals: collections.Counter[Action | None] = collections.Counter()
    by_module: dict[str, collections.Counter[Action | None]] = collections.defaultdict(collections.Counter)
    for info in saved:
        fate = Action.KEEP if info.index in failed and info.fate is Action.OFFLOAD else info.fate
        nbytes = info.nbytes if info.sent_bytes is None else info.sent_bytes
        totals[fate] += nbytes if fate is not None or info.viewed_bytes is None else info.viewed_bytes
        if fate is not None:
            by_module[info.module][fate] += nbytes
    modules = [
        ModuleBytes(name, sums[Action.KEEP], sums[Action.RECOMPUTE], sums[Action.OFFLOAD])
        for name, sums in sorted(by_module.items(), key=lambda item: -item[1].total())
    ]
    floor = find_floor(infos, has_tier=bool(store.capacity_bytes)) if log.is_whole else None
    circumstances = Circumstances(log, limit, store, step.transfers, stats.logit_bytes)
    cause, remedy = describe_floor(floor, infos, circumstances) if floor else ("", "")
    peak_total_bytes = step.peaks.reported_bytes if step.peaks else 0
    before = step.written_before_loop if step.peaks and step.peaks.has_updated else step.written_before
    homed = StateBytes() if step.runtime.state is None else step.runtime.state.homed_bytes
    split = limit.census.split(peak_total_bytes, log.peak_bytes, homed)
    spans = [Span(kind, begin - stats.started_at, end - stats.started_at) for kind, begin, end in stats.spans]
    spans += [Span("replay", begin, end) for begin, end in log.replay_spans]
    return Report(
        kept_bytes=totals[Action.KEEP],
        recomputed_bytes=totals[Action.RECOMPUTE],
        offloaded_bytes=totals[Action.OFFLOAD],
        shared_bytes=totals[None],
        limit_bytes=max(step.advice.limit_bytes, 0),
        peak_activation_bytes=log.peak_bytes,
        predicted_peak_bytes=predicted_bytes,
        peak_total_bytes=peak_total_bytes,
        **split._asdict(),
        offloaded_weight_bytes=homed.weights,
        offloaded_gradient_bytes=homed.gradients,
        offloaded_optimizer_bytes=homed.optimizer,
        stall_seconds=stats.seconds("stall"),
        replay_seconds=log.replay_seconds + stats.seconds("replay"),
        replays_ahead=log.replays[True],
        replays_on_demand=log.replays[False],
        reloads_ahead=log.reloads[True],
        reloads_on_demand=log.reloads[False],
        disk_written_bytes=max(step.runtime.written_bytes - before, 0),
        pinned_bytes=store.pinned_bytes,
        link_bytes_per_second=store.bytes_per_second if store.capacity_bytes else 0.0,
        floor_bytes=floor.nbytes if floor else 0,
        floor_cause=cause,
        floor_remedy=remedy,
        modules=tuple(modules),
        memory=tuple(log.levels),
        spans=tuple(spans),
    )
