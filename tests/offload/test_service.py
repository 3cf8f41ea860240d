import asyncio
import sys
import threading

import pytest

from offload import service


async def current_thread():
    return threading.current_thread()


@pytest.fixture(autouse=True)
def fresh_service(monkeypatch):
    """Another test's lease may be waiting for the cycle collector."""
    monkeypatch.setattr(service, "_current", None)


def test_leases_share_one_thread_that_ends_with_the_last():
    first, second = service.acquire(), service.acquire()
    thread = first.run_coroutine(current_thread()).result()
    assert thread.daemon
    first.close()
    first.close()
    assert second.run_coroutine(current_thread()).result() is thread
    endless = second.run_coroutine(asyncio.Event().wait())
    second.close()
    assert endless.cancelled() and not thread.is_alive()
    with pytest.raises(RuntimeError, match="closed"):
        second.run_coroutine(current_thread())


def test_a_dropped_lease_is_released():
    lease = service.acquire()
    thread = lease.run_coroutine(current_thread()).result()
    del lease
    thread.join()


def test_a_coroutine_cannot_end_the_service():
    async def leave():
        sys.exit(1)

    lease = service.acquire()
    assert isinstance(lease.run_coroutine(leave()).exception(), SystemExit)
    assert lease.run_coroutine(current_thread()).result().is_alive()
    lease.close()


def test_a_loop_of_ones_own_is_not_the_disks_and_ends_with_its_lease():
    async def where():
        return threading.current_thread(), service.on_service_thread()

    lease = service.acquire_own_loop("own")
    thread, serves_disk = lease.run_coroutine(where()).result()
    lease.close()
    assert thread.name == "own" and not serves_disk and not thread.is_alive()
