"""Loop ranges from conditions that are affine in the loop's index.

A term such as `index(N) <= index(M)` becomes a `Limit`: positions below (or from) a threshold are valid. The
threshold's least and greatest value over the tile say which steps to skip and which need no mask. All of it is
computed in i64. Each side of the comparison wraps as it was written to, but their difference never does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from wavegen.ir import Tile, Value, boolean, i32, i64
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM

from .linear import Linear, combine, without_index
from .positions import Positions

_LARGEST_BOUNDED = 24  # values behind a leaf; the extremes of a larger one are found by a reduction
_STEEPEST = 1 << 31
_FAR = 1 << 62  # a difference stops here, which no index times a slope reaches


@dataclass(frozen=True)
class Limit:
    """Valid positions are those below the threshold if `upper`, else those from it on. All lie in [0, size]."""

    upper: bool
    threshold: Value
    least: Value
    greatest: Value
    exact: bool  # if not, the index's side may wrap: the bounds still hold, but the term itself must be the mask


class _Inequality(NamedTuple):
    """`rising * index + left + strict <= falling * index + right`"""

    rising: int
    left: Linear
    strict: bool
    falling: int
    right: Linear

    @property
    def slope(self) -> int:
        return self.rising - self.falling


def _inequalities(positions: Positions, term: Value, dim: str) -> list[_Inequality]:
    """Those that all hold exactly where the term does, if there are such."""
    inverse = term.made_by("xor")
    negated = inverse is not None and inverse.inputs[1].constant is True
    node = (inverse.inputs[0] if inverse and negated else term).made_by("lt", "le", "eq")
    if node is None or node.inputs[0].dtype.kind != "int" or (negated and node.op == "eq"):
        return []
    sides = [without_index(positions.sums.linear(side, i64), dim) for side in node.inputs]
    orders = [sides, sides[::-1]] if node.op == "eq" else [sides[::-1] if negated else sides]
    strict = (node.op == "lt") != negated
    return [_Inequality(*left, strict, *right) for left, right in orders]


def find_limits(positions: Positions, term: Value, dim: str, varying: set[Value]) -> list[Limit] | None:
    """The limits that together equal a term, if there are such. `varying` holds what the loop defines."""
    forms = _inequalities(positions, term, dim)
    for form in forms:
        if not form.slope or abs(form.rising) + abs(form.falling) > _STEEPEST:
            return None
        if not varying.isdisjoint(form.left | form.right):
            return None
    return [_limit(positions, form, dim) for form in forms] or None


def _limit(positions: Positions, form: _Inequality, dim: str) -> Limit:
    builder, size, slope = positions.builder, positions.size(dim), form.slope

    def threshold(offset: Value) -> Value:
        if slope > 0:
            position = builder.add(_floor_div(positions, builder.sub(0, offset), slope), 1)
        else:
            position = _floor_div(positions, builder.add(offset, -slope - 1), -slope)
        return builder.cast(builder.clamp(position, 0, builder.cast(size, i64)), size.dtype)

    exact, low, high = map(threshold, _offsets(positions, form))
    least, greatest = (high, low) if slope > 0 else (low, high)
    sides = ((form.rising, form.left), (form.falling, form.right))
    checks = [_stays_in_range(positions, step, rest, size) for step, rest in sides if step and not _is_small(rest)]
    safe = builder.all(checks)
    return Limit(slope > 0, exact, builder.select(safe, least, 0), builder.select(safe, greatest, size), not checks)


def _stays_in_range(positions: Positions, slope: int, rest: Linear, size: Value) -> Value:
    """Whether `slope * index + rest` wraps at no index."""
    builder, (low, high) = positions.builder, _bounds(positions, rest)
    first = high if slope > 0 else low
    last = builder.mad(builder.cast(size, i64), slope, first)
    return builder.apply("le", *((first, last) if slope > 0 else (last, first)))


def _offsets(positions: Positions, form: _Inequality) -> list[Value]:
    """`left + strict - right` at each position of the tile, and then a lower and an upper bound on it."""
    builder = positions.builder

    def measured(expression: Linear) -> tuple[Value, Value, Value]:
        return _total(positions, expression, lambda leaf, _: positions[leaf]), *_bounds(positions, expression)

    if _is_small(form.left) and _is_small(form.right):
        return list(measured(combine(combine({None: int(form.strict)}, form.left, 1), form.right, -1)))

    def offset(left: Value, right: Value) -> Value:
        below, difference = builder.apply("lt", left, right), builder.sub(left, right)
        wrapped = builder.apply("xor", below, builder.apply("lt", difference, 0))
        farthest = builder.select(below, builder.constant(-_FAR, i64), _FAR)
        return builder.add(builder.select(wrapped, farthest, builder.clamp(difference, -_FAR, _FAR)), int(form.strict))

    (left, *left_bounds), (right, *right_bounds) = measured(form.left), measured(form.right)
    return [offset(left, right), *map(offset, left_bounds, right_bounds[::-1])]


def _is_small(expression: Linear) -> bool:
    """Whether it stays far from the limits of i64."""
    largest = sum(abs(factor) << (8 * leaf.dtype.bytes if leaf else 0) for leaf, factor in expression.items())
    return largest < _FAR // 4


def _floor_div(positions: Positions, value: Value, divisor: int) -> Value:
    return value if divisor == 1 else positions.builder.apply("floordiv", value, divisor)


def _total(positions: Positions, expression: Linear, evaluate: Callable[[Value, int], Value]) -> Value:
    builder = positions.builder
    total = builder.constant(expression.get(None, 0), i64)
    for leaf, factor in expression.items():
        if leaf is not None:
            total = builder.mad(builder.cast(evaluate(leaf, factor), i64), factor, total)
    return total


def _bounds(positions: Positions, expression: Linear) -> tuple[Value, Value]:
    """Scalars between which an expression lies over the whole tile. Where it may wrap there, they are i64's limits."""
    builder = positions.builder
    ends = {leaf: _leaf_bounds(positions, leaf) for leaf in expression if leaf}
    low = _total(positions, expression, lambda leaf, factor: ends[leaf][factor < 0])
    high = _total(positions, expression, lambda leaf, factor: ends[leaf][factor > 0])
    if _is_small(expression) or low is high or list(expression.values()) == [1]:
        return low, high
    # Over a span below 2**64 a sum wraps at most once, and its ends are then out of order.
    spread = [leaf for leaf in ends if leaf.dims]
    widest = max(_FAR // sum(abs(expression[leaf]) for leaf in spread), 1)
    spans = [builder.apply("ult", builder.sub(ends[leaf][1], ends[leaf][0]), widest) for leaf in spread]
    sound = builder.all([builder.apply("le", low, high), *spans])
    return builder.select(sound, low, i64.limits[0]), builder.select(sound, high, i64.limits[1])


def _leaf_bounds(positions: Positions, leaf: Value) -> list[Value]:
    builder, node = positions.builder, leaf.node
    if node is not None and leaf.dims:
        if node.op == "index":
            first = builder.cast(positions.origin(node[DIM]), i64)
            return [first, builder.add(first, positions.job.extents[node[DIM]] - 1)]
        if ends := _monotone_bounds(positions, leaf):
            return [builder.clamp(end, *i32.limits) for end in ends] if leaf.dtype == i32 else ends
    return [builder.cast(end, i64) for end in positions.extremes(positions[leaf])]


def _monotone_bounds(positions: Positions, leaf: Value) -> list[Value] | None:
    """From those of its operands, which spares a reduction."""
    node = leaf.made_by("min", "max", "floordiv")
    if node is None or any(islice(backward_slice([leaf], lambda source: source.op != "read"), _LARGEST_BOUNDED, None)):
        return None
    if node.op == "floordiv" and (node.inputs[1].constant or 0) <= 0:
        return None
    first, second = (_bounds(positions, positions.sums.linear(side, i64)) for side in node.inputs)
    return [positions.builder.apply(node.op, a, b) for a, b in zip(first, second)]


def is_loop_constant(term: Value, varying: set[Value]) -> bool:
    return term.type == Tile(boolean) and term not in varying
