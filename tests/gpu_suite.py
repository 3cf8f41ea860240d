"""Which tests `--device cuda` runs, and in what order. Time on a GPU is short: the most telling go first."""

import re

#: After those that only a GPU can run. Each is a pattern for a test's id.
ORDER = [
    r"tests/engine/test_(steady_steps|surprises)\.py",
    r"tests/scheduler/test_cross_entropy\.py",
    r"tests/hazards/test_(state|mutation|layout|graph)\.py::.*planner",
    r"tests/integrations/test_compile\.py",
    r"tests/regions/test_scheduled\.py",
]
#: What the software GPU has no stand-in for, and the tests that need it.
LACKING = {
    "sparse tensors": r"sparse\]|test_a_kept_result_does_not_hold_its_own_node",
    "quantized tensors": r"test_a_quantized_tensor",
    "Triton": r"inductor",
    "kernels that ignore the CPU's flags": r"test_a_backend_flag_whose_scope_has_ended.*mkldnn",
}
#: Users run the default kernels. Only the deterministic ones allow a comparison bit for bit.
KERNELS = ["deterministic", "default"]
WARNINGS = [
    "ignore:Synchronization debug mode is a prototype",
    "ignore:TensorFloat32 tensor cores",
    "ignore:Attempting to run cuBLAS, but there was no current CUDA context",
]


def rank(item, everything):
    """Its place in the run, or `None` if it is left out."""
    if item.get_closest_marker("cuda"):
        return 0
    if "device" not in item.fixturenames:
        return None
    ranks = (rank for rank, pattern in enumerate(ORDER, 1) if re.match(pattern, item.nodeid))
    return next(ranks, len(ORDER) + 1 if everything else None)


def lacking(item):
    """What it needs that the software GPU lacks, if anything."""
    return next((what for what, pattern in LACKING.items() if re.search(pattern, item.nodeid)), None)
