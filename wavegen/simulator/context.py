"""`simulate`: the block inside which calls on CPU tensors run a GPU target's program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from wavegen.ir import Error
from wavegen.targets import TARGETS, Target, find_target


@dataclass
class Simulation:
    target: Target
    multiprocessors: int = 4  # few, so that persistent kernels loop on small inputs
    counts: Counter[str] = field(default_factory=Counter)  # each call adds what its `run` returned


_active: ContextVar[Simulation | None] = ContextVar("simulation", default=None)


@contextmanager
def simulate(target: str | Target) -> Iterator[Simulation]:
    """Inside this block, kernels called on CPU tensors run as `target` would run them, with every access checked."""
    simulation = Simulation(find_target(target))
    if simulation.target.backend == "cpu":
        names = ", ".join(name for name, known in TARGETS.items() if known.backend != "cpu")
        raise Error(f"the simulator runs GPU targets ({names}); to run on the CPU, call the kernel without it")
    token = _active.set(simulation)
    try:
        yield simulation
    finally:
        _active.reset(token)


@contextmanager
def unsimulated() -> Iterator[None]:
    """For kernels that a call runs for its own sake, which must not enter the counts."""
    token = _active.set(None)
    try:
        yield
    finally:
        _active.reset(token)


active_simulation: Callable[[], Simulation | None] = _active.get
