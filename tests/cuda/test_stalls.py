"""A real GPU has no checker. There, a stalled stream turns a missing wait into wrong bytes."""

import contextlib

import pytest
import torch

from offload import Store, device_for
from tests.cuda.card import has_side_stream, skip_without_side_stream, streams_made
from tests.cuda.policies import in_turn
from tests.models import Blocks, train
from tests.offload.payloads import MiB, as_tensor, payload
from tests.support import assert_exact, saved_bytes, scheduler_with

STALL_CYCLES = 200_000_000  # About a tenth of a second.
LAYER_CYCLES = 4_000_000  # About 2 ms, which is longer than the host takes to issue a layer.


@pytest.mark.parametrize("stalled", ["compute", "outbound", "inbound"])
@pytest.mark.parametrize("disk_bytes", [0, 256 * MiB])
@pytest.mark.parametrize("own_stream", [False, True])
def test_bytes_survive_a_stalled_stream(device, stalled, disk_bytes, own_stream):
    gpu, originals = device_for(device), [payload(4 * MiB, seed, device) for seed in range(6)]
    torch.cuda.synchronize(device)
    compute = gpu.new_stream() if own_stream else gpu.current_stream()
    store = Store(gpu, host_bytes=(8 if disk_bytes else 32) * MiB, disk_bytes=disk_bytes)
    streams = {
        "compute": compute,
        "outbound": store._route.outbound.stream,
        "inbound": store._route.inbound.stream,
    }

    def stall():
        with gpu.use_stream(streams[stalled]):
            torch.cuda._sleep(STALL_CYCLES)

    results = []
    with store, gpu.use_stream(compute):
        for round_ in range(2):  # The second reuses the pinned blocks of the first.
            stall()
            parcels = [store.start_offload((x + round_).untyped_storage()) for x in originals]
            for parcel in parcels:
                parcel.transfer.wait()
                torch.zeros_like(originals[0])  # Takes the block that was just freed.
            stall()
            for parcel in parcels:
                reload = store.start_reload(parcel)
                parcel.release()
                reload.wait()
                results.append(as_tensor(reload.storage) - round_)
    torch.cuda.synchronize(device)
    assert all(map(torch.equal, results, originals * 2))


def test_a_round_trip_does_not_block_the_host(device):
    gpu, x = device_for(device), payload(4 * MiB, device=device)
    with Store(gpu, host_bytes=16 * MiB) as store:
        store.start_reload(store.start_offload(x.untyped_storage())).synchronize()
        torch.cuda._sleep(10 * STALL_CYCLES)
        stall_over = gpu.current_stream().record()
        store.start_reload(store.start_offload(x.untyped_storage())).wait()
        assert not stall_over.query()


@pytest.mark.parametrize("stalled", range(4), ids=["the program's", "first", "second", "third"])
@pytest.mark.parametrize(
    ("tiers", "own_stream"),
    [({"host": "64MiB"}, False), ({"host": "2MiB", "disk": "256MiB"}, True)],
    ids=["host", "disk and own stream"],
)
def test_gradients_survive_a_stalled_stream(stalled, tiers, own_stream):
    """The scheduler makes a stream for each direction of the link, and the side stream."""
    if stalled == 3:
        skip_without_side_stream()
    model, stalls = Blocks(8).cuda(), []
    budget = saved_bytes(model, lambda model: model(256)) // 2
    scheduler = scheduler_with(budget, policy=in_turn(), **tiers)

    def stall(*_):
        for stream in [torch.cuda.current_stream(), *made][stalled : stalled + 1]:
            stalls.append(stream)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(LAYER_CYCLES)

    def stall_both_ways(module, args, result):
        stall()
        result.register_hook(stall)

    for layer in (*model.ups, *model.downs):
        layer.register_forward_hook(stall_both_ways)
    torch.cuda.synchronize()
    with (
        contextlib.closing(scheduler),
        torch.cuda.stream(torch.cuda.Stream() if own_stream else None),
        streams_made() as made,
    ):
        report = assert_exact(model, train(256), scheduler, steps=3)
    assert stalls and report.reloads_ahead and bool(report.replays_ahead) == has_side_stream()
