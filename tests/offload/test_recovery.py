"""A tier that has failed is out for as long as the fault lasts, and then comes back."""

import errno
import threading

import psutil
import pytest
import torch

from offload import OffloadError, Store, device_for
from offload.backoff import Backoff
from tests.offload.faults import failing, short
from tests.offload.payloads import KiB, MiB, assert_reloads, offload_payload

CAP = 64 * MiB
FAULTS = {
    "No space": lambda: failing("grow", errno.ENOSPC),
    "could not write": lambda: failing("write"),
    "could not read": lambda: failing("read"),
    "were transferred": lambda: short("write"),
}


def store_in(directory):
    return Store(device_for(torch.device("cpu")), disk_bytes=CAP, disk_dir=directory)


def fail(store, nbytes=64 * KiB):
    with pytest.raises(OffloadError):
        store.start_reload(offload_payload(store, nbytes)).wait()


def due_steps(backoff, failures):
    return [step for step, failed in enumerate(failures, 1) if backoff.is_due(has_failure=failed)]


@pytest.mark.parametrize("cause", FAULTS)
def test_the_disk_is_out_while_the_fault_lasts_and_then_recovers(tmp_path, cause):
    with store_in(tmp_path) as store:
        with FAULTS[cause]():
            fail(store)
            for _ in range(3):
                store.retry_failed_tiers()
                assert cause in store.failure
                assert store.capacity_bytes == 0 and not store.has_room(1)
        for _ in range(3):
            store.retry_failed_tiers()
            assert cause in store.failure
        store.retry_failed_tiers()
        assert (store.failure, store.capacity_bytes) == (None, CAP)
        assert_reloads(store, offload_payload(store, MiB))


def test_a_file_that_could_not_grow_gets_its_whole_cap_back_and_keeps_its_parcels(tmp_path):
    with store_in(tmp_path) as store:
        early = offload_payload(store, MiB, 1)
        for _ in range(2):
            with failing("grow", errno.ENOSPC):
                fail(store, 20 * MiB)
            assert store.has_room(MiB) and not store.has_room(20 * MiB)
            for _ in range(2):
                store.retry_failed_tiers()
            assert store.has_room(CAP - 2 * MiB) and not store.has_room(CAP - MiB)
        assert_reloads(store, offload_payload(store, 20 * MiB, 2), 2)
        assert_reloads(store, early, 1)


def test_a_directory_that_comes_back_is_used_and_the_trials_leave_nothing(tmp_path):
    def resources():
        return threading.active_count(), psutil.Process().num_fds()

    directory, before = tmp_path / "scratch", resources()
    directory.mkdir()
    with store_in(directory) as store:
        directory.rmdir()
        fail(store)
        store.retry_failed_tiers()
        assert "scratch" in store.failure
        directory.mkdir()
        for _ in range(2):
            store.retry_failed_tiers()
        assert store.disk_bytes_written == 0
        assert_reloads(store, offload_payload(store, KiB))
    assert resources() == before and not list(directory.iterdir())


def test_a_closed_store_stays_closed(tmp_path):
    with store_in(tmp_path) as store, failing("write"):
        fail(store)
    store.retry_failed_tiers()
    assert store.capacity_bytes == 0 and store.failure is not None


def test_the_wait_doubles_up_to_a_limit():
    assert due_steps(Backoff(), [True] * 130) == [1, 3, 7, 15, 31, 63, 95, 127]


def test_the_wait_starts_afresh_only_after_a_long_sound_run():
    backoff = Backoff()
    assert due_steps(backoff, [True] * 3 + [False] * 5 + [True] * 4) == [1, 3, 12]
    assert due_steps(backoff, [False] * 32 + [True]) == [33]
