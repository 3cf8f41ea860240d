"""Puts off an op on lists, element by element, until something needs that element.

Whole, each such op would take all the state over the link. An optimizer's `foreach` step has a dozen of them.
Put off, they regroup by parameter, and each parameter makes the trip once:

    called   mul_([g1, g2])  lerp_([m1, m2], [g1, g2])  addcdiv_([w1, w2], [m1, m2], ...)
    run      mul_(g1) lerp_(m1, g1) addcdiv_(w1, m1, ...)     when an op is about to read w1
             mul_(g2) lerp_(m2, g2) addcdiv_(w2, m2, ...)     when an op is about to read w2

The optimizer's own Python runs once, as it always does, so nothing has to be known about it. Each storage
sees its ops in the order in which they were called. A result that is not made yet is a storage with no
memory.

All this is sound only while each use of such a storage is heard of first. The caller has to see to that.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from offload.device import Stream
from offload.homes import Place
from recomputed import _compat
from recomputed._memory.geometry import Geometry
from recomputed._native import uses
from recomputed._native.lists import ListCall
from recomputed._record.ops import describe
from recomputed._state.inventory import Kind
from recomputed._state.pager import Pager

# This one argument is a tensor with a value for each element.
_SCALARS = "scalars"


class _View(NamedTuple):
    """A tensor as it was at the call. Its object may be given other memory, and is no alias of a weight."""

    storage: torch.UntypedStorage
    geometry: Geometry

    @staticmethod
    def of(tensor: torch.Tensor) -> _View:
        return _View(tensor.untyped_storage(), Geometry.of(tensor))

    @property
    def address(self) -> int:
        return _compat.address_of(self.storage)

    def tensor(self) -> torch.Tensor:
        return self.geometry.on(self.storage)


@dataclasses.dataclass(slots=True)
class _Task:
    """One op, on some of its elements."""

    kernel: Callable[..., Any]
    #: By position or by name.
    arguments: dict[Any, Any]
    read: list[_View]
    written: list[_View]
    stream: Stream
    #: Where its one result is to go, if it has been put off.
    result: _View | None = None

    @property
    def addresses(self) -> list[int]:
        return [view.address for view in (*self.written, *self.read, *filter(None, [self.result]))]


class Deferred:
    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        #: The tasks that are connected by the storages that they share, under the address of each of those.
        self.tasks: dict[int, list[_Task]] = {}
        #: Whether any has a large tensor that is not managed, and so may be used in ways that are not heard
        #: of.
        self.has_strangers = False

    def finish(self, addresses: Iterable[int] | None = None) -> None:
        """Run all that these storages are waiting for, or else everything."""
        for address in list(self.tasks if addresses is None else addresses):
            if tasks := self.tasks.get(address):
                self._run_all(tasks)
        self.has_strangers &= bool(self.tasks)

    def split(self, call: ListCall, *, puts_off: bool, trusts_strangers: bool) -> Any:
        """Return the op's result. Of an op that `can_be_split`."""
        stream = self._pager.device.current_stream()
        arguments: dict[Any, Any] = dict([*enumerate(call.args), *call.kwargs.items()])
        names, written = list(describe(call.op).positions), _written_by(call)
        name_of = {key: names[key] if isinstance(key, int) else key for key in arguments}
        # A factor or a learning rate may have changed by the time that the task runs.
        shared = [key for key, value in arguments.items() if isinstance(value, torch.Tensor)]
        self.finish(_View.of(arguments[key]).address for key in shared)
        arguments.update((key, arguments[key].clone()) for key in shared)
        lists = [key for key, value in arguments.items() if isinstance(value, list | tuple) and value]
        views = {key: list(map(_View.of, arguments[key])) for key in lists if _is_tensors(arguments[key])}

        def task_for(indices: list[int]) -> _Task:
            task = _Task(call.kernel, dict(arguments), [], [], stream)
            for key in lists:
                task.arguments[key] = part = [views.get(key, arguments[key])[index] for index in indices]
                if key in views:
                    (task.written if name_of[key] in written else task.read).extend(part)
            task.arguments.update(
                (key, arguments[key][indices]) for key in shared if name_of[key] == _SCALARS
            )
            return task

        results: dict[int, torch.Tensor] = {}
        elements = [[each[index] for each in views.values()] for index in range(len(call.args[0]))]
        # These need no trip, so they go in one call, and before any other has them make room.
        at_once = [
            index
            for index, own in enumerate(elements)
            if not any(map(self._is_managed, own)) or (written and all(map(self._is_ready, own)))
        ]
        if has_run_one := bool(at_once):
            results.update(zip(at_once, self._run_now(task_for(at_once)) or (), strict=False))
        for index in sorted(set(range(len(elements))) - set(at_once)):
            own = elements[index]
            task = task_for([index])
            has_stranger = any(view.geometry.shape and not self._is_managed(view) for view in own)
            # The first runs now: it raises what the whole op would, and shows the type of the results.
            is_foreseen = has_run_one and all(
                _is_like(results[i], call.args[0][i]) for i in list(results)[:1]
            )
            if not (puts_off and is_foreseen and (trusts_strangers or not has_stranger)):
                results.update(zip([index], self._run_now(task) or (), strict=False))
                has_run_one = True
                continue
            if results:
                geometry = own[0].geometry._replace(dtype=next(iter(results.values())).dtype, offset=0)
                task.result = _View(uses.hollow_storage(geometry.nbytes, own[0].storage.device), geometry)
                results[index] = task.result.tensor()
            self._add(task)
            self.has_strangers |= has_stranger
        if written and "_foreach_" in str(call.op):
            # Its kernel would have done so, but has been given other objects.
            torch.autograd.graph.increment_version(call.args[0])
        return [results[index] for index in sorted(results)] if results else None

    def _is_managed(self, view: _View) -> bool:
        return view.address in self._pager.inventory.by_address or view.storage in uses.hollow

    def _is_ready(self, view: _View) -> bool:
        entry = self._pager.inventory.by_address.get(view.address)
        return view.address not in self.tasks and (entry is None or entry.place is Place.HERE)

    def _add(self, task: _Task) -> None:
        groups = {id(tasks): tasks for tasks in map(self.tasks.get, task.addresses) if tasks is not None}
        first, *others = sorted(groups.values(), key=len, reverse=True) or [[]]
        for each in (*(each for tasks in others for each in tasks), task):
            first.append(each)
            for address in each.addresses:
                if address not in self.tasks:
                    uses.watch(address, True)
                self.tasks[address] = first

    def _run_all(self, tasks: list[_Task]) -> None:
        """If one raises, it and the rest go on waiting."""
        addresses = {address for task in tasks for address in task.addresses}
        try:
            while tasks:
                self._run(tasks[0])
                del tasks[0]
        finally:
            for address in addresses - {address for task in tasks for address in task.addresses}:
                del self.tasks[address]
                uses.watch(address, False)

    def _run_now(self, task: _Task) -> Any:
        self.finish(task.addresses)
        results = self._run(task)
        for result in results or ():
            self._pager.inventory.adopt(result.untyped_storage(), Kind.OPTIMIZER)
        return results

    def _run(self, task: _Task) -> Any:
        pager, entries = self._pager, self._pager.inventory.by_address
        written, read = (
            [entries[v.address] for v in views if v.address in entries] for views in (task.written, task.read)
        )
        sizes = [] if task.written else [view.geometry.nbytes for view in task.arguments[0]]
        if len(task.arguments[0]) > 1 and not sizes:
            pager.use_in_place(written + read, set(written))
        else:
            pager.use_for_update(list(dict.fromkeys(written + read)), written, sizes)
        with torch.inference_mode(False), _compat.unobserved(), _compat.no_function_modes():
            arguments = {key: _tensors(value) for key, value in task.arguments.items()}
            args = [arguments.pop(key) for key in list(arguments) if isinstance(key, int)]
            with pager.homes.working_on(task.stream):
                results = task.kernel(*args, **arguments)
        pager.mover.let_go()
        if task.result is not None:
            pager.homes.swap(task.result.storage, results[0].untyped_storage())
            uses.hollow.discard(task.result.storage)
            pager.inventory.adopt(task.result.storage, Kind.OPTIMIZER)
        return results


def tensors_of(call: ListCall) -> Iterator[tuple[torch.Tensor, bool]]:
    """Its tensor arguments, and whether it writes each."""
    op, written = describe(call.op), _written_by(call)
    for name, value in (*zip(op.positions, call.args, strict=False), *call.kwargs.items()):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.Tensor):
                yield each, name in written


def _written_by(call: ListCall) -> set[str]:
    """A fused optimizer writes its gradients only to unscale them."""
    return set(describe(call.op).written) - ({"grads"} if call.kwargs.get("grad_scale") is None else set())


def can_be_split(call: ListCall) -> bool:
    """CUDA takes another kernel for all elements if one of them is odd, and that may give other bits."""
    lists = [
        value for value in (*call.args, *call.kwargs.values()) if isinstance(value, list | tuple) and value
    ]
    columns = list(filter(_is_tensors, lists))
    if len({len(each) for each in lists}) != 1 or not all(
        _compat.has_plain_storage(t) for t, _ in tensors_of(call)
    ):
        return False
    # An element that reads what another writes has to keep its turn.
    owners: dict[int, set[int]] = collections.defaultdict(set)
    for index, tensor in (pair for column in columns for pair in enumerate(column)):
        owners[_compat.address_of(tensor.untyped_storage())].add(index)
    written = (tensor.untyped_storage() for tensor, writes in tensors_of(call) if writes)
    if any(len(owners[_compat.address_of(storage)]) > 1 for storage in written):
        return False
    first_column = columns[0]
    if not first_column[0].is_floating_point() or not all(map(_compat.is_dense, first_column)):
        return False
    return all(
        len({(tensor.dtype, tensor.device) for tensor in column}) == 1
        and (all(map(_is_like, column, first_column)) or not any(tensor.dim() for tensor in column))
        for column in columns
    )


def _is_like(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return tensor.shape == other.shape and (
        tensor.stride() == other.stride() or (tensor.is_contiguous() and other.is_contiguous())
    )


def _is_tensors(values: Any) -> bool:
    return isinstance(values[0], torch.Tensor)


def _tensors(value: Any) -> Any:
    is_views = isinstance(value, list) and value and isinstance(value[0], _View)
    return [view.tensor() for view in value] if is_views else value
