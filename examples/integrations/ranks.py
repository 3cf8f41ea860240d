"""Starts two gloo processes on the loopback interface, in place of `torchrun`."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

WORLD_SIZE = 2
_EXIT_SECONDS = 5


class Ranks:
    """A process group that runs one function after another. After a failure, the next gets a new group."""

    def __init__(self) -> None:
        self._connections: list[Connection] = []
        self._cleanup = contextlib.ExitStack()

    def run(self, function: Callable[..., T], *args: Any, timeout_seconds: float | None = None) -> list[T]:
        """Call a picklable function on every rank, and return the results by rank."""
        results: dict[Connection, T] = {}
        try:
            if not self._connections:
                self._start()
            for connection in self._connections:
                connection.send((function, args))
            while waiting := [c for c in self._connections if c not in results]:
                if not multiprocessing.connection.wait(waiting, timeout_seconds):
                    raise TimeoutError(f"A rank has not finished after {timeout_seconds} s.")
                for connection in filter(Connection.poll, waiting):
                    failure, results[connection] = connection.recv()
                    if failure:
                        raise RuntimeError(f"Rank {self._connections.index(connection)} failed:\n{failure}")
        except BaseException:
            self.close()
            raise
        return [results[connection] for connection in self._connections]

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()
        self._cleanup.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        store = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "store"
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            self._connections.append(ours)
            with theirs:
                process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
                process.start()
            self._cleanup.callback(_stop, process)


def run_on_ranks(function: Callable[..., T], *args: Any) -> list[T]:
    with contextlib.closing(Ranks()) as ranks:
        return ranks.run(function, *args)


def _stop(process: multiprocessing.process.BaseProcess) -> None:
    process.join(_EXIT_SECONDS)
    process.kill()
    process.join()


def _serve(rank: int, store: Path, connection: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=WORLD_SIZE)
    with connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, args = connection.recv()
            try:
                outcome = None, function(*args)
            except Exception:
                outcome = traceback.format_exc(), None
            connection.send(outcome)
    dist.destroy_process_group()
