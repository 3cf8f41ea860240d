"""The forecast against what torch's allocator reserves. The benchmark of that name has more families."""

import pytest

from tests.cuda.card import has_side_stream

transformers = pytest.importorskip("transformers")

from examples.benchmarks import forecast  # noqa: E402


@pytest.mark.software_gpu
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_its_memory_is_within_a_twentieth(monkeypatch):
    if not has_side_stream():
        pytest.skip("the forecast is for the default allocator")
    monkeypatch.setattr(forecast, "TOKENS", 64)
    config = transformers.AutoConfig.for_model("phi3", **forecast.FAMILIES["phi3"] | {"num_hidden_layers": 2})
    found = forecast.forecast(config, None)
    for way in ("plain", "checkpointed"):
        assert found[f"{way}_bytes"] == pytest.approx(forecast.reserved_bytes(config, None, way), rel=0.05)
