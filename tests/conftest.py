import math
import os
import signal
import warnings

import pytest
import torch

from recomputed._memory import invariants
from recomputed._native import build
from recomputed._plan import pattern
from recomputed._step.hooks import current_block


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the correctness tests run: cpu, cuda or cuda:N")


def pytest_configure(config):
    invariants.enabled = True
    # Now, so that no test sees its line of progress. A failed build is a warning, and so an error.
    with warnings.catch_warnings(action="error"):
        build.load()
    device = torch.device(config.getoption("--device"))
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise pytest.UsageError("--device cuda was given, but torch finds no GPU")
        # Bit-for-bit comparisons need kernels that repeat themselves.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        config.addinivalue_line("filterwarnings", "ignore:.*deterministic:UserWarning")


def pytest_collection_modifyitems(config, items):
    """On a GPU, run the tests that use it. Without one, skip those that need it."""
    if torch.device(config.getoption("--device")).type == "cuda":
        on_gpu = {item for item in items if "device" in item.fixturenames or item.get_closest_marker("cuda")}
        config.hook.pytest_deselected(items=[item for item in items if item not in on_gpu])
        items[:] = [item for item in items if item in on_gpu]
        return
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))


@pytest.fixture
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture
def stalls_ignored(monkeypatch):
    """A wait for a busy disk can bring a new plan, whose first step goes through Python."""
    monkeypatch.setattr(pattern, "_STALL_SHARE", math.inf)


@pytest.fixture(params=["native", "python"])
def path(request, monkeypatch, stalls_ignored):
    """The way that steps go once they repeat."""
    if request.param == "python":
        monkeypatch.setenv("RECOMPUTED_NATIVE", "0")
    elif build.load() is None:
        pytest.skip("RECOMPUTED_NATIVE=0")
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_block_left_open():
    yield
    assert current_block() is None


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_raises():
    """A shell starts a background job with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
