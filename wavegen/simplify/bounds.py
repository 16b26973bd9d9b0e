"""Interval arithmetic at run time: between which scalars a value lies, over a stretch of a loop's steps.

It takes the terms of a `where` that are not affine. For `index(N) // 64 <= index(M) // 64`, the least left side and
the greatest right side tell whether the term may hold anywhere in those steps, and the other two whether it holds
throughout. An op that may wrap between its operands' bounds has those of its dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Flag
from functools import partial, reduce
from itertools import product

from wavegen.ir import Node, Value, boolean, i32, i64
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM
from wavegen.ir.intervals import WIDE_INDEX_SIZE, Interval, exact_interval, fits, limits_of

from .positions import Positions

_FOLLOWED = {"add", "sub", "mul", "min", "max", "floordiv", "mod", "shl", "shr", "and", "or", "xor"}
_FOLLOWED |= {"lt", "le", "eq", "ne", "select", "cast", "broadcast", "rename", "repeat"}


class Trend(Flag):
    """How bounds move from step to step. This only picks the search, so a wrong guess costs time and nothing else."""

    STEADY = 0
    RISES = 1
    FALLS = 2
    BOTH = RISES | FALLS  # a number falls and then rises, as `abs` does; a condition holds in one stretch
    ERRATIC = BOTH | 4

    @property
    def mirrored(self) -> Trend:
        return Trend.ERRATIC if Trend.BOTH in self else Trend.BOTH ^ self if self else self

    def beside(self, other: Trend) -> Trend:
        """Where two opposite trends give no simple one."""
        return Trend.ERRATIC if self and other and Trend.BOTH in self | other else self | other


@dataclass(frozen=True)
class Bounds:
    """A condition's `low` is whether it holds throughout, and its `high` whether it may hold at all."""

    low: Value
    high: Value
    ever: Interval  # what is known when compiling
    trend: Trend = Trend.STEADY
    spread: int = 0  # about how far apart the two are in one step

    @property
    def says_nothing(self) -> bool:
        """Whether they are constants that leave room for any i32."""
        ends = self.low.constant, self.high.constant
        return None not in ends and ends[0] <= i32.limits[0] and i32.limits[1] <= ends[1]


class StepBounds:
    """Bounds some terms of a loop. It is made ahead of the loop, and bounds there what the loop does not change."""

    def __init__(
        self, positions: Positions, dim: str, varying: set[Value], terms: Sequence[Value], reduces: bool
    ) -> None:
        """Only if it `reduces` does it find the extremes of a tile that was read."""
        self.reduces = reduces
        self.positions, self.builder, self.dim, self.varying = positions, positions.builder, dim, varying
        self.steps = Value(positions.index_type), Value(positions.index_type)  # any: what uses these is dead code
        known: dict[Value, Bounds] = {}
        self.samples = {term: derive(term, followed_operands, self._bounds, known) for term in terms}
        self.fixed = {value: bounds for value, bounds in known.items() if value not in varying}

    def over(self, terms: Sequence[Value], first: Value, last: Value) -> list[Bounds]:
        """In the steps from `first` up to `last`, at the positions that are not past an end."""
        self.steps, known = (first, last), dict(self.fixed)
        return [derive(term, followed_operands, self._bounds, known) for term in terms]

    def _bounds(self, value: Value, operands: list[Bounds]) -> Bounds:
        if index := value.made_by("index"):
            return self._index(index[DIM])
        if value.constant is not None:
            number = self.builder.constant(value.constant, value.dtype)
            return Bounds(number, number, (value.constant, value.constant))
        if value.made_by("size"):
            return self._measured(value, self._indices())
        found = self._follow(value.node, operands) if value.node and operands else None
        if found and found.low.constant is not None and found.high.constant is not None:
            found = replace(found, trend=Trend.STEADY)
        if value in self.varying or (found and value.dims):
            return found or self._within(value, limits_of(value.dtype))
        return self._measured(value, found.ever if found else limits_of(value.dtype))

    def _within(self, value: Value, interval: Interval) -> Bounds:
        low, high = (self.builder.constant(end, value.dtype) for end in interval)
        return Bounds(low, high, interval)

    def _measured(self, value: Value, ever: Interval) -> Bounds:
        """Of a value that the loop does not change."""
        if value.dims and (value.dtype == boolean or not self.reduces):
            return self._within(value, ever)
        low, high = self.positions.extremes(self.positions[value])
        return Bounds(low, high, ever)

    def _index(self, dim: str) -> Bounds:
        builder, positions, extent = self.builder, self.positions, self.positions.job.extents[dim]
        moves = positions.job.traced.leader(dim) == self.dim
        low = positions.start(self.steps[0], dim) if moves else positions.origin(dim)
        end = positions.end(self.steps[1], dim) if moves else builder.add(low, extent)
        high = builder.apply("max", low, builder.sub(builder.apply("min", end, positions.size(dim)), 1))
        return Bounds(low, high, self._indices(), Trend.RISES if moves else Trend.STEADY, extent - 1)

    def _indices(self) -> Interval:
        return 0, WIDE_INDEX_SIZE - 1 if self.positions.index_type.dtype == i32 else limits_of(i64)[1]

    def _follow(self, node: Node, operands: list[Bounds]) -> Bounds | None:
        builder, op, value = self.builder, node.op, node.result
        if op in ("broadcast", "rename", "repeat"):
            return operands[0]
        if op == "select":
            return self._either(*operands)
        if value.dtype == boolean:
            return self._condition(op, *operands)
        ever = exact_interval(node, [operand.ever for operand in operands], None) or limits_of(value.dtype)
        a, b, number = operands[0], operands[-1], node.inputs[-1].constant
        if op == "and" and number is not None and 0 <= number < limits_of(value.dtype)[1] and not number & number + 1:
            op, b = "mod", self._within(value, (number + 1, number + 1))
        if op == "shl" and number is not None and 0 <= number < 8 * value.dtype.bytes - 1:
            op, b = "mul", self._within(value, (1 << number, 1 << number))
        if op in ("add", "sub", "mul", "cast"):
            return self._wrapping(op, value, a, b, ever)
        if op in ("min", "max"):
            trend = a.trend | b.trend if op == "max" else a.trend.beside(b.trend)
            return Bounds(builder.apply(op, a.low, b.low), builder.apply(op, a.high, b.high), ever, trend)
        if op == "shr" and number is not None and number >= 0:
            low, high = (builder.apply(op, end, b.low) for end in (a.low, a.high))
            return Bounds(low, high, ever, a.trend, a.spread >> number)
        widest = self._within(value, ever if fits(ever, value.dtype) else limits_of(value.dtype))
        if op in ("floordiv", "mod") and b.ever[1] > 0:
            return self._divided(op, a, b, widest)
        return widest if value in self.varying else None

    def _provided(self, conditions: Sequence[Value], bounds: Bounds, widest: Bounds) -> Bounds:
        choose = partial(self.builder.select, self.builder.all(conditions))
        return replace(bounds, low=choose(bounds.low, widest.low), high=choose(bounds.high, widest.high))

    def _extremes(self, corners: list[Value]) -> tuple[Value, Value]:
        distinct = list(dict.fromkeys(corners))
        low, high = (reduce(partial(self.builder.apply, kind), distinct) for kind in ("min", "max"))
        return low, high

    def _wrapping(self, op: str, value: Value, a: Bounds, b: Bounds, ever: Interval) -> Bounds:
        """Unless the result is known to fit, it is found in i64, from operands too small to wrap that."""
        builder, is_exact = self.builder, fits(ever, value.dtype)
        left, right = ([builder.cast(end, value.dtype if is_exact else i64) for end in (x.low, x.high)] for x in (a, b))
        if op == "cast":
            ends, trend, spread = left, a.trend, a.spread
        elif op == "mul":
            ends = list(self._extremes([builder.mul(x, y) for x, y in product(left, right)]))
            first, second = (x.trend.mirrored if y.ever[1] < 0 else x.trend for x, y in ((a, b), (b, a)))
            trend, spread = (
                first.beside(second),
                a.spread * abs(b.low.constant or 1) + b.spread * abs(a.low.constant or 1),
            )
        else:
            ends = [builder.apply(op, x, y) for x, y in zip(left, right if op == "add" else right[::-1])]
            trend, spread = a.trend.beside(b.trend if op == "add" else b.trend.mirrored), a.spread + b.spread
        low, high = (builder.cast(end, value.dtype) for end in ends)
        if is_exact:
            return Bounds(low, high, ever, trend, spread)
        far = 2**31 if op == "mul" else 2**61
        spans = [(span, (-far, far)) for span, x in ((left, a), (right, b)) if max(map(abs, x.ever)) > far]
        widest = self._within(value, limits_of(value.dtype))
        checks = [
            builder.apply("le", *pair)
            for (bottom, top), (least, greatest) in (*spans, (ends, widest.ever))
            for pair in ((least, bottom), (top, greatest))
        ]
        return self._provided(checks, Bounds(low, high, widest.ever, trend, spread), widest)

    def _divided(self, op: str, a: Bounds, b: Bounds, widest: Bounds) -> Bounds:
        builder, divisor = self.builder, b.low.constant if b.low is b.high else None
        if op == "mod" and divisor and a.spread >= divisor:
            return widest
        positive = [] if b.ever[0] > 0 else [builder.apply("lt", 0, b.low)]
        quotients = [builder.apply("floordiv", x, y) for x, y in product((a.low, a.high), (b.low, b.high))]
        low, high = (quotients[0], quotients[-1]) if b.low is b.high else self._extremes(quotients)
        if op == "floordiv":
            trend = a.trend.beside(b.trend.mirrored)
            return self._provided(
                positive, Bounds(low, high, widest.ever, trend, a.spread // (divisor or a.spread + 1)), widest
            )
        # Within one period, the remainder rises with the dividend.
        trend, ends = Trend.ERRATIC if a.trend | b.trend else Trend.STEADY, (a.low, a.high)
        one_period = [builder.apply("eq", low, high), builder.apply("eq", b.low, b.high)]
        low, high = (builder.apply("mod", end, b.low) for end in ends)
        whole = replace(widest, low=builder.constant(0, low.dtype), high=builder.sub(b.high, 1))
        remainder = self._provided(one_period, Bounds(low, high, widest.ever, trend, a.spread), whole)
        return self._provided(positive, remainder, widest)

    def _either(self, condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
        builder, kinds = self.builder, ("and", "or") if a.low.dtype == boolean else ("min", "max")
        low, high = (
            builder.select(condition.low, x, builder.select(condition.high, builder.apply(kind, x, y), y))
            for kind, x, y in zip(kinds, (a.low, a.high), (b.low, b.high))
        )
        trend = Trend.ERRATIC if condition.trend else a.trend.beside(b.trend)
        return Bounds(low, high, (min(a.ever[0], b.ever[0]), max(a.ever[1], b.ever[1])), trend)

    def _condition(self, op: str, a: Bounds, b: Bounds) -> Bounds:
        builder, both = self.builder, partial(self._condition, "and")
        if op == "and":
            return Bounds(builder.apply(op, a.low, b.low), builder.apply(op, a.high, b.high), (0, 1), a.trend | b.trend)
        if op == "or":
            return self._negated(both(self._negated(a), self._negated(b)), a.trend.beside(b.trend))
        if op == "xor":
            if b.low.constant:
                return self._negated(a)
            return both(self._condition("or", a, b), self._negated(both(a, b)))
        if op in ("eq", "ne"):
            equal = both(self._condition("le", a, b), self._condition("le", b, a))
            return equal if op == "eq" else self._negated(equal)
        if a.says_nothing or b.says_nothing:
            return Bounds(builder.constant(False, boolean), builder.constant(True, boolean), (0, 1))
        left = a.trend if a.trend == Trend.BOTH else a.trend.mirrored  # a valley lies below a level in one stretch
        trend = left.beside(Trend.ERRATIC if b.trend == Trend.BOTH else b.trend)
        return Bounds(builder.apply(op, a.high, b.low), builder.apply(op, a.low, b.high), (0, 1), trend)

    def _negated(self, a: Bounds, trend: Trend | None = None) -> Bounds:
        trend = a.trend.mirrored if trend is None else trend
        return Bounds(self.builder.negate(a.high), self.builder.negate(a.low), (0, 1), trend)


def followed_operands(value: Value) -> list[Value]:
    node = value.made_by(*_FOLLOWED)
    return node.inputs if node and not any(x.dtype.is_float or x.dtype.is_narrow for x in (*node.inputs, value)) else []
