"""The models that people fine-tune run in what checkpointing keeps, with no tier and no edit."""

import pytest

from examples.benchmarks.fine_tuning import WORKLOADS
from examples.benchmarks.methods import Plain, Scheduled

# bitsandbytes and Dynamo use deprecated parts of torch, and Dynamo reads `.grad` of its inputs.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:The .grad attribute"
)


@pytest.mark.parametrize("name", WORKLOADS)
def test_it_is_exact_in_the_inputs_of_its_blocks_and_what_one_block_saves(name):
    workload = WORKLOADS[name](tiny=True)
    workload.warm_up()
    budget = int(workload.saved_bytes() * (1 / len(workload.layers) + 0.15))
    digests = set()
    for method, steps in ((Plain(), 1), (Scheduled({"activations": budget}), 7)):
        with method.start(workload) as runner:
            for _ in range(steps):
                workload.timed(runner.step)
                digests.add(workload.gradient_digest())
            report = runner.report()
    assert len(digests) == 1 and report.recomputed_bytes
