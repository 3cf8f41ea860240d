"""The storages behind the managed weights, gradients and optimizer state, as they come and go."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from offload.homes import Home, Place
from recomputed import _compat
from recomputed._budget import optimizers
from recomputed._budget.census import parts_of
from recomputed._native.uses import hollow
from recomputed._plan.share import StateBytes
from recomputed._state import aliases

#: A smaller storage is not worth a system call.
LEAST_BYTES = 64 << 10

#: The same from step to step, although the storage may be new: its kind, its weight's `id`, and a number.
Key = tuple[int, int, int]
NO_KEY = 0, 0, 0


class Kind(enum.IntEnum):
    """In the order of `StateBytes`."""

    OPTIMIZER = 0
    GRADIENT = 1
    WEIGHT = 2


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    key: Key
    kind: Kind
    nbytes: int
    storage: weakref.ref[torch.UntypedStorage]
    last_home: Home | None = None
    #: Whether it is a result that has been adopted, such as a cast of a weight. It stays until it dies.
    is_temporary: bool = False
    is_frozen: bool = False
    #: Whether its home has its bytes, as far as the ops that have been heard of show.
    is_unchanged: bool = False
    #: The pager's clock at its last use, and the count of optimizer steps when it was last sent away.
    used_at: int = 0
    sent_at: int = 0
    #: Whether a collective may be working on it in the background.
    may_be_busy: bool = False
    #: Whether a custom Function has got its weight, and so may write it through a pointer in backward.
    is_exposed: bool = False
    #: Its place in the order of leaving, or `None` once it is no longer managed.
    rank: tuple[float, ...] | None = ()

    @property
    def home(self) -> Home | None:
        home = self.last_home
        return home if home is not None and home.is_open else None

    @property
    def place(self) -> Place:
        return Place.HERE if self.last_home is None else self.last_home.place


def bytes_of(tensor: torch.Tensor, device: torch.device) -> int:
    with _compat.no_function_modes():
        return sum(part.nbytes for part, _ in parts_of(tensor, device) if _compat.has_plain_storage(part))


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "device_mesh")


def _lists_of(holder: torch.nn.Module | Optimizer) -> list[list[torch.Tensor]]:
    if isinstance(holder, Optimizer):
        return [group["params"] for group in holder.param_groups]
    return [[*_compat.own_parameters(holder).values()], [*_compat.own_buffers(holder).values()]]


class Managed:
    """What the user has handed over. It keeps none of it alive.

    It finds weights through their modules and optimizers, as `swap_tensors` refuses a tensor that has even
    a weak reference.
    """

    def __init__(self) -> None:
        self.modules: weakref.WeakKeyDictionary[torch.nn.Module, None] = weakref.WeakKeyDictionary()
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._places: dict[int, tuple[weakref.ref[torch.nn.Module | Optimizer], tuple[int, int]]] = {}

    def weights(self) -> list[torch.Tensor]:
        found = {id(t): t for module in self.modules for t in (*module.parameters(), *module.buffers())}
        found.update((id(weight), weight) for _, _, weight in self.trained())
        if _compat.may_gather_parameters():
            for weight in _compat.gathered_parameters():
                found.pop(id(weight), None)
        return list(found.values())

    def weight_with(self, identity: int) -> torch.Tensor | None:
        """The parameter that has this `id`."""
        if (weight := self._at_last_place(identity)) is None:
            holders: list[torch.nn.Module | Optimizer] = [m for root in self.modules for m in root.modules()]
            holders += self.optimizers
            self._places = {
                id(weight): (weakref.ref(holder), (i, j))
                for holder in holders
                for i, weights in enumerate(_lists_of(holder))
                for j, weight in enumerate(weights)
            }
            weight = self._at_last_place(identity)
        return weight

    def _at_last_place(self, identity: int) -> torch.Tensor | None:
        with contextlib.suppress(LookupError):
            reference, (i, j) = self._places[identity]
            if (holder := reference()) is not None and id(weight := _lists_of(holder)[i][j]) == identity:
                return weight
        return None

    def trained(self) -> Iterator[tuple[Optimizer, dict[str, Any], torch.Tensor]]:
        for optimizer in list(self.optimizers):
            yield from ((optimizer, g, weight) for g in optimizer.param_groups for weight in g["params"])

    def device(self) -> torch.device | None:
        """The accelerator that has any of the weights, or else the CPU."""
        with _compat.no_function_modes():
            devices = [weight.device for weight in self.weights()]
        return next((device for device in devices if device.type != "cpu"), devices[0] if devices else None)


class Inventory:
    def __init__(self, managed: Managed, device: torch.device, watch: Callable[[int, bool], None]) -> None:
        self.by_address: dict[int, Entry] = {}
        self.by_key: dict[Key, Entry] = {}
        self.nbytes = self.largest_bytes = 0
        #: Those whose place in the order of leaving may have changed. The mover takes them out.
        self.unranked: dict[Entry, None] = {}
        #: Weights and optimizer state that have been found, and may not be resident. `loading` takes them
        #: out.
        self.unseen: dict[Entry, None] = {}
        self._managed, self._device, self._watch = managed, device, watch
        weakref.finalize(self, _unwatch, self.by_address, watch).atexit = False

    def entries(self) -> list[Entry]:
        """A copy, since a storage can die at any allocation."""
        return list(self.by_address.values())

    def scan(self, in_use: Container[int] = ()) -> list[Entry]:
        """Take in all that has changed. Return the entries that are no longer anyone's to manage.

        The storages at the addresses `in_use` are worth moving for as long as they last.
        """
        found: set[Entry] = set()
        for weight in self._managed.weights():
            found.update(self.of_weight(weight), self.of_gradient(weight))
        for optimizer, _, weight in self._managed.trained():
            found.update(self.of_state(optimizer, weight))
        lost = []
        for address, entry in list(self.by_address.items()):
            if entry not in found and (storage := entry.storage()) is not None:
                is_fit = storage.nbytes() == entry.nbytes and not _is_shared(storage)
                if is_fit and (entry.is_temporary or address in in_use):
                    entry.is_temporary, entry.may_be_busy = True, False
                else:
                    lost.append(entry)
        self.nbytes = sum(entry.nbytes for entry in self.entries())
        self.largest_bytes = max((entry.nbytes for entry in found), default=0)
        return lost

    def of_weight(self, weight: torch.Tensor) -> list[Entry]:
        return [] if is_sharded(weight) else self._add(Kind.WEIGHT, weight, [weight])

    def of_gradient(self, weight: torch.Tensor) -> list[Entry]:
        with _compat.no_function_modes():
            gradient = weight.grad if weight.is_leaf and not is_sharded(weight) else None
        return [] if gradient is None else self._add(Kind.GRADIENT, weight, [gradient])

    def gradient_on(self, entry: Entry) -> torch.Tensor | None:
        """The tensor whose storage that is, if it is still its weight's gradient."""
        weight = self._managed.weight_with(entry.key[1])
        with _compat.no_function_modes():
            parts = () if weight is None else parts_of(weight.grad, self._device)
            return next((part for part, storage in parts if storage is entry.storage()), None)

    def of_state(self, optimizer: Optimizer, weight: torch.Tensor) -> list[Entry]:
        return self._add(Kind.OPTIMIZER, weight, _compat.tree_flatten(optimizer.state.get(weight, {}))[0])

    def adopt(self, storage: torch.UntypedStorage, kind: Kind, key: Key | None = None) -> Entry | None:
        """Manage an op's result. With a key, it can be expected in the next step."""
        is_new = _compat.address_of(storage) not in self.by_address and not _is_shared(storage)
        if not is_new or storage.device != self._device or storage.nbytes() < LEAST_BYTES:
            return None
        entry = self._new_entry(storage, kind, key or NO_KEY)
        entry.is_temporary = True
        return entry

    def sizes(self, *, homed: bool = False) -> StateBytes:
        sums = [0, 0, 0]
        for entry in self.entries():
            if entry.kind is Kind.OPTIMIZER or not entry.is_temporary:
                sums[entry.kind] += entry.nbytes * (not homed or entry.home is not None)
        return StateBytes(*sums)

    def aliased_bytes(self) -> int:
        """The weights that have to stay because something else relies on their memory."""
        with _compat.no_function_modes():
            parts = [pair for weight in self._managed.weights() for pair in parts_of(weight, self._device)]
            return sum(storage.nbytes() for storage in {s for part, s in parts if _is_aliased(part, s)})

    def sizes_to_come(self) -> StateBytes:
        """The least that there will be once every parameter has been stepped."""
        optimizer_bytes, gradient_bytes, weight_bytes = self.sizes()
        for optimizer, group, weight in self._managed.trained():
            if weight.requires_grad and (nbytes := bytes_of(weight, self._device)) >= LEAST_BYTES:
                gradient_bytes += nbytes * (weight.grad is None and not is_sharded(weight))
                if not optimizer.state.get(weight):
                    optimizer_bytes += optimizers.least_state_bytes(optimizer, group, nbytes)
        return StateBytes(optimizer_bytes, gradient_bytes, weight_bytes)

    def largest_update_bytes(self, *, with_temporaries: bool) -> int:
        """The most that the step of one parameter touches."""
        most_bytes = self.largest_bytes
        for optimizer, group, weight in self._managed.trained():
            nbytes = bytes_of(weight, self._device) * weight.requires_grad
            state_bytes = optimizers.least_state_bytes(optimizer, group, nbytes)
            temporary_bytes = optimizers.temporary_bytes(optimizer, group, weight, nbytes)
            most_bytes = max(most_bytes, 2 * nbytes + state_bytes + temporary_bytes * with_temporaries)
        return most_bytes

    def remove(self, entries: list[Entry]) -> None:
        for entry in entries:
            if (storage := entry.storage()) is not None:
                self._forget(_compat.address_of(storage))

    def _add(self, kind: Kind, weight: torch.Tensor, tensors: list[Any]) -> list[Entry]:
        entries: list[Entry] = []
        with _compat.no_function_modes():
            for part, storage in (pair for tensor in tensors for pair in parts_of(tensor, self._device)):
                address, nbytes = _compat.address_of(storage), storage.nbytes()
                entry = self.by_address.get(address)
                if not _can_move(kind, part, storage) or (entry is not None and entry.nbytes != nbytes):
                    continue
                key = int(kind), id(weight), len(entries)
                if entry is None:
                    entry = self._new_entry(storage, kind, key)
                    entry.may_be_busy = True
                    if kind is not Kind.GRADIENT:
                        self.unseen[entry] = None
                elif entry.is_temporary:
                    if self.by_key.get(entry.key) is entry:
                        del self.by_key[entry.key]
                    entry.key, entry.kind, entry.is_temporary, entry.may_be_busy = key, kind, False, True
                    self.by_key[key], self.unranked[entry] = entry, None
                entry.is_frozen = entry.kind is Kind.WEIGHT and not weight.requires_grad
                entries.append(entry)
        return entries

    def _new_entry(self, storage: torch.UntypedStorage, kind: Kind, key: Key) -> Entry:
        address = _compat.address_of(storage)
        alive = weakref.ref(storage, functools.partial(_on_death, weakref.ref(self), address))
        entry = self.by_address[address] = Entry(key, kind, storage.nbytes(), alive)
        self.by_key[key], self.unranked[entry] = entry, None
        self.nbytes += entry.nbytes
        self._watch(address, True)
        return entry

    def _forget(self, address: int) -> None:
        if (entry := self.by_address.pop(address, None)) is not None:
            self._watch(address, False)
            self.nbytes -= entry.nbytes
            entry.rank = None
            self.unranked.pop(entry, None)
            self.unseen.pop(entry, None)
            if self.by_key.get(entry.key) is entry:
                del self.by_key[entry.key]


def _unwatch(by_address: dict[int, Entry], watch: Callable[[int, bool], None]) -> None:
    for address in by_address:
        watch(address, False)


def _on_death(reference: weakref.ref[Inventory], address: int, _: object) -> None:
    if (inventory := reference()) is not None:
        inventory._forget(address)


def _is_shared(storage: torch.UntypedStorage) -> bool:
    # Another process may use shared memory.
    return aliases.is_kept(storage) or (storage.device.type == "cpu" and storage.is_shared())


def _is_aliased(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    # A GPU may use the very pages that were pinned.
    return _is_shared(storage) or (tensor.is_cpu and _is_pinned(tensor))


def _is_pinned(tensor: torch.Tensor) -> bool:
    if not torch.cuda.is_initialized():
        return False
    with _compat.unobserved():
        return tensor.is_pinned()


def _can_move(kind: Kind, tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    if not _compat.has_plain_storage(tensor) or storage.nbytes() < LEAST_BYTES or storage in hollow:
        return False
    # bitsandbytes moves its paged state, and DDP uses its buckets.
    if getattr(tensor, "is_paged", False) or _is_aliased(tensor, storage):
        return False
    return kind is not Kind.GRADIENT or tensor.nbytes == storage.nbytes()
