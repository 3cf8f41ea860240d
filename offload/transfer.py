"""What a store hands out: a parcel for the bytes it keeps, and a transfer for each move."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

import torch

from offload.device import Stream
from offload.errors import OffloadError
from offload.torch_private import profiler_label


class Transfer(ABC):
    """One move of a storage's bytes, out or back. Await it, or call `wait`.

    It keeps the storage alive until `wait`, `cancel` or `synchronize` returns or `done` returns true.
    """

    def __init__(self, storage: torch.UntypedStorage, *, is_reload: bool) -> None:
        self._pid = os.getpid()
        self._result = storage if is_reload else None
        self._held: torch.UntypedStorage | None = None
        self._hold(storage)

    @property
    def storage(self) -> torch.UntypedStorage:
        """A reload's new buffer. It holds the bytes only once the transfer has been waited for."""
        if self._result is None:
            raise AttributeError("only a reload has a storage")
        return self._result

    @property
    @abstractmethod
    def started_at(self) -> float | None:
        """`time.perf_counter()` when the first bytes were handed to the disk or the device."""

    @property
    @abstractmethod
    def finished_at(self) -> float | None:
        """`time.perf_counter()` when the host learnt that the transfer had ended."""

    @property
    def failed(self) -> bool:
        """Whether the transfer is known to have failed or to have been dropped, so that `wait` will raise."""
        return self._is_inherited or self._error is not None

    def done(self) -> bool:
        """Whether the transfer has ended, well or not. Never blocks, and starts any stage that is ready."""
        if self._is_inherited:
            return True
        if not self._poll():
            return False
        self._held = None
        return True

    def wait(self, streams: Iterable[Stream] = ()) -> None:
        """Make it safe for `streams` (by default the current one) to read a reload, or to free a source.

        On the CPU this blocks. On an accelerator the streams wait, and the host does so only for the disk.
        """
        if not self._is_inherited:
            with profiler_label("offload::wait"):
                self._order_before(streams)
            self._held = None
        self._raise_if_failed()

    def cancel(self, streams: Iterable[Stream] = ()) -> None:
        """Drop the work that has not started, and make it safe to free the storage. Never raises."""
        if not self._is_inherited:
            self._abandon(streams)
            self._held = None

    def synchronize(self) -> None:
        """Block until the transfer has ended."""
        if not self._is_inherited:
            with profiler_label("offload::wait"):
                self._block()
            self._held = None
        self._raise_if_failed()

    def __await__(self) -> Generator[Any, None, None]:
        while not self.done():
            yield from self._progress().__await__()
        self._raise_if_failed()

    def _hold(self, storage: torch.UntypedStorage) -> None:
        # Freed now, the memory would go to another tensor while the copy still uses it.
        self._held = storage

    @property
    def _is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def _raise_if_failed(self) -> None:
        if self._is_inherited:
            raise OffloadError("this transfer belongs to the parent process")
        if self._error is not None:
            raise OffloadError(self._error)

    @property
    @abstractmethod
    def _error(self) -> str | None: ...

    @abstractmethod
    def _poll(self) -> bool: ...

    @abstractmethod
    def _order_before(self, streams: Iterable[Stream]) -> None: ...

    @abstractmethod
    def _abandon(self, streams: Iterable[Stream]) -> None: ...

    @abstractmethod
    def _block(self) -> None: ...

    @abstractmethod
    async def _progress(self) -> None:
        """Return when polling again is worthwhile."""


class Parcel:
    """A storage's bytes in a store. They stay there until the parcel is released or dropped."""

    def __init__(self, nbytes: int, transfer: Transfer, place: Any, returns: deque[Any]) -> None:
        self._place = [place]
        self._returns = returns
        self.nbytes = nbytes
        #: The move out.
        self.transfer = transfer

    def release(self) -> None:
        """Give the space back, once the transfers that use it have ended. Never blocks."""
        # As a finalizer this can interrupt the store itself, so it only leaves a note.
        try:
            place = self._place.pop()
        except IndexError:
            return
        self._returns.append(place)

    def __del__(self) -> None:
        self.release()

    def _place_in(self, returns: deque[Any]) -> Any:
        if returns is not self._returns:
            raise ValueError("this parcel belongs to another store")
        for place in self._place:
            return place
        raise OffloadError("this parcel has been released")
