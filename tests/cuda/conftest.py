import pytest
import torch

from offload import cuda
from offload.rate import Rate
from tests import software_gpu
from tests.cuda.card import start_afresh


@pytest.fixture(autouse=True)
def _fresh_card(device):
    with torch.cuda.device(device):
        start_afresh()
        yield
        torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.fixture
def timeless(monkeypatch, stalls_ignored):
    """Nothing that a step decides depends on the clock, so a whole loop goes the same way each time."""
    monkeypatch.setattr(cuda._CudaStopwatch, "seconds", lambda _: None)
    monkeypatch.setattr(Rate, "add", lambda *_: None)


@pytest.fixture
def late():
    """No work is known to be over until the host waits for it, so every missing wait shows."""
    with software_gpu.lagging():
        yield
