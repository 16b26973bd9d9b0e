"""A take's range check, and its positions where they are known at compile time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from wavegen.ir import Node, Value, boolean, i32
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM, Attribute
from wavegen.job import Job

from .positions import Positions, unbroadcast

NOWHERE = -1
_LARGEST_TABLE = 1 << 16  # entries; no workgroup holds a larger tile in its registers
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "ult": lambda a, b: a.astype(np.uint64) < b.astype(np.uint64),
    "select": np.where,
    "cast": np.asarray,
    "broadcast": np.asarray,
}


@dataclass(frozen=True, eq=False)
class Table:
    """A tile of positions, with an axis for each of its dims. `NOWHERE` stands for one whose element is not used."""

    entries: np.ndarray

    def __hash__(self) -> int:
        return hash(self.entries.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and np.array_equal(self.entries, other.entries)

    def __str__(self) -> str:
        return f"({','.join(map(str, self.entries.flat[:4]))}{',..' * (self.entries.size > 4)})"


TABLE = Attribute[Table]("table")


def _evaluated(positions: Value, job: Job) -> np.ndarray | None:
    """At each valid place, if they are made of constants and of the indices of whole dims."""
    traced = job.traced
    if any(traced.leader(dim) in (*traced.grid, *traced.loops) for dim in positions.dims):
        return None
    sizes = [job.size(dim) or 0 for dim in positions.dims]
    if prod(sizes) > _LARGEST_TABLE:
        return None
    indices = dict(zip(positions.dims, np.indices(sizes, sparse=True)))

    def rule(value: Value, operands: list[np.ndarray | None]) -> np.ndarray | None:
        if value.node is None or value.dtype.is_float or any(operand is None for operand in operands):
            return None
        if value.node.op in _FUNCTIONS:
            found = _FUNCTIONS[value.node.op](*operands)
        else:
            found = indices.get(value.node[DIM]) if value.node.op == "index" else value.constant
        return (
            None
            if found is None
            else np.asarray(found).astype(bool if value.dtype == boolean else value.dtype.torch_name)
        )

    with np.errstate(all="ignore"):
        found = derive(positions, lambda value: node.inputs if (node := value.made_by(*_FUNCTIONS)) else [], rule)
    return None if found is None else np.broadcast_to(found, sizes)


def make_take(rewriter: Positions, node: Node) -> Value:
    builder, job, dim, (source, traced) = rewriter.builder, rewriter.job, node[DIM], node.inputs
    size, value, positions = job.size(dim) or 0, rewriter[source], rewriter[traced]
    inside = builder.apply("ult", positions, size)
    places, tile = builder.cast(builder.select(inside, positions, 0), i32), job.shaped(node.result.tile)
    if dim not in unbroadcast(value).dims:
        return builder.broadcast(builder.select(inside, unbroadcast(value), 0), tile)
    if (entries := _evaluated(traced, job)) is None:
        return builder.select(inside, builder.emit("take", [value, places], tile, dim=dim), 0)
    in_range, table = (entries >= 0) & (entries < size), np.full(places.tile.extents, NOWHERE)
    table[tuple(map(slice, entries.shape))] = np.where(in_range, entries, NOWHERE)
    if not in_range.any():
        return builder.constant(0, tile)
    taken = builder.emit("take", [value, places], tile, dim=dim, table=Table(table))
    return taken if in_range.all() else builder.select(inside, taken, 0)
