import sys

import pytest

from recomputed import _compat
from tests.managed import loops


@pytest.fixture
def starved():
    if sys.platform != "linux":
        pytest.skip("maps a file over a tensor's memory")
    with loops.starving():
        yield


@pytest.fixture
def path(path):
    if path == "python" and _compat.swap_memory is None:
        pytest.skip("this torch needs the native path for manage()")
    return path
