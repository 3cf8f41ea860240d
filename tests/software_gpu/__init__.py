"""torch's CUDA build, run with no GPU, and a checker for missing waits. See docs/testing.md."""

from tests.software_gpu.controls import IS_PRESENT, take_races

__all__ = ["IS_PRESENT", "take_races"]
