"""Runs a measurement in a process of its own, because malloc reads its settings only at start-up."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import TypeVar

T = TypeVar("T")

#: glibc returns each freed tensor at once, so the resident set follows the live bytes.
MALLOC_FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
#: glibc returns nothing, so page faults stay out of the timings.
MALLOC_FOR_TIME = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
MALLOC_DEFAULT: Mapping[str, str] = {}


def in_fresh_process(function: Callable[[], T], malloc: Mapping[str, str]) -> T:
    """Call a picklable function in a new interpreter whose only malloc settings are `malloc`."""
    with fresh_process(malloc) as process:
        return process.submit(function).result()


@contextlib.contextmanager
def fresh_process(malloc: Mapping[str, str]) -> Iterator[Executor]:
    """The same for any number of calls."""
    with _environment(malloc), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@contextlib.contextmanager
def _environment(malloc: Mapping[str, str]) -> Iterator[None]:
    original = dict(os.environ)
    for name in original:
        if name.startswith("MALLOC_"):
            del os.environ[name]
    os.environ.update(malloc)
    # Without NumPy, torch would repeat this warning in every process.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Failed to initialize NumPy")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)
