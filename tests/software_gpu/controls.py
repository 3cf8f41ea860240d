"""What a test can ask of the software GPU, and change about it."""

import contextlib
import ctypes
import os

_runtime = ctypes.CDLL(None)
#: False on a real GPU, and with no GPU at all.
IS_PRESENT = hasattr(_runtime, "software_gpu_take_races")


class _Settings(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("usable_bytes", "most_pinned_bytes", "lag_percent", "seed")
    ]


def _call(name, *arguments, returns=None):
    if not IS_PRESENT:
        raise RuntimeError(
            "This needs the software GPU. Run Python through `python -m tests.software_gpu`, or give the "
            "test the mark `software_gpu`."
        )
    function = getattr(_runtime, f"software_gpu_{name}")
    function.restype = returns
    return function(*arguments)


@contextlib.contextmanager
def _changed(**changes):
    _call("get_settings", ctypes.byref(before := _Settings()))
    settings = _Settings.from_buffer_copy(before)
    for name, value in changes.items():
        setattr(settings, name, value)
    _call("set_settings", ctypes.byref(settings))
    try:
        yield
    finally:
        _call("set_settings", ctypes.byref(before))


def card_of(nbytes):
    """Inside, this process can have only so much of each card, as if another held the rest."""
    return _changed(usable_bytes=nbytes)


def pinning_at_most(nbytes):
    """Inside, so much more can be pinned than is now. torch's own pinned allocator counts too."""
    return _changed(most_pinned_bytes=pinned_bytes() + nbytes)


def lagging(percent=100, seed=0):
    """Inside, a poll says "not ready" with that chance, unless the host has waited for the work.

    A poll that says "ready" orders the work before all that follows. So 100 finds the most races, but a loop
    that only polls never ends. A real GPU keeps its own pace.
    """
    return _changed(lag_percent=percent, seed=seed) if IS_PRESENT else contextlib.nullcontext()


@contextlib.contextmanager
def mig_slice():
    """Inside, running out of memory raises NVML's assertion, as it does on a MIG slice with torch 2.11."""
    refuse = ctypes.PyDLL(os.environ["SOFTWARE_GPU_KERNELS"]).software_gpu_refuse_to_list_processes
    answer = ctypes.c_void_p.in_dll(_runtime, "software_gpu_list_processes")
    before, answer.value = answer.value, ctypes.cast(refuse, ctypes.c_void_p).value
    try:
        yield
    finally:
        answer.value = before


def take_races():
    """The races found since the last call. Any that are never taken make the process exit with status 66."""
    return _call("take_races", returns=ctypes.c_char_p).decode().splitlines() if IS_PRESENT else []


def host_waits():
    """How often the host has blocked so far on work that it did not know to be over, `cudaFree` included."""
    return _call("host_waits", returns=ctypes.c_size_t)


def pinned_bytes():
    """All that is pinned now, by torch or by anyone else."""
    return _call("pinned_bytes", returns=ctypes.c_size_t)
