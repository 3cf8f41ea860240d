"""Random programs under random budgets and policies, against plain autograd.

Set RECOMPUTED_EXAMPLES to run that many fresh examples instead of the few seeded ones.
"""

import collections
import contextlib
import dataclasses
import itertools
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recomputed import BudgetError, CheckpointPolicy
from tests.hazards import programs
from tests.hazards.programs import TENSOR_BYTES, N, Program
from tests.hazards.ways import flush_autograd_queue
from tests.scheduler.leftovers import assert_nothing_held
from tests.support import assert_identical, first_drops_unchecked, scheduler_with

EXAMPLES = int(os.environ.get("RECOMPUTED_EXAMPLES", 0))
ROOMY = 2**12

RECOMPUTE, OFFLOAD, SAVE = (
    CheckpointPolicy.PREFER_RECOMPUTE,
    CheckpointPolicy.PREFER_CPU_OFFLOAD,
    CheckpointPolicy.PREFER_SAVE,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:Error detected in:UserWarning", "ignore:Full backward hook is firing:UserWarning"
)


@dataclasses.dataclass(frozen=True)
class Setup:
    budget_tensors: int
    has_tier: bool
    #: The policy's answers, in a cycle that begins again with each step.
    answers: list
    side_stream: bool
    #: Whether each site's first replay is compared. That is only a net, and could hide a wrong recipe.
    verifies: bool

    def scheduler(self, policy):
        return scheduler_with(
            self.budget_tensors * TENSOR_BYTES,
            disk="16MiB" if self.has_tier else 0,
            policy=policy if self.answers else None,
            side_stream=self.side_stream,
        )


setups = st.builds(
    Setup,
    budget_tensors=st.sampled_from([ROOMY, ROOMY, 24, 16, 12, 8, 6, 4]),
    has_tier=st.sampled_from([True, False]),
    answers=st.sampled_from([[RECOMPUTE], [RECOMPUTE, OFFLOAD], []])
    | st.lists(st.sampled_from([OFFLOAD, RECOMPUTE, SAVE, None]), min_size=1, max_size=4),
    side_stream=st.booleans(),
    verifies=st.booleans(),
)


def programs_on(device):
    names = list(programs.INSTRUCTIONS if device.type == "cpu" else programs.ANYWHERE)
    distances = st.sampled_from([0, 0, 0, 1, 1, 2, 3])
    instruction = st.tuples(st.sampled_from(names), distances, distances, st.booleans())
    return st.builds(
        Program,
        instructions=st.lists(st.lists(instruction, max_size=8), max_size=8).map(
            lambda runs: [*itertools.chain(*runs)]
        ),
        holds_results=st.booleans(),
        backward_after_block=st.booleans(),
        backward_passes=st.sampled_from([1, 1, 2, 0]),
    )


def check(steps, setup, device):
    """`steps` are pairs of a program and a size. Return the reports of those that fitted."""
    reports, answers = [], None
    scheduler = setup.scheduler(lambda saved: next(answers))
    with (
        contextlib.closing(scheduler),
        contextlib.nullcontext() if setup.verifies else first_drops_unchecked(),
    ):
        for seed, (program, n) in enumerate(steps):
            answers = itertools.cycle(setup.answers)
            errors, tensors = programs.run(program, contextlib.nullcontext(), device, seed, n)
            try:
                actual_errors, actual_tensors = programs.run(program, scheduler, device, seed, n)
            except BudgetError:
                assert setup.budget_tensors < ROOMY
                flush_autograd_queue(device)
                continue
            assert actual_errors == errors
            assert_identical(actual_tensors, tensors)
            reports.append(scheduler.report())
            if errors:
                flush_autograd_queue(device)
            assert_nothing_held(scheduler)
    return reports


@st.composite
def runs_on(draw, device):
    """Steps that repeat until they have a plan, and then some with other sizes or another program."""
    program = draw(programs_on(device))
    at = draw(st.integers(0, len(program.instructions)))
    other = draw(programs_on(device))
    head, tail = program.instructions[:at], program.instructions[at:]
    changed = st.sampled_from(
        [
            program,
            dataclasses.replace(program, instructions=head + other.instructions[:2] + tail),
            dataclasses.replace(program, instructions=head + tail[1:]),
            dataclasses.replace(other, instructions=program.instructions),
            other,
        ]
    )
    sizes = st.sampled_from([N, N, 12, 15, 17, 24])
    settling = [(program, N)] * draw(st.sampled_from([3, 4, 4, 0]))
    return settling + draw(st.lists(st.tuples(changed, sizes), min_size=2, max_size=3))


def test_random_programs_match_plain_autograd(device):
    seen = collections.Counter()

    @settings(
        max_examples=EXAMPLES or 45,
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(steps=runs_on(device), setup=setups)
    def compare(steps, setup):
        reports = check(steps, setup, device)
        seen["examples"] += 1
        seen["steps"] += len(reports)
        seen["over budget"] += len(steps) - len(reports)
        seen["recomputed"] += sum(report.recomputed_bytes > 0 for report in reports)
        seen["offloaded"] += sum(report.offloaded_bytes > 0 for report in reports)
        seen["planned"] += sum(report.predicted_peak_bytes is not None for report in reports)

    compare()
    print(dict(sorted(seen.items())))
    assert min(seen["recomputed"], seen["offloaded"], seen["planned"]) > seen["steps"] / 20
