"""Loops that meet a fault which could end the process. Each has a process of its own."""

import contextlib
import ctypes
import faulthandler
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch

from offload import home_file
from tests.managed.loops import on_disk, start, starving


def fill(folder):
    os.sync()
    with open(Path(folder, "filler"), "wb", buffering=0) as file:
        for nbytes in (1 << 20, 4096, 4096):
            with contextlib.suppress(OSError):
                while True:
                    file.write(os.urandom(nbytes))
            os.fsync(file.fileno())


def on_a_full_disk(folder, copying=False):
    """NumPy writes every weight while the disk is full. With `copying` it is like ZFS."""
    if copying:
        home_file._overwrite_in_place = lambda fd: None

    def run(loop, between):
        loop.step(2)
        between()
        for weight in loop.model.parameters():
            weight.detach().numpy()[:] *= 0.5
        loop.step(2)
        return list(loop.model.parameters())

    expected = run(start(), lambda: None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        weights = run(start(on_disk(disk_dir=folder)), lambda: fill(folder))
    is_exact = all(map(torch.equal, weights, expected))
    return is_exact, " ".join(str(each.message) for each in caught)


def crashing(how, with_faulthandler):
    """The program's own fault, after moves."""
    if with_faulthandler == "before":
        faulthandler.enable()
    loop = start(on_disk())
    if with_faulthandler == "between":
        faulthandler.enable()
    loop.step()
    if how == "signal":
        signal.raise_signal(signal.SIGBUS)
    else:
        ctypes.memset(8, 0, 1)


if __name__ == "__main__":
    with starving():
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
