import pytest

from recomputed._native import build


@pytest.fixture(autouse=True)
def _needs_the_native_path(stalls_ignored):
    if build.load() is None:
        pytest.skip("RECOMPUTED_NATIVE=0")
