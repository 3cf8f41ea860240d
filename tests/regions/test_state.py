"""What code inside a region can know about it, and the life of the objects that it shares with replays."""

import functools

import pytest
import torch
import torch.utils.checkpoint

from recomputed import checkpoint, create_recompute_contexts, get_recompute_state, is_recomputing
from tests.regions.programs import OpaqueSine, batch
from tests.support import scheduler_with


class Probe:
    """A region's function that notes each of its runs, and each clearing of its resource."""

    def __init__(self):
        self.events, self.ids, self.resources = [], [], []

    def __call__(self, x, fails=False):
        state = get_recompute_state()
        assert state.is_recomputing == is_recomputing()
        self.events.append("replay" if is_recomputing() else "forward")
        self.ids.append(state.invocation_id)
        self.resources.append(state.get_resource("key", lambda: Resource(self.events)))
        state.get_resource("without a clear method", object)
        if fails:
            raise ZeroDivisionError
        return OpaqueSine.apply(x * 2)


class Resource:
    def __init__(self, events):
        self.clear = functools.partial(events.append, "clear")


CALLS = {
    "ours": checkpoint,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "with context_fn": functools.partial(checkpoint, context_fn=create_recompute_contexts),
    "torch's": functools.partial(
        torch.utils.checkpoint.checkpoint, use_reentrant=False, context_fn=create_recompute_contexts
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_forward_and_its_replay_share_an_id_and_resources(device, replaying, call):
    probe = Probe()
    with replaying:
        y = CALLS[call](probe, CALLS[call](probe, batch(device)))
        assert (get_recompute_state(), is_recomputing()) == (None, False)
        y.sum().backward()
    del y
    assert probe.events == ["forward", "forward", "replay", "clear", "replay", "clear"]
    for seen in (probe.ids, probe.resources):
        assert seen[0] != seen[1]
        assert seen == seen[::-1]
    assert get_recompute_state() is None


def test_a_resource_is_cleared_after_each_replay(device):
    probe = Probe()
    loss = checkpoint(probe, batch(device)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert probe.events == ["forward", "replay", "clear", "replay", "clear"]


def test_a_resource_is_cleared_when_the_forward_raises(device, context):
    probe = Probe()
    with pytest.raises(ZeroDivisionError) as caught, context:
        checkpoint(probe, batch(device), fails=True)
    assert probe.events == ["forward", "clear"]
    del caught
    assert probe.events == ["forward", "clear"]


def test_a_resource_is_cleared_when_the_graph_is_freed_unreplayed(device, context, no_collector):
    probe = Probe()
    with context:
        y = checkpoint(probe, batch(device))
    assert probe.events == ["forward"]
    del y
    assert probe.events == ["forward", "clear"]


def test_a_resource_is_cleared_when_backward_needed_no_replay(device, no_collector):
    probe = Probe()
    with scheduler_with():
        y = checkpoint(probe, batch(device))
        y.sum().backward()
        assert probe.events == ["forward", "clear"]


def test_a_region_without_grad_has_a_state(device):
    probe = Probe()
    with torch.no_grad():
        checkpoint(probe, batch(device))
    assert probe.events == ["forward", "clear"]


def test_an_inner_region_keeps_its_id_when_the_outer_one_replays(device, replaying):
    inner, outer = Probe(), Probe()
    with replaying:
        checkpoint(lambda x: outer(checkpoint(inner, outer(x))), batch(device)).sum().backward()
    assert inner.events == ["forward", "replay", "replay", "clear"]
    assert len(set(inner.ids)) == len(set(outer.ids)) == 1
    assert inner.ids[0] != outer.ids[0]
