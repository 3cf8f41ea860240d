"""Whole models on CUDA: exact, within the budget, and with no unordered access."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from offload.cuda import CudaStream
from tests.cuda.card import has_side_stream, registered_bytes
from tests.cuda.runs import BACKWARDS, MODELS, POLICIES, STREAMS, TIERS, Run

RUNS = st.builds(
    Run,
    share=st.floats(0.4, 1.1),
    tier=st.sampled_from(list(TIERS)),
    policy=st.sampled_from(list(POLICIES)),
    side_stream=st.sampled_from([True, True, False]),
    backward=st.sampled_from(BACKWARDS),
    stream=st.sampled_from(STREAMS),
    lag_percent=st.sampled_from([100, 70, 0]),
    seed=st.integers(0, 1000),
    model=st.sampled_from(list(MODELS)),
)


@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(RUNS)
def test_any_run(run):
    run.check()


@pytest.mark.parametrize("model", MODELS)
def test_each_model_with_replays_and_both_tiers(model):
    report = Run(model, 0.4, "host and disk", "mixed").check()
    assert report.recomputed_bytes and report.offloaded_bytes


@pytest.mark.parametrize("backward", BACKWARDS)
def test_each_kind_of_backward(backward):
    report = Run(share=0.4, tier="host", policy="mixed", backward=backward).check()
    assert report.reloads_ahead and (report.replays_ahead or not has_side_stream())


@pytest.mark.parametrize("stream", STREAMS)
def test_each_use_of_streams(stream):
    report = Run(share=0.4, tier="host", policy="mixed", stream=stream).check()
    assert report.reloads_ahead and bool(report.replays_ahead) == has_side_stream()


@pytest.mark.parametrize("side_stream", [True, False])
@pytest.mark.parametrize(
    ("model", "tier", "policy", "lag_percent"),
    [
        ("blocks", "none", "planner", 100),
        ("convnet", "none", "recompute", 50),
        ("regions", "none", "planner", 100),
        ("stack", "host", "offload", 100),
        ("decoder", "host", "planner", 50),
    ],
)
@pytest.mark.usefixtures("stalls_ignored")
def test_steps_that_repeat(model, tier, policy, lag_percent, side_stream):
    reports = []
    Run(model, 0.6, tier, policy, side_stream, lag_percent=lag_percent, steps=7).check(reports.append)
    assert any(report.recomputed_bytes + report.offloaded_bytes for report in reports)


@pytest.mark.software_gpu
def test_the_host_tier_overflows_to_disk_and_stays_within_its_limit():
    def check(report):
        assert report.disk_written_bytes > 0
        assert 0 < registered_bytes() == report.pinned_bytes <= TIERS["host and disk"]["host"]

    Run(share=0.3, tier="host and disk", policy="offload").check(check)


@pytest.mark.software_gpu
def test_a_whole_run_notices_missing_waits(monkeypatch):
    monkeypatch.setattr(CudaStream, "wait_on", lambda *_: None)
    with pytest.raises(AssertionError, match="it races"):
        Run(tier="host", policy="mixed").check()
