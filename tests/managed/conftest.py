import sys

import pytest

from tests.managed import loops


@pytest.fixture
def starved():
    if sys.platform != "linux":
        pytest.skip("maps a file over a tensor's memory")
    with loops.starving():
        yield
