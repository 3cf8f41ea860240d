import contextlib

import pytest

from recomputed._memory.verify import Verifier
from tests.hazards.ways import Way


@pytest.fixture(autouse=True)
def _on_both_paths(path):
    pass


@pytest.fixture(params=["recompute", "offload", "planner"])
def way(request, device, monkeypatch):
    if request.param == "recompute":
        # Replaying a result before its first drop is only a net, and would hide a wrong rule.
        monkeypatch.setattr(Verifier, "allows", lambda *args: True)
    with contextlib.closing(Way(request.param, device)) as way:
        yield way
