import contextlib

import pytest

from tests.support import offloading, recomputing, scheduler_with

_CONTEXTS = {"alone": None, "roomy": scheduler_with, "recomputing": recomputing, "offloading": offloading}


@contextlib.contextmanager
def _made(name):
    if _CONTEXTS[name] is None:
        yield contextlib.nullcontext()
    else:
        with contextlib.closing(_CONTEXTS[name]()) as scheduler:
            yield scheduler


@pytest.fixture(params=_CONTEXTS)
def context(request):
    """No scheduler, and one that keeps, drops or offloads all that it can."""
    with _made(request.param) as context:
        yield context


@pytest.fixture(params=["alone", "recomputing"])
def replaying(request):
    """The two contexts in which a region around opaque code is sure to replay."""
    with _made(request.param) as context:
        yield context
