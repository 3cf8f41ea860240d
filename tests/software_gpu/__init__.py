"""torch's CUDA build, run with no GPU, and a checker for missing waits. See docs/testing.md."""

from tests.software_gpu.controls import (
    IS_PRESENT,
    card_of,
    host_waits,
    lagging,
    mig_slice,
    pinned_bytes,
    pinning_at_most,
    take_races,
)

__all__ = [
    "IS_PRESENT",
    "card_of",
    "host_waits",
    "lagging",
    "mig_slice",
    "pinned_bytes",
    "pinning_at_most",
    "take_races",
]
