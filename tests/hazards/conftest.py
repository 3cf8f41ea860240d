import contextlib

import pytest

from tests.hazards.ways import Way


@pytest.fixture(autouse=True)
def _no_plan_goes_by_stalls(stalls_ignored):
    pass


@pytest.fixture(params=["recompute", "offload", "planner"])
def way(request, device):
    if request.param == "recompute":
        request.getfixturevalue("first_drops_unchecked")
    with contextlib.closing(Way(request.param, device)) as way:
        yield way
