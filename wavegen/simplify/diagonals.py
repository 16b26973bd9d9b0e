"""A write of only a tile's diagonal, as one element for each row and not a guarded store for every element.

No value can be reduced along a twin of a grid dim, so a kernel says this by its positions:
`at={M: wg.where(wg.index(M) == wg.index(Twin), wg.index(M), -1)}`.
"""

from __future__ import annotations

from wavegen.ir import Node, Tile, Value, f32, i32
from wavegen.ir.attributes import ATOMIC, DIM

from .positions import Positions


def _indexed(value: Value) -> str | None:
    """The dim whose plain index this is."""
    while (node := value.made_by("cast", "broadcast")) and value.dtype.kind == "int" and not value.dtype.is_narrow:
        (value,) = node.inputs
    return index[DIM] if (index := value.made_by("index")) and value.dims else None


def _crossing(position: Value, twins: dict[str, str]) -> tuple[Value, str, str] | None:
    """The position on the diagonal, its dim, and the other one. Off the diagonal it must be outside every tensor."""
    if not (choice := position.made_by("select")) or not (test := choice.inputs[0].made_by("eq")):
        return None
    _, place, elsewhere = choice.inputs
    row, compared = _indexed(place), set(map(_indexed, test.inputs))
    column = next(iter(compared - {row}), None)
    if not (row and column and row in compared and (elsewhere.constant or 0) < 0 and place.dims == (row,)):
        return None
    return (place, row, column) if twins.get(row, row) == twins.get(column, column) else None


def on_diagonal(positions: Positions, write: Node, guarded: set[str]) -> tuple[Value, list[Value]] | None:
    """A traced write's tile without its columns, and its traced coordinates. Conditions vary along `guarded`."""
    builder, job, (value, *coordinates) = positions.builder, positions.job, write.inputs
    for axis, position in enumerate(coordinates if value.dtype == f32 and ATOMIC not in write else ()):
        if not (found := _crossing(position, dict(job.traced.twins))):
            continue
        place, row, column = found
        others = [*coordinates[:axis], place, *coordinates[axis + 1 :]]
        if column not in guarded and not any(column in each.dims for each in others):
            iotas = (builder.emit("iota", [], job.shaped(Tile(i32, (dim,))), dim=dim) for dim in (row, column))
            alone = builder.select(builder.apply("eq", *iotas), positions[value], -0.0)  # which changes no sum
            return positions.reduce("add", alone, column, []), others
    return None
