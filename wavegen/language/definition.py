"""A kernel as far as its traces. That is all its torch ops need to know of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from wavegen.ir import Error, Value
from wavegen.ir.attributes import ATOMIC, DIM
from wavegen.ir.printer import print_graph
from wavegen.ir.source import Schedule, Traced
from wavegen.runtime.calling.arguments import Arguments
from wavegen.runtime.memo import Memo
from wavegen.simplify.atomics import added_once_along
from wavegen.targets import Target

from .batches import batch_dims
from .parameters import Parameters
from .tracing import trace_kernel

_REMEMBERED_TRACES = 256


class Definition(ABC):
    def __init__(self, function: Callable[..., Any], parameters: Parameters, schedule: Schedule) -> None:
        self._function, self._parameters, self._schedule = function, parameters, schedule
        self._traces: Memo[Traced] = Memo(_REMEMBERED_TRACES)
        self._distinct_traces: Memo[Traced] = Memo(_REMEMBERED_TRACES)

    def __repr__(self) -> str:
        return f"<kernel {self._function.__name__}>"

    @abstractmethod
    def __call__(self, /, *args: Any, **keywords: Any) -> None: ...

    def _trace(self, arguments: Arguments, constants: dict[str, Any], batches: frozenset[str] = frozenset()) -> Traced:
        parameters = arguments.parameters
        snapshot = self._parameters.snapshots.current(constants)

        def trace() -> Traced:
            with self._parameters.snapshots.tracing(snapshot):
                traced = trace_kernel(self._function, parameters, constants, self._schedule, batches)
            # A change that leaves the graph as it was, or undoes another, compiles nothing.
            facts = [fact for fact in vars(traced).values() if fact is not traced.graph]
            return self._distinct_traces.get_or_make((print_graph(traced.graph), repr(facts)), lambda: traced)

        return self._traces.get_or_make((parameters, snapshot, batches), trace)

    def _trace_for(self, arguments: Arguments, constants: dict[str, Any], target: Target) -> Traced:
        """The trace to compile. Results do not depend on tiles, so it may give its products' batch dims a tile of 1."""
        traced = self._trace(arguments, constants)
        batches = batch_dims(traced, self._schedule, arguments.sizes)
        if target.serial:  # where a given tile does no harm
            batches &= set(self._schedule.open_dims)
        return self._with_units(traced, arguments, constants, batches)

    def _with_units(
        self, traced: Traced, arguments: Arguments, constants: dict[str, Any], dims: Iterable[str]
    ) -> Traced:
        """The same kernel, which takes these dims one position at a time too if it can."""
        contracted = {traced.leader(node[DIM]) for node in traced.graph.walk() if node.op == "mma"}
        # Without `dim=`, an MMA finds its dim by which ones its operands share.
        units = frozenset(dims) - traced.units - contracted.intersection(self._schedule.open_dims)
        partial_dims: dict[Value, set[str]] = {}
        for node in traced.graph.walk():
            if node.get(ATOMIC) == "add":  # each position would add again
                units -= added_once_along(traced, node, partial_dims)
        if units:
            with suppress(Error):  # such a dim cannot be renamed or divided
                return self._trace(arguments, constants, traced.units | units)
        return traced
