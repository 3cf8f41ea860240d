"""The immutable account of one step."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from recomputed._budget.modules import without_layer_numbers
from recomputed._budget.sizes import format_bytes

_MODULE_ROWS = 5


@contextlib.contextmanager
def plotting() -> Iterator[None]:
    """Around the import of a module that draws."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "plot() needs matplotlib. Install it, or this library's `plot` extra.", name=error.name
        ) from error


@dataclasses.dataclass(frozen=True)
class ModuleBytes:
    """What became of the tensors saved while one module was the innermost one running."""

    name: str
    kept_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int


@dataclasses.dataclass(frozen=True)
class Span:
    """An `"offload"`, `"reload"`, `"replay"` or `"stall"`, in host seconds from the start of the step."""

    kind: str
    start_seconds: float
    stop_seconds: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What the scheduler did in one step. Each saved storage counts once, by what happened to it first.

    Attributes:
        kept_bytes: Stayed on the compute device.
        recomputed_bytes: Dropped, to be rebuilt.
        offloaded_bytes: Sent to a tier.
        shared_bytes: Still held by the program, such as the batch or a KV cache, so evicting frees nothing.
        limit_bytes: The room for activations at the start of the step.
        peak_activation_bytes: The most that the scheduler held at once.
        predicted_peak_bytes: What the plan expected that to be, or `None` for a step without a plan.
        peak_total_bytes: The process's peak on the compute device. Once the optimizer has stepped, that of
            the whole loop: its step, and all micro-batches since its last. The next five add up to it.
        weight_bytes: Parameters and buffers.
        gradient_bytes: The gradients of the parameters.
        optimizer_bytes: The state of the optimizers that step those parameters.
        activation_bytes: What the scheduler held.
        other_bytes: The rest: temporaries, tensors that the program holds, and on a CPU Python itself.
        offloaded_weight_bytes: With `manage`, the weights that live in a tier and come back only for use.
            They are no part of `weight_bytes`.
        offloaded_gradient_bytes: The same for gradients.
        offloaded_optimizer_bytes: The same for optimizer state.
        stall_seconds: Time spent waiting for transfers.
        replay_seconds: Time spent on replays.
        replays_ahead: Replays that were started before backward asked for their results.
        replays_on_demand: Replays that backward waited for.
        reloads_ahead: Reloads that were started before backward asked.
        reloads_on_demand: Reloads that were started when it asked.
        disk_written_bytes: Written to the disk. Once the optimizer has stepped, by the whole loop.
        pinned_bytes: Pinned host memory in use for this scheduler.
        link_bytes_per_second: The speed of the link to the tiers, or 0 without one.
        floor_bytes: A lower bound on any budget that this step could run under.
        floor_cause: What sets that floor.
        floor_remedy: What would lower it.
        modules: The bytes by module, largest first.
        memory: Pairs of seconds and bytes held, over the step.
        spans: Transfers, replays and stalls, over the step.
    """

    kept_bytes: int = 0
    recomputed_bytes: int = 0
    offloaded_bytes: int = 0
    shared_bytes: int = 0
    limit_bytes: int = 0
    peak_activation_bytes: int = 0
    predicted_peak_bytes: int | None = None
    peak_total_bytes: int = 0
    weight_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    activation_bytes: int = 0
    other_bytes: int = 0
    offloaded_weight_bytes: int = 0
    offloaded_gradient_bytes: int = 0
    offloaded_optimizer_bytes: int = 0
    stall_seconds: float = 0.0
    replay_seconds: float = 0.0
    replays_ahead: int = 0
    replays_on_demand: int = 0
    reloads_ahead: int = 0
    reloads_on_demand: int = 0
    disk_written_bytes: int = 0
    pinned_bytes: int = 0
    link_bytes_per_second: float = 0.0
    floor_bytes: int = 0
    floor_cause: str = ""
    floor_remedy: str = ""
    modules: tuple[ModuleBytes, ...] = dataclasses.field(default=(), repr=False)
    memory: tuple[tuple[float, int], ...] = dataclasses.field(default=(), repr=False)
    spans: tuple[Span, ...] = dataclasses.field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Every field, as values that `json.dumps` takes."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["modules"] = [dict(vars(module)) for module in self.modules]
        fields["memory"] = [list(point) for point in self.memory]
        fields["spans"] = [dict(vars(span)) for span in self.spans]
        return fields

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw memory over the step against the budget, with transfers, replays and stalls."""
        with plotting():
            from recomputed._report.plot import draw
        draw(self, path)

    def __str__(self) -> str:
        peak = f"{format_bytes(self.peak_activation_bytes)} of {format_bytes(self.limit_bytes)}"
        if self.predicted_peak_bytes is not None:
            peak += f" (predicted {format_bytes(self.predicted_peak_bytes)})"
        rows = [
            ("kept", format_bytes(self.kept_bytes)),
            ("recomputed", format_bytes(self.recomputed_bytes)),
            ("offloaded", format_bytes(self.offloaded_bytes)),
            ("held by the program", format_bytes(self.shared_bytes)),
            ("peak", peak),
            ("peak of the process", format_bytes(self.peak_total_bytes)),
            ("  weights", _placed(self.weight_bytes, self.offloaded_weight_bytes)),
            ("  gradients", _placed(self.gradient_bytes, self.offloaded_gradient_bytes)),
            ("  optimizer state", _placed(self.optimizer_bytes, self.offloaded_optimizer_bytes)),
            ("  activations", format_bytes(self.activation_bytes)),
            ("  the rest", format_bytes(self.other_bytes)),
            (
                "replays",
                f"{self.replays_ahead} ahead, {self.replays_on_demand} on demand, "
                f"{self.replay_seconds:.3f} s",
            ),
            ("reloads", f"{self.reloads_ahead} ahead, {self.reloads_on_demand} on demand"),
            ("stalls", f"{self.stall_seconds:.3f} s"),
            ("written to disk", format_bytes(self.disk_written_bytes)),
        ]
        if self.floor_bytes:
            rows += [
                ("floor", f"{format_bytes(self.floor_bytes)}: {self.floor_cause}"),
                ("", self.floor_remedy),
            ]
        return "\n".join([f"{name:<21}{text}" for name, text in rows] + self._module_table())

    def _module_table(self) -> list[str]:
        """Modules whose names differ only in their layer numbers share a row."""
        groups: dict[str, list[int]] = {}
        for module in self.modules:
            name = without_layer_numbers(module.name)
            sums = groups.setdefault(name or "(no module)", [0, 0, 0])
            for i, nbytes in enumerate((module.kept_bytes, module.recomputed_bytes, module.offloaded_bytes)):
                sums[i] += nbytes
        largest = sorted(groups.items(), key=lambda group: -sum(group[1]))[:_MODULE_ROWS]
        if not largest:
            return []
        rows = [("largest modules", ["kept", "recomputed", "offloaded"])]
        rows += [(name, list(map(format_bytes, sums))) for name, sums in largest]
        width = max(len(name) for name, _ in rows)
        return ["", *(name.ljust(width) + "".join(cell.rjust(12) for cell in cells) for name, cells in rows)]


def _placed(nbytes: int, offloaded_bytes: int) -> str:
    return format_bytes(nbytes) + f", and {format_bytes(offloaded_bytes)} in a tier" * bool(offloaded_bytes)
