"""Runs machine graphs lane by lane, and reports what would be undefined on the hardware."""

from .context import Simulation, active_simulation, simulate
from .errors import SimulationError
from .launch import run

__all__ = ["Simulation", "SimulationError", "active_simulation", "run", "simulate"]
