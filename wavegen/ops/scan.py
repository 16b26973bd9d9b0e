"""Scans along a whole dim."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy

from wavegen.ir import Block, DType, Error, Tile, Value
from wavegen.ir.builder import Builder
from wavegen.ir.combiner import Combiner, State, replay
from wavegen.ir.divided import finest, relative_among, undivided
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.rewrite import has_effect

from .context import current, refuse
from .control import check_arity
from .expression import Expression, ValueLike, operand
from .groups import carried_over, reduced_axis, repeated, terms_on
from .promotion import Operand, common_dtype, convert, working_dtype
from .reduce import sum_dtype
from .shape import position

_LONGEST_COMBINER = 512  # ops; a thread's code holds about three copies for each of its elements
_IN_CHUNKS = "scan chunks of a whole dim and carry their last state through a loop"


def whole_dim(dim: sympy.Expr, what: str, otherwise: str, *values: Value) -> str:
    trace, (name, group) = current(), reduced_axis(dim, *values)
    if group:
        raise refuse(f"{what} works along a whole dim, and not within groups; give each group a dim of its own")
    if undivided(name) in (*trace.grid, *trace.loops):
        raise refuse(
            f"{what} needs a whole dim, but {undivided(name)} is split into tiles; leave it out of grid= and loop=, or"
            f" {otherwise}"
        )
    position(name)
    return name


def dims_along(dim: str, values: Sequence[Value]) -> set[str]:
    """Those that an op along a dim works on. The terms that mention it lend theirs."""
    terms = *current().terms_along(dim), *carried_over([dim])
    return set(finest([dim, *(name for value in (*values, *terms) for name in value.dims)]))


def node_along(op: str, inputs: Sequence[Value], types: Sequence[Tile], dim: str, **attrs: object) -> list[Value]:
    """Terms apply by name, so what those along the dim's relatives say of it becomes one more input."""
    trace, (first, *others) = current(), inputs
    builder, terms = trace.builder, carried_over([dim])
    first = builder.broadcast(first, trace.tile(first.dtype, {*first.dims, dim}))
    if terms:
        others, attrs = [*others, builder.all(terms)], attrs | {"masked": True}
    results = builder.node(op, [first, *others], types, dim=dim, **attrs).results
    trace.masked_reductions.update(dict.fromkeys(results, terms_on(dim)))
    return results


def _scan_node(op: str, inputs: Sequence[Value], count: int, dim: str, reverse: object, **attrs: object) -> list[Value]:
    if not isinstance(reverse, bool):
        raise refuse(f"`reverse` must be True or False when the kernel is traced, not {reverse!r}")
    dims, attrs = dims_along(dim, inputs), attrs | ({"reverse": True} if reverse else {})
    types = [current().tile(value.dtype, dims) for value in inputs[:count]]
    return node_along(op, [repeated(value, dims) for value in inputs], types, dim, **attrs)


def cumsum(
    x: ValueLike, *, dim: sympy.Expr | None = None, reverse: bool = False, decay: ValueLike | None = None
) -> Expression:
    """For each position of a whole dim, the sum of the valid elements up to it: f32 for floats, else i64.

    With `decay`, it is `y[i] = decay[i] * y[i - 1] + x[i]`. With `reverse`, it starts from the dim's end.
    """
    builder = current().builder
    if dim is None:
        raise refuse("name the dim to scan, as in wg.cumsum(x, dim=N)")
    operands = [operand(x)] if decay is None else [operand(x), operand(decay)]
    along = whole_dim(dim, "wg.cumsum", _IN_CHUNKS, *(each.value for each in operands))
    inputs = [convert(builder, each.value, sum_dtype(operands)) for each in operands]
    return Expression(*_scan_node("cumsum", inputs, 1, along, reverse))


def scan(combine: Callable[..., Any], *values: ValueLike, dim: sympy.Expr | None = None, reverse: bool = False) -> Any:
    """The inclusive scan of the valid elements by an associative `combine(*earlier, *later)`, which is traced.

    It gives a tuple for several values. With `reverse`, those nearer the dim's end are the earlier.
    """
    builder = current().builder
    if dim is None or not values or not callable(combine):
        raise refuse("give a function, the values and the dim to scan, as in wg.scan(wg.maximum, x, dim=N)")
    given = [operand(value).value for value in values]
    along = whole_dim(dim, "wg.scan", _IN_CHUNKS, *given)
    combiner, outside = _closed(_trace_combiner(combine, [value.dtype for value in given]), along)
    inputs = [convert(builder, value, working_dtype(value.dtype)) for value in given]
    results = _scan_node("scan", [*inputs, *outside], len(given), along, reverse, combiner=combiner)
    scanned = tuple(Expression(convert(builder, result, value.dtype)) for result, value in zip(results, given))
    return scanned if len(scanned) > 1 else scanned[0]


def _trace_combiner(combine: Callable[..., Any], dtypes: list[DType]) -> Block:
    """States travel in their working dtypes, and `combine` sees them in their own."""
    trace, count = current(), len(dtypes)
    builder = trace.builder
    check_arity(combine, 2 * count, f"`combine` must take {2 * count} values: {count} earlier, and then {count} later")
    with trace.scope([Tile(working_dtype(dtype)) for dtype in dtypes * 2]) as block:
        arguments = [convert(builder, value, dtype) for value, dtype in zip(block.arguments, dtypes * 2)]
        returned = combine(*map(Expression, arguments))
        returned = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        if len(returned) != count:
            raise refuse(f"wg.scan has {count} values, but `combine` returns {len(returned)}")
        for argument, result in zip(arguments, map(operand, returned)):
            dtype = argument.dtype
            if (common_dtype([Operand(argument), result]) if result.weak else result.value.dtype) != dtype:
                raise refuse(
                    f"`combine` must keep each value's dtype, but takes {dtype} and returns {result.value.dtype};"
                    " cast the value before the scan, or the result with .to"
                )
            block.results.append(convert(builder, convert(builder, result.value, dtype), working_dtype(dtype)))
    return block


def _closed(block: Block, dim: str) -> tuple[Combiner, list[Value]]:
    """The combiner, and the values that it takes from outside. What needs no state moves out of it."""
    for node in filter(has_effect, block.walk()):
        if node.op != "where":
            raise Error("`combine` cannot write, add to memory or print: how often it runs is not fixed", node.location)
    inside, nodes = set(block.arguments), []
    for node in block.nodes:
        if inside.isdisjoint(node.uses()):
            current().builder.block.nodes.append(node)
            continue
        if node.op not in POINTWISE and node.op != "repeat":
            raise Error("`combine` can only compute with its arguments element by element", node.location)
        nodes.append(node)
        inside.add(node.result)
    if len(nodes) > _LONGEST_COMBINER:
        raise refuse(f"`combine` has {len(nodes)} ops, and the limit is {_LONGEST_COMBINER}")
    used = dict.fromkeys([*(value for node in nodes for value in node.inputs), *block.results])
    outside = [value for value in used if value not in inside and value.constant is None]
    if any(relative_among(value.dims, dim) for value in outside):
        raise refuse(f"`combine` uses a value that varies along {dim}; pass that to wg.scan as one more value")

    def combine(builder: Builder, arguments: State) -> State:
        images = {value: builder.constant(value.constant, value.dtype) for value in used if value.constant is not None}
        return replay(builder, nodes, images | dict(zip([*block.arguments, *outside], arguments)), block.results)

    return Combiner.of([value.dtype for value in (*block.arguments, *outside)], combine), outside
