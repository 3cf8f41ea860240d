import contextlib

import pytest

from recomputed._ledger.verify import Verifier
from tests.hazards.ways import Way


@pytest.fixture(params=["recompute", "offload", "planner"])
def way(request, device, monkeypatch):
    if request.param == "recompute":
        # Comparing a site's first replay is only a net, and is skipped when there is no room for it.
        monkeypatch.setattr(Verifier, "allows", lambda *args: True)
    with contextlib.closing(Way(request.param, device)) as way:
        yield way
