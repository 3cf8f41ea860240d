"""Each wait and held reference of the scheduler is needed: a scenario passes with it, and fails without."""

import ast
import contextlib
import pathlib
import re
import sys
from unittest import mock

import pytest
from recomputed._memory.table import Table
from recomputed._memory.values import Value

import recomputed
from offload import Transfer
from recomputed import _compat
from recomputed._memory.streams import Streams
from recomputed._step.caller import Caller
from tests.cuda.card import skip_without_side_stream
from tests.cuda.waits import moves, programs
from tests.software_gpu import take_races

pytestmark = [pytest.mark.software_gpu, pytest.mark.usefixtures("late", "stalls_ignored")]

# What is skipped, in which function, what it returns instead, and what then fails.
CALLS = [
    (Streams, "note_current", "_before", None, programs.made_on_a_stream_that_saves_nothing),
    (Streams, "note_current", "is_on_first_stream", None, programs.departs_to_another_stream),
    (Streams, "wait_for", "wait_for_fence", None, programs.replayed_ahead_natively),
    (Streams, "wait_for_side", "_leave_scopes", None, programs.departs_after_a_replay_ahead),
    (Streams, "wait_for", "retire_weight", None, programs.weight_updated_during_a_replay_ahead),
    (Streams, "note_current", "look", None, programs.made_by_opaque_code_on_another_stream),
    (Streams, "note_current", "end_forward", None, programs.handle_replayed_on_another_stream),
    (
        Streams,
        "note_current",
        "wait_for_side",
        None,
        programs.weight_updated_on_the_stream_that_called_backward,
    ),
    (Streams, "note_current", "_fill", None, programs.region_called_on_a_stream_that_it_leaves),
    (Streams, "join", "_offload_slice", None, programs.slice_packed_on_another_stream),
    (Streams, "join", "_original", None, programs.verified_on_another_stream),
    (Streams, "join", "suspect_writes", None, programs.suspected_on_another_stream),
    (Streams, "join", "run", None, programs.prefetched_on_another_stream),
    (Streams, "join", "unpack", None, programs.read_from_another_streams_pool),
    (Streams, "join", "_vacate", None, programs.read_from_another_streams_pool),
    (Streams, "join", "clear", None, moves.interrupted_on_another_stream),
    (Streams, "work_elsewhere", "_writes_to", [], programs.offloaded_from_another_stream),
    (Streams, "_hold_side_back", "on_side", None, programs.replayed_ahead_from_a_kept_value),
    (Streams, "_hold_side_back", "on_side", None, moves.side_block_reused_while_backward_reads_it),
    (Streams, "_hold_side_back", "forget", None, moves.side_block_read_before_a_step_on_another_stream),
    (Streams, "wait_for", "wait_until_readable", None, programs.replayed_ahead),
    (Streams, "wait_for", "supersede", None, programs.source_of_a_replay_overwritten_by_backward),
    (Streams, "wait_for", "free_held_back", None, moves.held_back_and_needed),
    (
        Streams,
        "wait_for_side",
        "_end_backward",
        None,
        programs.weight_updated_after_a_replay_that_was_not_needed,
    ),
    (Streams, "wait_for_side", "forget", None, moves.held_back_before_a_step_on_another_stream),
    (Streams, "wait_for_side", "clear", None, moves.interrupted_after_a_replay_ahead),
    (Streams, "has_passed", "reap", True, moves.held_back_and_reaped),
    (Streams, "everyone", "finish_offload", [], moves.offloaded_during_a_replay),
    (Streams, "everyone", "_cancel_transfer", [], moves.offload_cancelled_during_a_replay),
    (Table, "_hold_back", "_vacate", None, programs.source_of_a_replay_freed_with_its_graph),
    (Table, "_writes_to", "start_offload", [], moves.offloaded_after_a_replay_ahead),
    (Table, "wait_until_readable", "unpack", None, programs.replayed_ahead),
    (Table, "wait_until_readable", "read", None, programs.replayed_from_a_value_of_the_side_stream),
    (Table, "wait_until_readable", "read", None, programs.verified_from_a_value_of_the_side_stream),
    (Table, "wait_until_readable", "read", None, programs.verified_after_a_replay_ahead),
    (Transfer, "wait", "_finish", None, programs.reloaded),
    (Transfer, "cancel", "cancel", None, programs.source_of_an_offload_overwritten_by_backward),
    (Caller, "on_this_stream", "run_backward", contextlib.nullcontext, programs.awaited_on_another_stream),
    (_compat, "has_post_accumulate_hooks", "<genexpr>", False, programs.weight_updated_inside_backward),
]
# Without these nothing races, as `offload` holds the storage. It stays on the device, uncounted.
RELEASES = [
    (Transfer, "wait", "_finish", None, moves.offloaded_during_a_replay),
    (Transfer, "cancel", "clear", None, moves.interrupted_during_an_offload),
]
# What a value remembers of the side stream, and the function that notes it.
MARKS = [
    ("written_by", "hold_replayed", programs.replayed_ahead),
    ("written_by", "finish_reload", moves.reloaded_during_a_replay),
    ("read_by", "read", programs.source_of_a_replay_freed_with_its_graph),
]
SCENARIOS = [*dict.fromkeys(row[-1] for row in CALLS + RELEASES + MARKS), moves.waited_for_half_a_replay]


@pytest.fixture(autouse=True)
def _side_stream():
    skip_without_side_stream()


def name_of(argument):
    return getattr(argument, "__name__", str(argument))


def skipping(owner, name, caller, result):
    original = getattr(owner, name)

    def replacement(*args):
        return result if sys._getframe(1).f_code.co_name == caller else original(*args)

    return mock.patch.object(owner, name, replacement)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=name_of)
def test_the_scenario_passes(scenario):
    scenario()


@pytest.mark.parametrize(("owner", "name", "caller", "result", "scenario"), CALLS, ids=name_of)
def test_it_races_without_the_call(owner, name, caller, result, scenario):
    with skipping(owner, name, caller, result):
        scenario()
    assert take_races()


@pytest.mark.parametrize(("owner", "name", "caller", "result", "scenario"), RELEASES, ids=name_of)
def test_memory_stays_taken_without_the_call(owner, name, caller, result, scenario):
    with skipping(owner, name, caller, result), pytest.raises(AssertionError, match="still on the device"):
        scenario()


@pytest.mark.parametrize(("name", "caller", "scenario"), MARKS, ids=name_of)
def test_it_races_without_the_mark(name, caller, scenario):
    def set_attribute(value, attribute, content):
        if (attribute, sys._getframe(1).f_code.co_name) != (name, caller):
            object.__setattr__(value, attribute, content)

    with mock.patch.object(Value, "__setattr__", set_attribute):
        scenario()
    assert take_races()


def test_it_races_if_an_open_fence_counts_as_passed():
    def mark_passed(streams, fence):
        streams._passed = fence.number

    with mock.patch.object(Streams, "_mark_passed", mark_passed):
        moves.waited_for_half_a_replay()
    assert take_races()


def test_no_wait_in_the_source_is_left_out():
    wait = re.compile(r"(streams\.(join|wait_for\w*|note_current)|transfer\.(wait|cancel)|\.wait_until_\w+)$")
    found = {
        (call.func.attr, function.name)
        for path in pathlib.Path(recomputed.__file__).parent.rglob("*.py")
        if "_estimate" not in path.parts  # Its transfers only time the link, and their bytes are never read.
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for call in ast.walk(function)
        if isinstance(call, ast.Call) and wait.search(ast.unparse(call.func))
    }
    assert len(found) > 15
    assert found - {(name, caller) for _, name, caller, _, _ in CALLS + RELEASES} == set()
