"""Runs backward on a thread of its own, so that the caller's asyncio loop goes on."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable

import torch

import offload
from recomputed import _compat
from recomputed._checkpoint.sessions import SESSION_KEY, session_for_other_threads
from recomputed._compat import settings
from recomputed._compat.autocast import Autocast
from recomputed._step import rewinding
from recomputed._step.caller import CALLER_KEY, Caller
from recomputed._step.hooks import before_backward, in_backward, inheriting
from recomputed._step.worker import Worker


async def run_backward(worker: Worker, loss: torch.Tensor, backward: Callable[[], None]) -> None:
    device, block = loss.device, before_backward()
    caller = Caller(offload.device_for(device), worker)
    inherited = {CALLER_KEY: caller, SESSION_KEY: session_for_other_threads()}
    hooks = _compat.saved_tensor_hooks()
    autocast = Autocast.current({"cpu", device.type})
    same_stream = caller.on_this_stream()
    flushes_denormals = settings.flushes_denormals()
    context = contextvars.copy_context()

    def run() -> None:
        caller.check()
        torch.set_flush_denormal(flushes_denormals)
        with contextlib.ExitStack() as stack:
            for key, value in inherited.items():
                stack.enter_context(inheriting(key, value))
            if hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            stack.callback(caller.release_loop)
            for patch in rewinding.PATCHES:
                stack.enter_context(patch.applied())
            stack.enter_context(autocast.applied())
            stack.enter_context(same_stream())
            # A GPU has one autograd thread. While it waited for the loop, another task's backward would
            # block the loop waiting for it.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(in_backward(block, [loss]))
            backward()

    done = asyncio.wrap_future(worker.submit(lambda: context.run(run)))
    try:
        await asyncio.shield(done)
    except asyncio.CancelledError:
        # Until it stops, backward writes gradients and may need this loop for a replay.
        caller.cancelled = True
        while not done.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([done])
        done.exception()
        raise
    finally:
        del done  # An error's traceback holds this frame.
