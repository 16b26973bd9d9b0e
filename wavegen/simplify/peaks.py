"""Finds the exponents of the form `(x - peak) * rate`, where the peak is a maximum over x, however they are spelled."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from functools import reduce

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import FILL, KIND
from wavegen.ir.rewrite import Rewriter


@dataclass(frozen=True)
class Shifted:
    x: Value
    peak: Value
    rate: Value | None
    maximised: Value  # what the peak is a maximum of: x, or x under a mask


def is_maximum(node: Node) -> bool:
    return node.op == "max" or (node.op == "reduce" and node[KIND] == "max")


def unguarded(peak: Value) -> Value:
    """A *guard* puts a constant in a peak's place, as `where(peak == -inf, 0, peak)` does."""
    guard = peak.made_by("select")
    others = [side for side in guard.inputs[1:] if side.constant is None] if guard else []
    return others[0] if len(others) == 1 else peak


def replaces_minus_infinity(peak: Value) -> bool:
    """Whether it is a guard whose test takes -inf to a finite number."""
    guard, inner = peak.made_by("select"), unguarded(peak)
    test = guard.inputs[0].made_by("eq", "ne", "lt", "le") if guard else None
    if not (guard and test):
        return False
    sides = [_at_minus_infinity(side, inner) for side in test.inputs]
    chosen = None if None in sides else guard.inputs[1 if getattr(operator, test.op)(*sides) else 2].constant
    return chosen is not None and math.isfinite(chosen)


def _at_minus_infinity(value: Value, peak: Value) -> float | None:
    magnitude = value.made_by("abs")
    return math.inf if magnitude and magnitude.inputs[0] is peak else -math.inf if value is peak else value.constant


class Matcher:
    def __init__(self, users: dict[Value, list[Node]]) -> None:
        self.users = users
        self.bits: dict[Value, int] = {}  # a number for each value that enters a maximum
        self.covered: dict[Value, int] = {}  # the set of those that each is a maximum of, as bits

    def is_maximum_of(self, peak: Value, value: Value) -> bool:
        def sources(value: Value) -> list[Value]:
            return value.node.inputs if value.node and is_maximum(value.node) else []

        def rule(value: Value, covered: list[int]) -> int:
            return reduce(operator.or_, covered, 1 << self.bits.setdefault(value, len(self.bits)))

        covered = derive(peak, sources, rule, self.covered)
        return value in self.bits and bool(covered >> self.bits[value] & 1)

    def maximised(self, x: Value, peak: Value) -> list[Value]:
        """Of x and x under each mask, those that the peak is a maximum of."""
        masks = (user for user in self.users[x] if user.op == "mask" and user.inputs[0] is x)
        forms = x, *(mask.result for mask in masks if mask[FILL] == -math.inf)
        return [form for form in forms if self.is_maximum_of(unguarded(peak), form)]

    def __call__(self, exponent: Value) -> Shifted | None:
        difference, rate = scaled(exponent) or (exponent, None)
        if not (subtraction := difference.made_by("sub")):
            return None
        x, peak = subtraction.inputs
        found = [form for form in self.maximised(x, peak) if form.type == difference.type]
        if not found or len(peak.dims) >= len(x.dims):
            return None
        first = (value for value in backward_slice([unguarded(peak)], is_maximum) if value in found)
        return Shifted(x, peak, rate, next(first) if found[1:] else found[0])


def scaled(value: Value) -> tuple[Value, Value] | None:
    """A product's tile and its scalar."""
    product = value.made_by("mul")
    tile, scalar = sorted(product.inputs, key=lambda factor: not factor.dims) if product else (value, value)
    return (tile, scalar) if tile.dims and not scalar.dims else None


def factor_rates(graph: Graph) -> Graph:
    """In an exponent, `x * c - peak * c` becomes `(x - peak) * c`. As it was written, a large peak does not cancel."""
    factorer = _Factorer(graph)
    return factorer.run(graph) if factorer.found else graph


class _Factorer(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.match = Matcher(graph.users())
        differences = (node.inputs[0].made_by("sub") for node in graph.walk() if node.op in ("exp", "exp2"))
        self.found = {node: factors for node in differences if node and (factors := self._factors(*node.inputs))}

    def _factors(self, x: Value, offset: Value) -> tuple[Value, Value, list[Value]] | None:
        """x and the peak without the scalars that both are multiplied by, and those. A guard's 0 is its own product."""
        guard = offset.made_by("select")
        peak = unguarded(offset) if guard and 0 in (side.constant for side in guard.inputs[1:]) else offset
        rates: list[Value] = []
        while (left := scaled(x)) and (right := scaled(peak)) and left[1] is right[1]:
            x, peak, rates = left[0], right[0], [left[1], *rates]
        return (x, peak, rates) if rates and self.match.maximised(x, peak) else None

    def on_sub(self, node: Node) -> Value | list[Value]:
        if node not in self.found:
            return self.default(node)
        builder, (x, peak, rates) = self.builder, self.found[node]
        image = self[peak]
        if guard := node.inputs[1].made_by("select"):
            sides = (image if side.constant is None else self[side] for side in guard.inputs[1:])
            image = builder.select(self[guard.inputs[0]], *sides)
        return builder.mul(builder.sub(self[x], image), reduce(builder.mul, self.all(rates)))
