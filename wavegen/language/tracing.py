"""Runs a kernel's Python once, and records its graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wavegen.ir import Error, Graph, Location, Tile, boolean, i32, i64
from wavegen.ir.attributes import TENSOR
from wavegen.ir.divided import undivided
from wavegen.ir.rewrite import remove_dead_code
from wavegen.ir.source import Parameter, Schedule, Traced
from wavegen.ops.atomic import is_nothing
from wavegen.ops.context import ACTIVE, Trace
from wavegen.ops.expression import Expression
from wavegen.ops.memory import Memory
from wavegen.ops.promotion import Operand

from .dim_rules import check_dims, find_twins


def trace_kernel(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    constants: Mapping[str, object],
    schedule: Schedule,
    batches: frozenset[str] = frozenset(),
) -> Traced:
    """`parameters` are the positional ones, with this call's dtypes; a tensor without a dtype was passed as None.

    The dims in `batches` are traced with a tile of 1, whatever the schedule says.
    """
    grid, loops = tuple(dict(schedule.grid)), tuple(dict(schedule.loop))
    units = batches | frozenset(dim for dim, tile in (*schedule.grid, *schedule.loop) if tile == 1)
    trace = Trace(grid, loops, units)
    trace.open_blocks.append(trace.builder.block)
    location = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
    token = ACTIVE.set(trace)
    try:
        trace.builder.location = location
        returned = function(*[stand_in(trace, parameter) for parameter in parameters], **constants)
    finally:
        ACTIVE.reset(token)
    if not is_nothing(returned):
        raise Error("a kernel returns nothing; store its result with wg.write", location)

    graph = Graph(function.__name__, "traced", trace.builder.block)
    tensors = {each.name: each for each in parameters if each.kind == "memory" and each.dtype is not None}
    sized = {dim for each in parameters if each.kind == "size" or each.name in tensors for dim in each.dims}
    for dim in (*grid, *loops, *map(undivided, sized)):
        if dim not in sized:
            raise Error(f"nothing gives {dim} a size; put it in a wg.Memory, or add a wg.Size[{dim}]", location)
    twins = find_twins(graph, sized, {*grid, *loops})
    held = {dim for node in graph.walk() for value in node.results for dim in value.dims}
    whole = {name for dim in held if undivided(dim) not in (*grid, *loops) for name in (dim, undivided(dim))}
    traced = Traced(
        graph,
        tensors,
        frozenset(node[TENSOR] for node in graph.walk() if node.op == "write"),
        grid,
        loops,
        units,
        tuple(sorted(whole & sized)),
        twins,
    )
    check_dims(traced, sized)
    remove_dead_code(graph.body)  # so that what nothing uses has no say in the tiles
    return traced


def stand_in(trace: Trace, parameter: Parameter) -> Memory | Expression | None:
    builder = trace.builder
    if parameter.kind == "size":
        value = builder.emit("size", [], Tile(i64), dim=parameter.dims[0])
    elif parameter.dtype is None:
        return None
    elif parameter.kind == "memory":
        return Memory(parameter)
    elif parameter.dtype == boolean:
        value = builder.apply("ne", builder.emit("argument", [], Tile(i32), name=parameter.name), 0)
    else:
        value = builder.emit("argument", [], Tile(parameter.dtype), name=parameter.name)
    return Expression(Operand(value, weak=True))
