"""Pinning is slow, so it is made as fast as it can be, timed, and not done again and again."""

import pathlib
import re
import types

import pytest
import torch

from offload import Store, device_for, pinned
from tests.cuda.card import registered_bytes
from tests.offload.payloads import MiB, offload_payload

HUGE_PAGES = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.fixture
def gpu():
    return device_for(torch.device("cuda"))


def mapping_at(address):
    mappings = pathlib.Path("/proc/self/smaps").read_text()
    return re.search(rf"^0*{address:x}-.*?^VmFlags:.*?$", mappings, re.MULTILINE | re.DOTALL)[0]


@pytest.mark.skipif(not HUGE_PAGES.exists(), reason="needs transparent huge pages")
@pytest.mark.parametrize("nbytes", [2 * MiB, 5 * MiB + 4096])
def test_a_slab_can_have_huge_pages_and_takes_only_its_own_size(gpu, nbytes):
    slab = gpu.pin(nbytes)
    mapping = mapping_at(slab.data_ptr())
    gpu.unpin(slab)
    assert slab.data_ptr() % (2 * MiB) == 0 and slab.nbytes() == nbytes
    assert "hg" in mapping.rpartition("VmFlags:")[2].split()
    assert int(re.search(r"^Rss: +(\d+) kB", mapping, re.MULTILINE)[1]) * 1024 == nbytes


@pytest.mark.parametrize("seconds", [0.01, 1])
def test_the_price_of_pinning_is_what_the_last_slab_took(gpu, seconds, monkeypatch):
    readings = iter([0, seconds])
    monkeypatch.setattr(pinned, "time", types.SimpleNamespace(perf_counter=readings.__next__))
    with Store(gpu, host_bytes=256 * MiB) as store:
        parcel = offload_payload(store, MiB)
        assert store.seconds_to_prepare(63 * MiB) == 0
        assert store.seconds_to_prepare(127 * MiB) == pytest.approx(seconds, rel=0.1)
        parcel.release()


def test_a_long_batch_that_keeps_coming_back_soon_finds_its_memory_pinned(gpu):
    def step(count):
        store.release_unused_memory()
        before = registered_bytes()
        parcels = [offload_payload(store, MiB) for _ in range(count)]
        for parcel in parcels:
            parcel.transfer.synchronize()
            parcel.release()
        return registered_bytes() > before

    with Store(gpu, host_bytes=8 * MiB) as store:
        store._route._arena._slab_bytes = MiB
        pinning = [number for number in range(60) if step(1 if number % 10 else 8)]
        assert pinning == [0, 10]
        for _ in range(20):
            step(1)
        assert registered_bytes() < 4 * MiB
