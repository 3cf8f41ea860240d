"""Python's side of a step that follows a script natively: all that the C++ has to ask or cannot do."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from offload import Parcel, Transfer
from recomputed import _compat
from recomputed._graph.log import ValueInfo, copy_of
from recomputed._graph.rows import ROW_LENGTH, Action, Row
from recomputed._memory.checksums import checksum
from recomputed._memory.packed import Kept
from recomputed._memory.stats import profiler_label
from recomputed._memory.streams import Fence
from recomputed._memory.values import POLICIES
from recomputed._memory.verify import Expected
from recomputed._native import build
from recomputed._plan.pattern import Pattern, Script
from recomputed._record.function_call import FunctionCall
from recomputed._record.ops import BY_INDEX
from recomputed._record.randomness import Draw, watch_draw
from recomputed._record.recipe import run_as_before, settings_for
from recomputed._record.region_recipe import RegionCall, call_again
from recomputed._record.storages import ALIGNMENT
from recomputed._record.traits import SMALL_BYTES
from recomputed._step.handover import rebuild
from recomputed._step.saved import ask

if TYPE_CHECKING:
    from recomputed._step.step import Step


class _Intercepted:
    count = 0


def intercept_known_ops(extension: Any) -> None:
    for op in BY_INDEX[_Intercepted.count :]:
        if isinstance(op.func, _compat.OpOverload) and not op.wraps_memory:
            schema = _compat.schema_of(op.func)
            extension.intercept(
                *(schema.name, schema.overload_name, op.index, op.is_view, op.is_collective, op.is_random),
                *(op.is_in_place, op.is_repeatable, op.overwrites_first, op.is_custom),
                *(op.positions.get(op.switch or "", -1), op.positions.get("generator", -1)),
            )
        _Intercepted.count = op.index + 1


def _locked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps finalizers from using the store in the middle of this."""

    @functools.wraps(method)
    def call(self: NativeRun, *args: Any) -> Any:
        return self._runtime.run(method, self, *args)

    return call


class NativeRun:
    def __init__(self, step: Step, extension: Any, pattern: Pattern, script: Script) -> None:
        self.extension, self.pattern = extension, pattern
        self._step = weakref.proxy(step)
        self._runtime, self._table, self._limit = step.runtime, step.table, step.ledger.limit
        self._limit_bytes, self._stats, device = step.advice.limit_bytes, step.stats, step.table.device
        self._started_at = time.perf_counter()
        self.parcels: dict[int, Parcel] = {}
        #: By value, with whether a reload is ahead of need, or `None` for an offload.
        self._transfers: dict[int, tuple[Transfer, bool | None]] = {}
        #: By recipe: the call, and those of its inputs that have no copy.
        self.regions: dict[int, tuple[RegionCall, list[Kept | None]]] = {}
        #: By recipe.
        self.functions: dict[int, FunctionCall] = {}
        #: By value.
        self.expected: dict[int, Expected] = {}
        #: The call, how many inputs it has, its recipe or -1, and the length of the log when it began.
        self.open_regions: list[tuple[RegionCall, int, int, int]] = []
        self._fences: list[Fence | None] = []
        self._batch: contextlib.ExitStack | None = None
        self._side = contextlib.ExitStack()
        self._chains: list[tuple[int, contextlib.ExitStack]] = []
        self._is_wasteful = False
        keys = [key_set.raw_repr() for key_set in (_compat.ODD_KEYS, *_compat.UNOBSERVED_KEYS)]
        self.run = extension.Run(
            *(
                self,
                self._runtime.lock,
                device.torch_device,
                keys,
                SMALL_BYTES,
                ALIGNMENT,
                device.is_accelerator,
            ),
            device.is_accelerator or _compat.profiler_enabled(),
            # torch knows nothing of the streams of a `Device` that only stands for one of its own.
            device.is_accelerator and device.torch_device.type == "cpu",
        )
        self._follow(script)

    @staticmethod
    def begin(step: Step) -> NativeRun | None:
        extension, pattern = build.load(), step.advice.pattern
        if extension is None:
            step.log.close("the native path is off")
        scripts = (
            pattern.scripts_for(step.advice.link, side_stream=step.has_side_stream)
            if extension and pattern
            else []
        )
        if pattern is None or not scripts or step.runtime.listeners.hooks:
            return None
        intercept_known_ops(extension)
        native = NativeRun(step, extension, pattern, scripts[-1])
        return native if native.is_on_first_stream() else None

    def _follow(self, script: Script, *, however_small: bool = False) -> None:
        self.script = script
        self._limit.outlook.repeat(script.marks)
        least, most = script.scales(self._limit_bytes)
        self.run.follow(
            script.log.rows, script.sizes, script.excess_bytes, 0 if however_small else least, most
        )

    def find_other_script(self, scale: float) -> bool:
        """The step's sizes do not suit its script. Return whether it goes on natively."""
        run, current = self.run, self.script
        sizes, sized, done = run.sizes(), run.sized, current.log.rows[: run.position * ROW_LENGTH]
        suitable = {}
        for script in self.pattern.scripts_for(self._step.advice.link, side_stream=current.had_side_stream):
            if script.log.rows[: len(done)] == done:
                own_scale = sum(sizes[v] for v in sized) / max(sum(script.sizes[v] for v in sized), 1)
                least, most = script.scales(self._limit_bytes)
                if least <= own_scale <= most and own_scale:
                    suitable[script] = abs(math.log(own_scale))
        if suitable:
            self._follow(min(suitable, key=suitable.__getitem__))
        elif scale < current.scales(self._limit_bytes)[0] and run.has_evicted:
            # It is too late to keep what has been evicted.
            current.wasteful_steps += 1
            self._is_wasteful = True
            self._follow(current, however_small=True)
        else:
            return False
        return True

    # For the step

    def note_last_event(self, kind: Row, has_matched: object, args: Any) -> None:
        if kind is Row.ENTER_REGION and has_matched:
            call, inputs, _ = args
            recipe = self.run.counts()[1] - 1
            if recipe in self.regions or recipe < 0 or not self.run.is_region(recipe):
                recipe = -1
            else:
                copied = {operand[0] for operand in self.run.recipe(recipe)[3]}
                self.regions[recipe] = call, [None if t in copied else each for t, each in enumerate(inputs)]
            self.open_regions.append((call, len(inputs), recipe, self.run.event_position))
        elif kind is Row.LEAVE_FUNCTION and has_matched:
            (call,), recipe = args, self.run.counts()[1] - 1
            if recipe >= call.recipes_before and self.run.is_function(recipe):
                self.functions[recipe] = call
        elif kind is Row.EXIT_REGION and has_matched:
            self.open_regions.pop()

    def end_block(self) -> None:
        if self.run.is_on_script and not self.run.has_saves:
            self.regions.clear()
            self.functions.clear()
            self.expected.clear()

    def next_row(self) -> str:
        at = self.run.position * ROW_LENGTH
        kind, *numbers = self.script.log.rows[at : at + ROW_LENGTH] or [0]
        what = (
            f"{Row(kind).name} {BY_INDEX[numbers[0]] if kind == Row.CALL else numbers}" if kind else "its end"
        )
        return f"row {self.run.position}: {what}"

    def infos(self) -> list[ValueInfo]:
        """The script's, with this step's sizes and fates, and without the times that are yet to come."""
        self.update_stats()
        self.update_timeline()
        log, now = self.script.log, self.run.clock
        info_count, value_count = log.counts_at(self.run.position)
        infos = list(map(copy_of, log.infos[:info_count]))
        for info in infos:
            info.fate = info.stopwatch = None
            for name in ("saved_from", "first_use", "last_use"):
                if (tick := getattr(info, name)) is not None and tick >= now:
                    setattr(info, name, None)
            for name in ("held_from", "saved_until"):
                if (tick := getattr(info, name)) is not None and tick > now:
                    setattr(info, name, None)
            info.last_use = info.last_use or info.first_use
        for index, nbytes, fate in zip(log.info_of_value[:value_count], self.run.sizes(), self.run.fates()):  # noqa: B905
            infos[index].nbytes = nbytes or infos[index].nbytes * (not log.infos[index].nbytes)
            infos[index].fate = Action(fate) if fate else infos[index].fate
        return infos

    def update_timeline(self) -> None:
        (levels, replays), start = self.run.take_figures(), self._started_at
        self._stats.levels += [(start + at, nbytes + self._table.used_bytes) for at, nbytes in levels]
        for begin, end, ahead in replays:
            self._stats.add_replay(start + begin, start + end, ahead=ahead)

    def update_stats(self) -> None:
        stats, run = self._stats, self.run
        stats.clock, stats.peak_bytes = run.clock, max(stats.peak_bytes, run.peak_bytes)
        stats.evicted = run.has_evicted
        stats.was_limited = stats.evicted and self.script.was_limited
        self._limit.outlook.note(run.take_recent_bytes())
        if not self._is_wasteful and run.is_at_end:
            self.script.wasteful_steps = 0

    @property
    def predicted_peak_bytes(self) -> int | None:
        sizes, predicted = self.run.sizes(), self.script.predicted_peak_bytes
        actual, expected = (sum(each[v] for v in self.run.sized) for each in (sizes, self.script.sizes))
        return predicted and min(predicted * actual // max(expected, 1), self._limit_bytes)

    def hand_over(self, step: Step | None = None) -> None:
        """The C++ calls this with no step."""
        if step is None:
            self._step.hand_over()
            return
        is_faithful = self.run.is_faithful and not self.run.is_inside_event
        self._leave_scopes()
        is_faithful &= not self.run.land()
        self.run.stop()
        # The step may depart inside inference mode, where a new tensor can have no version counter.
        with torch.inference_mode(False), _compat.unobserved():
            rebuild(step, self)
        self._let_go()
        if not is_faithful:
            # Its rows are not quite what happened, and the script would fail at the same point again.
            step.log.close("the step left its script in the middle of an event")
            if not self.run.is_at_end:
                self.pattern.forget(self.script)

    def give_up(self) -> None:
        self.run.stop()
        self._leave_scopes()
        for value in list(self._transfers):
            self.cancel_transfer(value)
        for parcel in self.parcels.values():
            parcel.release()
        self._let_go()

    def _leave_scopes(self) -> None:
        self.end_batch()
        while self._chains:
            self._chains.pop()[1].close()
        self._side.close()
        self._table.streams.wait_for_side()

    def _let_go(self) -> None:
        self.run.clear()
        for each in (
            self.parcels,
            self._transfers,
            self.regions,
            self.open_regions,
            self.functions,
            self.expected,
        ):
            each.clear()

    # For the C++

    def catch_up_soon(self) -> None:
        self._runtime.run_soon(NativeRun._catch_up, self)

    def _catch_up(self) -> None:
        with contextlib.suppress(ReferenceError):  # The step has gone with its last saved tensor.
            if not self.run.is_inside_event:
                self.run.catch_up()
                if not self.run.is_on_script:
                    self._step.hand_over(makes_room=False)

    def fail(self, error: BaseException) -> None:
        self._runtime.listeners.fail(error)

    def look(self, wanted_bytes: int) -> tuple[int, int, int, float]:
        """The room under `activations`, the aim and the ceiling, and the seconds until the next look."""
        limit, table = self._limit, self._table
        if limit.monitor is not None:
            limit.outlook.note(self.run.take_recent_bytes())
            limit.look(self._measured_bytes, self.run.clock, force=wanted_bytes > 0)
            if limit.is_crowded(table.used_bytes + wanted_bytes) and wanted_bytes:
                limit.trim(self._measured_bytes)
            if wanted_bytes:
                allowed_bytes = limit.aim_bytes + self.script.excess_bytes
                limit.make_way(min(table.used_bytes + wanted_bytes, allowed_bytes))
        # The C++ asks again before it takes more than managed state has cleared.
        clear_bytes = max(limit.clear_bytes, table.used_bytes + wanted_bytes)
        limits = limit.activation_bytes, limit.aim_bytes, min(limit.ceiling_bytes, clear_bytes)
        rooms = (nbytes - table.used_bytes for nbytes in limits)
        return *rooms, math.inf if limit.monitor is None else limit.monitor.seconds_to_next_native_look  # type: ignore[return-value]

    @property
    def _measured_bytes(self) -> int:
        absent_bytes = 0 if self._table.device.enforces_cap else self.run.arriving_bytes
        return int(self._table.measured_bytes + self.run.used_bytes - absent_bytes)

    def enter_backward(self) -> None:
        self._limit.outlook.note(self.run.take_recent_bytes())
        self._step.enter_backward(self._measured_bytes, self.run.clock, was_short=self.script.was_limited)

    def ask_policy(self, value: int, tensor: torch.Tensor, nbytes: int) -> int:
        return POLICIES.index(ask(self._step.policy, self._info(value).label, tensor, nbytes))

    def _info(self, value: int) -> ValueInfo:
        return self.script.log.infos[self.script.log.info_of_value[value]]

    # Replays

    def read_settings(self) -> list[Any]:
        return settings_for(self._table.device).read()

    def watch_draw(self, generator: torch.Generator | None, kernel: Callable[[], None]) -> Draw:
        return watch_draw(generator or self._table.device.default_generator(), kernel)[1]

    def run_as_before(
        self, op: int, values: list[Any], draw: Draw | None, run: Callable[[Any], None]
    ) -> None:
        run_as_before(BY_INDEX[op], settings_for(self._table.device), values, draw, run)

    @_locked
    def call_again(self, recipe: int, copies: dict[int, torch.Tensor], last_needed: int) -> None:
        call, kept = self.regions[recipe]
        inputs = [each or copies.pop(t) for t, each in enumerate(kept)]
        call_again(call, inputs, self.run.receive, last_needed)

    @_locked
    def call_function(self, recipe: int, operands: list[torch.Tensor]) -> list[torch.UntypedStorage | None]:
        return self.functions[recipe].replay(operands)

    @_locked
    def take_checksum(self, value: int, storage: torch.UntypedStorage, recipe: int, position: int) -> None:
        view = self.functions[recipe].views.get(position) if recipe in self.functions else None
        self.expected[value] = Expected(checksum(self._table.device, storage, view), view, is_lasting=True)

    @_locked
    def compare(self, value: int, storage: torch.UntypedStorage) -> bool:
        """After a mismatch, Python takes over, replays once more and raises."""
        verifier = self._runtime.ledger.verifier
        expected, infos = self.expected[value], self.script.log.infos
        return verifier.compare(expected, storage, self._info(value), infos, at_once=self._has_hooked_weight)

    @functools.cached_property
    def _has_hooked_weight(self) -> bool:
        return any(map(_compat.may_be_updated_in_backward, self.run.weights()))

    def begin_chain(self, value: int) -> None:
        self._chains.append((value, scope := contextlib.ExitStack()))
        scope.enter_context(profiler_label("replay", self._info(value)))
        scope.enter_context(self._stats.timing("replay"))

    def end_chain(self, ahead: bool) -> None:
        value, scope = self._chains.pop()
        scope.close()
        self._stats.count_restored("replay", self._info(value).nbytes, ahead=ahead)

    # Streams

    def is_on_first_stream(self) -> bool:
        self._table.streams.note_current()
        return self._table.streams.is_single

    def use_side_stream(self, is_used: bool) -> None:
        if is_used:
            self._side.enter_context(self._table.streams.on_side())
            self._fences.append(self._table.streams.fence)
        else:
            self._side.close()

    def wait_for_fence(self, fences_ago: int) -> None:
        # The fences of earlier steps were waited for when those ended.
        if fences_ago < len(self._fences):
            self._table.streams.wait_for(self._fences[-1 - fences_ago])

    # Transfers

    def _join_batch(self) -> None:
        if self._batch is None:
            self._batch = contextlib.ExitStack()
            self._batch.enter_context(self._table.store.batch())

    @_locked
    def end_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.close()

    @_locked
    def start_offload(self, value: int, storage: torch.UntypedStorage) -> bool:
        self._join_batch()
        parcel = self._table.transfers.start_offload(self._info(value), storage)
        if parcel is not None:
            self.parcels[value], self._transfers[value] = parcel, (parcel.transfer, None)
        return parcel is not None

    @_locked
    def start_reload(self, value: int, priority: int, ahead: bool) -> torch.UntypedStorage | None:
        self._join_batch()
        transfer = self._table.transfers.start_reload(self._info(value), self.parcels[value], priority)
        if transfer is None:
            return None
        self._transfers[value] = transfer, ahead
        return transfer.storage

    @_locked
    def is_done(self, value: int) -> bool:
        return self._transfers[value][0].done()

    @_locked
    def finish_transfer(self, value: int) -> bool:
        (transfer, ahead), transfers = self._transfers[value], self._table.transfers
        if ahead is None:
            went_well = transfers.finish_offload(transfer, self._table.streams.everyone())
        else:
            went_well = transfers.finish_reload(transfer, ahead=ahead)
        if went_well:
            del self._transfers[value]
        else:
            self.cancel_transfer(value)
        return went_well

    @_locked
    def cancel_transfer(self, value: int) -> None:
        transfer, ahead = self._transfers[value]
        info = self._info(value) if ahead is None else None
        self._table.transfers.cancel(transfer, self._table.streams.everyone(), info)
        del self._transfers[value]

    @_locked
    def discard(self, value: int) -> None:
        self.parcels.pop(value).release()
