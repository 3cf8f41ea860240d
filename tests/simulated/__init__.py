"""A simulated accelerator, on which the production code runs unchanged with real bytes."""

from tests.simulated.accelerator import SimulatedAccelerator
from tests.simulated.checker import RaceError

__all__ = ["RaceError", "SimulatedAccelerator"]
