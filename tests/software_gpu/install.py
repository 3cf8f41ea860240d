"""Fits torch to the software GPU, once it has been imported."""

import atexit
import ctypes
import time

import torch

from tests.software_gpu import ops


def _sleep(cycles):
    """`torch.cuda._sleep`, at a gigahertz."""
    stream = torch.cuda.current_stream().cuda_stream
    ctypes.CDLL(None).software_gpu_stall(ctypes.c_void_p(stream), ctypes.c_int64(cycles))


def _let_autograd_finish():
    """Its device thread drops a backward's Python objects after the caller has gone on.

    If Python is shutting down by then, the process aborts. On a busy machine that is one run in four.
    """
    if torch.cuda.is_initialized():
        time.sleep(0.2)


def install():
    ops.stand_in()
    torch._C._cuda_sleep = _sleep
    atexit.register(_let_autograd_finish)
