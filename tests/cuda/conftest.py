import pytest
import torch

from tests import software_gpu
from tests.cuda.card import start_afresh


@pytest.fixture(autouse=True)
def _fresh_card(device):
    with torch.cuda.device(device):
        start_afresh()
        yield
        torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.fixture
def late():
    """No work is known to be over until the host waits for it, so every missing wait shows."""
    with software_gpu.lagging():
        yield
