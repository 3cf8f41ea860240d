"""Measures what a scheduler holds, from the allocator's own events and with no figure of the library's.

The same program runs twice under the profiler, plainly and scheduled. Each time that backward enters a node:

    plain        alive = the program's own + what is saved for backward
    scheduled    alive = the program's own + what the scheduler holds

What is saved shows in the plain run as memory that is allocated outside backward's nodes and freed inside
one. So a backward has to free the graph, and the program must not let go of other large tensors there.

The profiler does not hear a free on the transfer thread, so only blocks that are seen to be freed count.
"""

import contextlib
import dataclasses
import itertools
import mmap

import torch
from torch._C._profiler import _EventType

from recomputed._compat.selftest import check_torch

_NODE = "autograd::engine::evaluate_function"
# No budget counts scalars, checksums or the generator's state. A checksum has less than this.
_SCALAR_BYTES = 1024
_GENERATOR_BYTES = torch.get_rng_state().nbytes
# Nor do they count what a read from the disk needs to line up with its pages.
_RELOAD_PADDING_BYTES = 3 * mmap.PAGESIZE


@dataclasses.dataclass
class Allocations:
    """What was allocated inside `watching`."""

    #: As backward entered each node: all that was alive, and the part of it that a node went on to free.
    alive_bytes: list = dataclasses.field(default_factory=list)
    saved_bytes: list = dataclasses.field(default_factory=list)

    def most_held_bytes(self, plain):
        """For a scheduled run."""
        assert any(plain.saved_bytes), "the plain run has freed no saved tensor"
        nodes = zip(self.alive_bytes, plain.alive_bytes, plain.saved_bytes, strict=True)
        return max(alive - (plain_alive - saved) for alive, plain_alive, saved in nodes)


def run_both(plain, scheduled, limit_bytes, device="cpu", ignored_bytes=None):
    """Return what the two programs return. The second may hold that much for backward, or any if `None`."""
    if limit_bytes is None:
        return plain(), scheduled()
    check_torch()  # It runs backwards of its own, once.
    with watching(device, ignored_bytes) as without:
        expected = plain()
    with watching(device, ignored_bytes) as under:
        actual = scheduled()
    held_bytes = under.most_held_bytes(without)
    assert held_bytes <= limit_bytes, f"{held_bytes} bytes were held, and the limit is {limit_bytes}"
    return expected, actual


@contextlib.contextmanager
def watching(device="cpu", ignored_bytes=None):
    """The result is filled in when the block ends. It leaves out blocks of `ignored_bytes`."""
    seen = Allocations()
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield seen
    events = sorted(_events(profile.kineto_results.experimental_event_tree(), torch.device(device).type))
    blocks, alive_changes, saved_changes = {}, [0], [0]
    for _, address, nbytes, is_in_node in events:
        if address is None:
            alive_changes.append(0)
            saved_changes.append(0)
        elif nbytes > 0:
            blocks[address] = nbytes, is_in_node, len(alive_changes) - 1
        elif address in blocks:
            nbytes, was_in_node, first_node = blocks.pop(address)
            if nbytes >= _SCALAR_BYTES and nbytes not in (_GENERATOR_BYTES, ignored_bytes):
                for changes in [alive_changes] + [saved_changes] * (is_in_node and not was_in_node):
                    changes[first_node] += nbytes
                    changes[-1] -= nbytes
    seen.alive_bytes = list(itertools.accumulate(alive_changes[:-1]))
    seen.saved_bytes = list(itertools.accumulate(saved_changes[:-1]))


def _events(events, device_type, is_in_node=False, padding_bytes=0):
    """Time, address, bytes (-1 if freed) and whether inside a node. A node's start has no address."""
    for event in events:
        if event.tag == _EventType.Allocation:
            fields = event.extra_fields
            if fields.device.type == device_type:
                yield event.start_time_ns, fields.ptr, max(fields.alloc_size - padding_bytes, -1), is_in_node
            continue
        is_node = not is_in_node and event.name.startswith(_NODE)
        if is_node:
            yield event.start_time_ns, None, 0, True
        is_reload = device_type == "cpu" and event.name.startswith("recomputed::reload")
        padding = _RELOAD_PADDING_BYTES if is_reload else padding_bytes
        yield from _events(event.children, device_type, is_in_node or is_node, padding)
