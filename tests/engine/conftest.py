import pytest


@pytest.fixture(autouse=True)
def _no_plan_goes_by_stalls(stalls_ignored):
    pass
