"""Bounds on floats, which may always be NaN instead. Those of weights come from the maximum that shifts them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from wavegen.ir import Node, Value, boolean
from wavegen.ir.analysis import derive, joined_by
from wavegen.ir.attributes import DIM, GROUP, KIND, NAME

Interval = tuple[float, float]

POSITIVE: Interval = 1e-20, 1e6  # a scalar in this range can scale an exponent, and -inf stays -inf
_ANY: Interval = -math.inf, math.inf
_FIXED: dict[str, Interval] = {
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), (-1, 1)),
    "reciprocal": (0, 1),  # which only a sigmoid makes
    "size": (1, 2.0**63),  # nothing is computed along an empty dim
}
_RISING = {"sqrt": math.sqrt, "log": math.log, "log2": math.log2}


def unrounded(value: Value) -> Value:
    """Looks through what changes a float by at most a rounding to 16 bits."""
    while (node := value.made_by("cast", "detach", "broadcast")) and all(
        each.dtype.is_float and each.dtype.bytes > 1 for each in (value, node.inputs[0])
    ):
        value = node.inputs[0]
    return value


def unguarded(peak: Value) -> Value:
    """A *guard* puts a constant in the place of an infinite peak, as `where(peak == -inf, 0, peak)` does."""
    peak = unrounded(peak)
    guard = peak.made_by("select")
    others = [unrounded(side) for side in guard.inputs[1:] if side.constant is None] if guard else []
    test = guard.inputs[0].made_by("eq", "ne", "lt", "le") if guard else None
    if not (test and len(others) == 1 and any(side.constant in _ANY for side in test.inputs)):
        return peak
    tested = (unrounded(side) for side in test.inputs if side.constant is None)
    plain = [unrounded(size.inputs[0]) if (size := side.made_by("abs")) else side for side in tested]
    return others[0] if plain == others else peak


@dataclass(frozen=True)
class Difference:
    """`(x - shift)` times the rates, some of which may divide."""

    x: Value
    shift: Value
    rates: frozenset[Value]


def _scaled(value: Value) -> tuple[Value, Value] | None:
    """What is scaled, and by which rate: the factor with fewer dims, or a divisor."""
    node = value.made_by("mul", "div")
    if not node:
        return None
    first, second = node.inputs
    first, second = (second, first) if node.op == "mul" and len(first.dims) < len(second.dims) else (first, second)
    return unrounded(first), second


def as_difference(exponent: Value) -> Difference | None:
    """`x * c - shift * c` counts too."""
    value, rates = unrounded(exponent), set()
    while parts := _scaled(value):
        value = parts[0]
        rates.add(parts[1])
    if not (node := value.made_by("sub")):
        return None
    x, shift = map(unrounded, node.inputs)
    while (parts := _scaled(x)) and (outer := shift.node) and x.made_by(outer.op) and parts[1] in outer.inputs:
        if outer.op == "div" and outer.inputs[1] is not parts[1]:
            break
        x, shift = parts[0], unrounded(outer.inputs[outer.inputs[0] is parts[1]])
        rates.add(parts[1])
    return Difference(x, shift, frozenset(rates))


def contenders(peak: Value, kind: str) -> Iterator[tuple[Value, Hashable]]:
    """What a peak is the `max` or the `min` of, each with what it is reduced along."""
    pending, seen = [unguarded(peak)], set()
    while pending:
        if (value := unrounded(pending.pop())) in seen:
            continue
        seen.add(value)
        if node := value.made_by(kind):
            pending += node.inputs
        elif (node := value.made_by("reduce")) and node[KIND] == kind:
            yield unrounded(node.inputs[0]), (node[DIM], node.get(GROUP))
            pending += node.inputs[1:]
        else:
            yield value, None


def _under_peak(weight: Value) -> tuple[Value, Value, str] | None:
    """Of `exp(x - max)` or `exp(min - x)`, at any rate: x, the peak and its kind."""
    power = weight.made_by("exp", "exp2")
    difference = as_difference(power.inputs[0]) if power else None
    sides = ((difference.x, difference.shift, "max"), (difference.shift, difference.x, "min")) if difference else ()
    return next((side for side in sides if any(x is side[0] for x, _ in contenders(*side[1:]))), None)


def is_shifted(weight: Value) -> bool:
    return _under_peak(weight) is not None


class Bounds:
    def __init__(self, positive: frozenset[str] = frozenset()) -> None:
        """`positive` names the scalar parameters that lie within `POSITIVE`."""
        self._positive = positive
        self._known: dict[Value, Interval] = {}

    def of(self, value: Value) -> Interval:
        return derive(value, lambda each: each.node.inputs if each.node else (), self._rule, self._known)

    def magnitude(self, value: Value) -> float:
        return max(map(abs, self.of(value)))

    def is_positive(self, value: Value) -> bool:
        low, high = self.of(value)
        return low > 0 and high < math.inf

    def _is_shifted_down(self, power: Node) -> bool:
        difference = as_difference(power.inputs[0])
        return difference is not None and is_shifted(power.result) and all(map(self.is_positive, difference.rates))

    def _is_total(self, value: Value) -> bool:
        """Whether it adds up the weights of all that their peak is the greatest of, so that one of them is 1.

        Under a guard they may all be 0 instead. Whatever is then divided by their total is 0 too.
        """
        weighed: dict[tuple[Value, str], set[tuple[Value, Hashable]]] = {}
        for part in joined_by("add", value):
            if part is not value and self._known[part][0] < 0:
                return False
            node = part.made_by("reduce")
            weight, dim = (
                (node.inputs[0], (node[DIM], node.get(GROUP))) if node and node[KIND] == "add" else (part, None)
            )
            if found := _under_peak(unrounded(weight)):
                weighed.setdefault(found[1:], set()).add((found[0], dim))
        return any(found.issuperset(contenders(*peak)) for peak, found in weighed.items())

    def _rule(self, value: Value, inputs: list[Interval]) -> Interval:
        node = value.node
        if value.dtype == boolean:
            return 0, 1
        if value.constant is not None:
            return _ANY if math.isnan(value.constant) else (value.constant, value.constant)
        if node is None or not (value.dtype.is_float or node.op == "size"):
            return _ANY
        if node.op == "argument":
            return POSITIVE if node[NAME] in self._positive else _ANY
        if node.op in ("exp", "exp2"):
            return 0, 1 if inputs[0][1] <= 0 or self._is_shifted_down(node) else math.inf
        if node.op == "mul" and node.inputs[0] is node.inputs[1]:
            return 0, _product(inputs[0], inputs[0])[1]
        if node.op == "add" or (node.op == "reduce" and node[KIND] == "add"):
            if min(low for low, _ in inputs) < 0:
                return _ANY
            return max(sum(low for low, _ in inputs) if node.op == "add" else 0, self._is_total(value)), math.inf
        if node.op == "cast" and value.dtype.is_narrow:  # which may underflow or overflow
            low, high = inputs[0]
            return (1 if low >= 1 else 0 if low >= 0 else -1 if low >= -1 else -math.inf), 1 if high <= 1 else math.inf
        return _FIXED.get(node.op) or _of_plain_op(node.op, inputs)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _of_plain_op(op: str, inputs: list[Interval]) -> Interval:
    if not inputs:
        return _ANY
    (low, high), last = inputs[0], inputs[-1]
    if op in ("cast", "broadcast", "detach"):
        return low, high
    if op == "neg":
        return -high, -low
    if op == "abs":
        return max(low, 0), max(-low, high)
    if op == "mul":
        return _product(*inputs)
    if op == "div" and last[0] > 0:
        return _product(inputs[0], (1 / last[1], 1 / last[0]))
    if op in ("max", "min"):
        pick = max if op == "max" else min
        return pick(low, last[0]), pick(high, last[1])
    if op == "select":
        return min(inputs[1][0], last[0]), max(inputs[1][1], last[1])
    if op in _RISING and low > 0:
        return _RISING[op](low), _RISING[op](high)
    if op == "rsqrt" and low > 0:
        return high**-0.5, low**-0.5
    if op == "pow" and low > 0 and last[0] == last[1] and abs(last[0]) <= 1:
        return min(low ** last[0], high ** last[0]), max(low ** last[0], high ** last[0])
    return (0, math.inf) if op in ("sqrt", "rsqrt") else _ANY
