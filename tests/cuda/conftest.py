import pytest
import torch

from tests.cuda.card import start_afresh


@pytest.fixture(autouse=True)
def _fresh_card(device):
    with torch.cuda.device(device):
        start_afresh()
        yield
        torch.cuda.set_stream(torch.cuda.default_stream())
