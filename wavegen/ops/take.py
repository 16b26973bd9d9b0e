"""`at` on a value."""

from __future__ import annotations

from collections.abc import Mapping

from wavegen.ir import Value
from wavegen.ir.divided import undivided

from .context import axis_name, current, listed, refuse
from .expression import Expression, ValueLike, operand
from .groups import aligned
from .memory import At, integer_position
from .shape import renamed


def take(x: ValueLike, at: At) -> Expression:
    """The elements at other positions along whole dims. The positions' dims take their place; out of range gives 0."""
    trace, value = current(), operand(x).value
    if not isinstance(at, Mapping):
        raise refuse("`at` takes a dict from a value's dims to integer values, as in at={D: wg.index(D) ^ 1}")
    given = {axis_name(dim): integer_position(axis_name(dim), position) for dim, position in at.items()}
    tile = trace.tile(value.dtype, [*value.dims, *given])
    for dim in given:
        if dim not in tile.dims and undivided(dim) not in trace.units:
            raise refuse(f"`at` names {dim}, but the value has dims {listed(tile.dims)}")
    value, brought = trace.builder.broadcast(value, tile), set[str]()
    if trace.is_formula and len(given) > 1:
        dims = set(tile.dims) - given.keys() | {dim for positions in given.values() for dim in positions.dims}
        inputs = [value, *aligned(list(given.values()))]
        return Expression(trace.builder.emit("lookup", inputs, trace.tile(value.dtype, dims), dims=tuple(given)))
    apart: dict[str, str] = {}  # a dim that an earlier position brings in must not meet one that is still to be taken
    for dim, positions in given.items():
        apart |= {dim: f"{dim}'"} if undivided(dim) in brought and dim in tile.dims else {}
        brought.update(map(undivided, positions.dims))
    value = renamed(value, apart) if apart else value
    for dim, positions in given.items():
        value = take_along(value, apart.get(dim, dim), positions)
    return Expression(value)


def take_along(value: Value, dim: str, positions: Value) -> Value:
    trace = current()
    tile = trace.tile(value.dtype, {*value.dims} - {dim} | {*positions.dims})
    others = [name for name in tile.dims if undivided(name) != undivided(dim)]
    value = trace.builder.repeat(value, trace.tile(value.dtype, [*others, dim]))
    return trace.builder.emit("take", [value, trace.builder.repeat(positions, tile)], tile, dim=dim)
