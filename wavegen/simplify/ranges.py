"""Loop ranges from conditions that are affine in the loop's index.

A term such as `index(N) <= index(M)` becomes a `Limit`: positions below (or from) a threshold are valid. The
threshold's least and greatest value over the tile say which steps to skip and which need no mask. All of it is
computed in i64, so that no length or offset overflows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from wavegen.ir import Tile, Value, boolean, i64
from wavegen.ir.analysis import backward_slice

from .linear import Linear, combine, linear, without_index
from .positions import Positions

_LARGEST_BOUNDED = 24  # values behind a leaf; the extremes of a larger one are found by a reduction


@dataclass(frozen=True)
class Limit:
    """Valid positions are those below the threshold if `upper`, else those from it on. All lie in [0, size]."""

    upper: bool
    threshold: Value
    least: Value
    greatest: Value


def _inequalities(term: Value) -> list[Linear] | None:
    """Expressions that are all at most 0 exactly where the term holds."""
    inverse = term.made_by("xor")
    negated = inverse is not None and inverse.inputs[1].constant is True
    node = (inverse.inputs[0] if inverse and negated else term).made_by("lt", "le", "eq")
    if node is None or node.inputs[0].dtype.kind != "int" or (negated and node.op == "eq"):
        return None
    difference = combine(linear(node.inputs[0]), linear(node.inputs[1]), -1)
    if node.op == "eq":
        return [difference, combine({}, difference, -1)]
    strict = (node.op == "lt") != negated
    return [combine({None: int(strict)}, difference, -1 if negated else 1)]


def find_limits(positions: Positions, term: Value, dim: str, varying: set[Value]) -> list[Limit] | None:
    """The limits that together equal a term, if there are such. `varying` holds what the loop defines."""
    forms = [without_index(expression, dim) for expression in _inequalities(term) or ()]
    if not forms or any(slope == 0 or not varying.isdisjoint(rest) for slope, rest in forms):
        return None
    return [_limit(positions, slope, rest, dim) for slope, rest in forms]


def _limit(positions: Positions, slope: int, rest: Linear, dim: str) -> Limit:
    builder, size = positions.builder, positions.size(dim)

    def threshold(offset: Value) -> Value:
        if slope > 0:
            position = builder.add(_floor_div(positions, builder.sub(0, offset), slope), 1)
        else:
            position = _floor_div(positions, builder.add(offset, -slope - 1), -slope)
        return builder.cast(builder.clamp(position, 0, builder.cast(size, i64)), size.dtype)

    exact = _total(positions, rest, lambda leaf, _: positions[leaf])
    low, high = (threshold(_extreme(positions, rest, greatest)) for greatest in (slope > 0, slope < 0))
    return Limit(slope > 0, threshold(exact), low, high)


def _floor_div(positions: Positions, value: Value, divisor: int) -> Value:
    return value if divisor == 1 else positions.builder.apply("floordiv", value, divisor)


def _total(positions: Positions, expression: Linear, evaluate: Callable[[Value, int], Value]) -> Value:
    """An i64 leaf near the type's limits stands for "no limit", and is clamped so that the sum cannot overflow."""
    if sum(leaf.dtype == i64 and not leaf.made_by("index", "size") for leaf in expression if leaf) > 1:
        return _saturated_total(positions, expression, evaluate)
    builder, limit = positions.builder, (1 << 62) // max(1, sum(abs(expression[leaf]) for leaf in expression if leaf))
    total = builder.constant(expression.get(None, 0), i64)
    for leaf, coefficient in expression.items():
        if leaf is not None:
            value = evaluate(leaf, coefficient)
            value = builder.clamp(value, -limit, limit) if leaf.dtype == i64 else builder.cast(value, i64)
            total = builder.mad(value, coefficient, total)
    return total


def _saturated_total(positions: Positions, expression: Linear, evaluate: Callable[[Value, int], Value]) -> Value:
    """Large leaves may cancel, as two timestamps do. The sum of their upper halves shows whether the whole one fits."""
    builder = positions.builder
    total, upper = builder.constant(expression.get(None, 0), i64), builder.constant(0, i64)
    for leaf, coefficient in expression.items():
        if leaf is not None:
            value = builder.cast(evaluate(leaf, coefficient), i64)
            total = builder.mad(value, coefficient, total)
            upper = builder.mad(builder.apply("shr", value, 32), coefficient, upper)
    clamped = builder.clamp(upper, -(1 << 30), 1 << 30)
    return builder.select(builder.apply("eq", clamped, upper), total, builder.apply("shl", clamped, 32))


def _extreme(positions: Positions, expression: Linear, greatest: bool) -> Value:
    """A bound on an expression over the whole tile."""
    return _total(positions, expression, lambda leaf, factor: _leaf_extreme(positions, leaf, greatest == (factor > 0)))


def _leaf_extreme(positions: Positions, leaf: Value, greatest: bool) -> Value:
    builder, node = positions.builder, leaf.node
    if node is not None and leaf.dims:
        if node.op == "index":
            dim = node.attrs["dim"]
            first = positions.origin(dim)
            return builder.add(first, positions.job.extents[dim] - 1) if greatest else first
        small = len(list(backward_slice([leaf], lambda source: source.op != "read"))) <= _LARGEST_BOUNDED
        if small and node.op in ("min", "max"):
            return builder.apply(node.op, *(_extreme(positions, linear(side), greatest) for side in node.inputs))
        if small and node.op == "floordiv" and (node.inputs[1].constant or 0) > 0:
            return _floor_div(positions, _extreme(positions, linear(node.inputs[0]), greatest), node.inputs[1].constant)
    value = positions[leaf]
    for dim in leaf.dims:
        value = positions.reduce("max" if greatest else "min", value, dim, positions.tail(dim))
    return value


def is_loop_constant(term: Value, varying: set[Value]) -> bool:
    return term.type == Tile(boolean) and varying.isdisjoint(backward_slice([term]))
