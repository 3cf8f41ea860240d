import contextlib
import gc
import math
import os
import signal

import pytest
import torch

from recomputed._native import build
from recomputed._plan import pattern
from recomputed._plan.side_stream import SideStreamTrial
from recomputed._step.hooks import current_block
from recomputed._step.runtime import Runtime
from tests import gpu_suite, software_gpu, support

#: Sweeps and long runs in processes of their own. Each is the start of a test's id.
EXHAUSTIVE = (
    "tests/hazards/test_long_graphs.py",
    "tests/hazards/test_operators.py",
    "tests/integrations/test_examples.py",
    "tests/managed/test_total.py",
    "tests/scheduler/test_faults.py::test_ctrl_c_at_every_call_site",
    "tests/scheduler/test_processes.py",
    "tests/test_benchmarks.py",
    "tests/test_demo.py::test_it_runs_without_numpy_or_any_extra",
)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slow sweeps, as .ci/run does")
    parser.addoption("--device", default="cpu", help="where the correctness tests run: cpu, cuda or cuda:N")
    parser.addoption(
        "--gpu-suite",
        choices=["short", "all"],
        help="run only the tests that use the device (default with --device cuda: short)",
    )


def _is_on_gpu(config):
    return torch.device(config.getoption("--device")).type == "cuda"


def _gpu_suite(config):
    return config.getoption("--gpu-suite") or ("short" if _is_on_gpu(config) else None)


def pytest_configure(config):
    Runtime.checks_invariants = True
    if _is_on_gpu(config):
        if not torch.cuda.is_available():
            raise pytest.UsageError("--device cuda was given, but torch finds no GPU. `.ci/cuda` needs none.")
        if not software_gpu.IS_PRESENT:  # Its matmuls repeat themselves with the usual, smaller workspace.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        for line in gpu_suite.WARNINGS:
            config.addinivalue_line("filterwarnings", line)
    # Now, so that no test sees its line of progress.
    with contextlib.suppress(build.BuildError):  # The tests that need the engine then say why.
        build.load()


def pytest_generate_tests(metafunc):
    # The software GPU's kernels repeat themselves, whichever kind is asked for.
    if _gpu_suite(metafunc.config) and not software_gpu.IS_PRESENT:
        metafunc.parametrize("_kernels", gpu_suite.KERNELS, indirect=True)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.nodeid.startswith("tests/cuda/"):
            item.add_marker("cuda")
    if suite := _gpu_suite(config):
        ranks = {item: gpu_suite.rank(item, suite == "all") for item in items}
        config.hook.pytest_deselected(items=[item for item in items if ranks[item] is None])
        items[:] = sorted((item for item in items if ranks[item] is not None), key=ranks.get)
    for item in items:
        if item.get_closest_marker("cuda") and not _is_on_gpu(config):
            item.add_marker(pytest.mark.skip(reason="needs --device cuda"))
        elif item.nodeid.startswith(EXHAUSTIVE) and not config.getoption("--exhaustive"):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
        elif item.get_closest_marker("software_gpu") and not software_gpu.IS_PRESENT:
            item.add_marker(pytest.mark.skip(reason="needs the software GPU"))
        elif software_gpu.IS_PRESENT and _is_on_gpu(config) and (what := gpu_suite.lacking(item)):
            item.add_marker(pytest.mark.skip(reason=f"the software GPU has no {what}"))


def pytest_collection_finish():
    """Each full collection would otherwise walk all that has been imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _kernels(request, monkeypatch):
    kernels = getattr(request, "param", None)
    if kernels == "default" and _is_on_gpu(request.config):
        monkeypatch.setattr(support, "TOLERANCE", 1e-2)
    if kernels == "deterministic":
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)


@pytest.fixture
def device(request, monkeypatch):
    if _is_on_gpu(request.config) and not request.node.get_closest_marker("cuda"):
        # Its trial goes by the clock.
        monkeypatch.setattr(SideStreamTrial, "wants_it", lambda _: True)
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def stalls_ignored(monkeypatch):
    """A wait for a busy disk can bring a new plan."""
    monkeypatch.setattr(pattern, "_STALL_SHARE", math.inf)


@pytest.fixture
def first_drops_unchecked():
    with support.first_drops_unchecked():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_block_left_open():
    yield
    assert current_block() is None


@pytest.fixture(autouse=True)
def _no_race():
    yield
    assert software_gpu.take_races() == []


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_raises():
    """A shell starts a background job with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
