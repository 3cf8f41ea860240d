"""Whole models on the simulated accelerator: exact, within the budget, and with no unordered access."""

from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from recomputed._memory.streams import Streams
from tests.simulated import RaceError
from tests.streams.runs import BACKWARDS, MODELS, POLICIES, STREAMS, TIERS, Run

RUNS = st.builds(
    Run,
    share=st.floats(0.4, 1.1),
    tier=st.sampled_from(list(TIERS)),
    policy=st.sampled_from(list(POLICIES)),
    side_stream=st.sampled_from([True, True, False]),
    backward=st.sampled_from(BACKWARDS),
    stream=st.sampled_from(STREAMS),
    progress=st.sampled_from([0, 0.3, 1]),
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
    assert report.replays_ahead and report.reloads_ahead


@pytest.mark.parametrize("stream", STREAMS)
def test_each_use_of_streams(stream):
    report = Run(share=0.4, tier="host", policy="mixed", stream=stream).check()
    assert report.replays_ahead and report.reloads_ahead


def test_the_host_tier_overflows_to_disk_and_stays_within_its_limit():
    def check(device, report):
        assert report.disk_written_bytes > 0
        assert 0 < device.pinned_bytes == report.pinned_bytes <= TIERS["host and disk"]["host"]

    Run(share=0.3, tier="host and disk", policy="offload").check(check)


@pytest.mark.parametrize("wait", ["wait_for", "_hold_side_back"])
def test_a_whole_run_notices_a_missing_wait(wait):
    with mock.patch.object(Streams, wait, lambda *_: None), pytest.raises(RaceError):
        Run(policy="mixed").check()
