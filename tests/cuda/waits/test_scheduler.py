"""Each wait and held reference of the scheduler is needed: a scenario passes with it, and fails without."""

import contextlib
import pathlib
import re
import sys
from unittest import mock

import pytest

import recomputed
from offload import Transfer
from recomputed._memory.streams import Streams
from recomputed._step.caller import Caller
from tests.cuda.card import skip_without_side_stream
from tests.cuda.waits import moves, programs
from tests.software_gpu import take_races

pytestmark = [pytest.mark.software_gpu, pytest.mark.usefixtures("late", "stalls_ignored")]

# The hazard that the engine names for a wait, and what fails without that wait.
WAITS = [
    ("an op runs on a stream that saves nothing", programs.made_on_a_stream_that_saves_nothing),
    ("opaque code has run on a stream that no op has", programs.made_by_opaque_code_on_another_stream),
    ("a handle is replayed on a stream that no op has run on", programs.handle_replayed_on_another_stream),
    (
        "backward was called on a stream that no op has run on",
        programs.weight_updated_on_the_stream_that_called_backward,
    ),
    (
        "a region's input is copied on a stream that no op has run on",
        programs.region_called_on_a_stream_that_it_leaves,
    ),
    ("a slice is packed on another stream than wrote it", programs.slice_packed_on_another_stream),
    ("a weight is compared on another stream than wrote it", programs.swapped_on_another_stream),
    ("a value is checked on another stream than wrote it", programs.verified_on_another_stream),
    ("a source is written on another stream than takes its checksum", programs.suspected_on_another_stream),
    ("a source's checksum is taken on another stream than wrote it", programs.suspected_after_an_update),
    ("a replay reads what another stream wrote", programs.prefetched_on_another_stream),
    ("backward reads what another stream wrote", programs.read_from_another_streams_pool),
    ("a block is freed that another stream has used", programs.read_from_another_streams_pool),
    ("all is freed while another stream may be using it", moves.interrupted_on_another_stream),
    ("the program is about to write a weight", programs.weight_updated_during_a_replay_ahead),
    (
        "the program is about to write what a replay reads",
        programs.source_of_a_replay_overwritten_by_backward,
    ),
    ("a result of the side stream is read", programs.replayed_ahead),
    ("a result of the side stream is read", programs.replayed_from_a_value_of_the_side_stream),
    ("a result of the side stream is read", programs.verified_from_a_value_of_the_side_stream),
    ("a result of the side stream is read", programs.verified_after_a_replay_ahead),
    ("a result of the side stream is read", moves.reloaded_during_a_replay),
    ("a block is freed that the side stream reads", moves.held_back_and_needed),
    (
        "the optimizer may write what a replay reads",
        programs.weight_updated_after_a_replay_that_was_not_needed,
    ),
    (
        "blocks go back to the pools of streams that are forgotten",
        moves.held_back_before_a_step_on_another_stream,
    ),
    ("all is freed while a replay may be running", moves.interrupted_after_a_replay_ahead),
]
# What is skipped, in which function, what it returns instead, and what then fails.
CALLS = [
    (Streams, "events_before_copy", None, [], programs.offloaded_from_another_stream),
    (Streams, "events_before_copy", None, [], moves.offloaded_after_a_replay_ahead),
    (Streams, "_hold_side_back", "on_side", None, programs.replayed_ahead_from_a_kept_value),
    (Streams, "_hold_side_back", "on_side", None, moves.side_block_reused_while_backward_reads_it),
    (Streams, "_hold_side_back", "forget", None, moves.side_block_read_before_a_step_on_another_stream),
    (Streams, "everyone", "finish_offload", [], moves.offloaded_during_a_replay),
    (Streams, "everyone", "cancel", [], moves.offload_cancelled_during_a_replay),
    (Transfer, "wait", "_finish", None, programs.reloaded),
    (Transfer, "cancel", "cancel", None, programs.source_of_an_offload_overwritten_by_backward),
    (Caller, "on_this_stream", "run_backward", contextlib.nullcontext, programs.awaited_on_another_stream),
]
# Without these nothing races, as `offload` holds the storage. It stays on the device, uncounted.
RELEASES = [
    (Transfer, "wait", "_finish", None, moves.offloaded_during_a_replay),
    (Transfer, "cancel", "cancel", None, moves.interrupted_during_an_offload),
]
# These lean on what the engine does by itself: it holds a storage back, or shuns the side stream.
OTHERS = [
    moves.held_back_and_reaped,
    programs.source_of_a_replay_freed_with_its_graph,
    programs.weight_updated_inside_backward,
]
SCENARIOS = [*dict.fromkeys(row[-1] for row in WAITS + CALLS + RELEASES), *OTHERS]


@pytest.fixture(autouse=True)
def _side_stream():
    skip_without_side_stream()


def name_of(argument):
    return getattr(argument, "__name__", str(argument))


def ignoring(hazard):
    def unless_ignored(method, result):
        return lambda streams, *args: result(streams) if args[-1] == hazard else method(streams, *args)

    return mock.patch.multiple(
        Streams,
        note_current=unless_ignored(Streams.note_current, lambda streams: len(streams._program)),
        join=unless_ignored(Streams.join, lambda streams: None),
        wait_for=unless_ignored(Streams.wait_for, lambda streams: streams._passed),
    )


def skipping(owner, name, caller, result):
    original = getattr(owner, name)

    def replacement(*args):
        return result if caller in (None, sys._getframe(1).f_code.co_name) else original(*args)

    return mock.patch.object(owner, name, replacement)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=name_of)
def test_the_scenario_passes(scenario):
    scenario()


@pytest.mark.parametrize(("hazard", "scenario"), WAITS, ids=name_of)
def test_it_races_without_the_wait(hazard, scenario):
    with ignoring(hazard):
        scenario()
    assert take_races()


@pytest.mark.parametrize(("owner", "name", "caller", "result", "scenario"), CALLS, ids=name_of)
def test_it_races_without_the_call(owner, name, caller, result, scenario):
    with skipping(owner, name, caller, result):
        scenario()
    assert take_races()


@pytest.mark.parametrize(("owner", "name", "caller", "result", "scenario"), RELEASES, ids=name_of)
def test_memory_stays_taken_without_the_call(owner, name, caller, result, scenario):
    with skipping(owner, name, caller, result), pytest.raises(AssertionError, match="still on the device"):
        scenario()


def test_no_wait_in_the_engine_is_left_out():
    wait = re.compile(r'\b(?:join|wait_for|wait_for_side|note_current)\([^";{]*"([^"]+)"\)')
    sources = pathlib.Path(recomputed.__file__).parent.glob("_native/engine/*.h")
    found = {hazard for path in sources for hazard in wait.findall(path.read_text())}
    assert found - {"a test"} == {hazard for hazard, _ in WAITS}
