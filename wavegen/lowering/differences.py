"""Differences of positions, such as `index(N) - index(M)`.

A thread's positions along a dim are one number plus constants. So are their differences, of which many are then seen
to be equal, as is all that is computed from them: an MMA's 64 scores of a thread have 34 distances.
"""

from __future__ import annotations

from functools import reduce

from wavegen.ir import Value
from wavegen.ir.attributes import INDEX

from .machine import MachineBuilder

_DEEPEST = 8  # of the ops between a position and the constants in it


def _summands(machine: MachineBuilder, vector: Value, index: int, depth: int = _DEEPEST) -> list[Value]:
    """Scalars that add up to one element."""
    node = vector.made_by("add", "extract", "build", "splat") if depth else None
    if node is None or (node.op == "add" and vector.length == 1):
        return [machine.extract(vector, index)]
    if node.op == "add":
        return [part for side in node.inputs for part in _summands(machine, side, index, depth - 1)]
    source = node.inputs[index if node.op == "build" else 0]
    return _summands(machine, source, node.get(INDEX, 0), depth - 1)


def subtract_positions(machine: MachineBuilder, a: Value, b: Value) -> Value | None:
    """`a - b`, if each is one number plus constants. Sums wrap, so their order cannot matter."""
    if a.dtype.kind != "int" or a.length == 1:
        return None
    starts, offsets = [], []
    for vector in (a, b):
        sums = [_summands(machine, vector, index) for index in range(vector.length)]
        unknown = {tuple(part for part in parts if part.constant is None) for parts in sums}
        if len(unknown) > 1 or not (parts := unknown.pop()):
            return None
        starts.append(reduce(machine.add, parts))
        offsets.append([sum(part.constant or 0 for part in parts) for parts in sums])
    if not any(map(any, offsets)):
        return None
    start = machine.sub(*starts)
    return machine.build([machine.add(start, left - right) for left, right in zip(*offsets)])
