"""When a sum can share a pass with the maximum that it depends on.

A *weight* is an exponential whose exponent is affine in x, with a slope and an offset that do not vary along the dim.
For any `shift`, it equals `exp(slope * (x - shift))` times its own value at `x = shift`. So a sum of weighted terms may
run under the greatest x so far, which keeps each weight within [0, 1]. When that peak moves, the sum is scaled by
`exp(slope * (old - new))`. After the last step it is scaled by the weight at `x = shift`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from wavegen.ir import Node, Value, bf16
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM, KIND

from .bounds import Bounds, as_difference, unguarded, unrounded
from .products import Product, as_product


@dataclass(frozen=True)
class Weight:
    value: Value  # an `exp` or an `exp2`
    path: tuple[Value, ...]  # from x to the exponent; each is made from the one before it
    rates: tuple[tuple[str, Value], ...]  # the slope, as what to `mul` or `div` by
    negated: bool  # and its sign
    falls: bool  # whether the weight is known to vanish at the peak's identity


@dataclass(frozen=True)
class Rescaling:
    peak: Value  # a `max` or a `min` along the sum's dim
    weights: tuple[Weight, ...]  # one for each time that it is a factor
    parts: frozenset[Value]  # all that lies between x and the sum


def summed_operands(node: Node) -> list[Value]:
    """What a sum of floats multiplies and adds up, or nothing for any other node."""
    is_sum = node.op == "mma" or (node.op == "reduce" and node[KIND] == "add")
    return node.inputs[: 2 if node.op == "mma" else 1] if is_sum and node.result.dtype.is_float else []


def find_rescaling(total: Node, peaks: Iterable[Value], bounds: Bounds) -> Rescaling | None:
    """Under one of these peaks. The caller sees to it that the other factors, and the rates, do not depend on it."""
    dim = total[DIM]
    product = as_product(summed_operands(total), dim)
    powers = [each for each in product.factors if each.value.made_by("exp", "exp2") and not each.divides]
    for peak in peaks if powers else ():
        found = {each: _as_weight(each.value, peak, product, bounds) for each in powers if dim in each.value.dims}
        weighing = [each for each in powers if found.get(each)]
        is_safe = all(
            all(cast.dtype == bf16 for cast in each.casts)
            or (bounds.magnitude(each.value) <= 1 and product.tolerates_scaling(each, (), bounds))
            for each in weighing
        )
        weights = tuple(weight for each in weighing if (weight := found[each]))
        others = [each.value for each in product.factors if each not in weighing] + [*dict(product.conditions)]
        # Within the loop a weight has another value, which only the sum's own factor may see.
        values = {weight.value for weight in weights}
        if weights and is_safe and values.isdisjoint(backward_slice(others)):
            outer = (part for part in product.parts if not values.isdisjoint(backward_slice([part])))
            inner = (value for weight in weights for value in (*weight.path[1:], weight.value))
            return Rescaling(peak, weights, frozenset({*outer, *inner}))
    return None


def _stands_for(peak: Node, product: Product) -> list[Value]:
    """What the peak is taken of. Where the product is 0 outside a mask, the unmasked value will do too."""
    x = peak.inputs[0]
    masked, hidden = x.made_by("select"), -math.inf if peak[KIND] == "max" else math.inf
    for condition, holds in product.conditions:
        if masked and masked.inputs[0] is condition and masked.inputs[2 if holds else 1].constant == hidden:
            return [x, masked.inputs[1 if holds else 2]]
    return [x]


def _as_weight(power: Value, peak: Value, product: Product, bounds: Bounds) -> Weight | None:
    assert power.node and peak.node
    dim, xs, exponent = peak.node[DIM], _stands_for(peak.node, product), power.node.inputs[0]
    path, negated = [exponent], False
    rates: list[tuple[str, Value]] = []
    while path[-1] not in xs:
        node = path[-1].made_by("add", "sub", "mul", "div", "neg", "cast", "broadcast")
        varying = [at for at, each in enumerate(node.inputs) if dim in each.dims] if node else []
        if not node or len(varying) != 1 or (node.op, *varying) == ("div", 1):
            return None
        if node.op == "cast" and unrounded(path[-1]) is path[-1]:
            return None
        negated ^= node.op == "neg" or (node.op, *varying) == ("sub", 1)
        if node.op in ("mul", "div"):
            rates.append((node.op, node.inputs[1 - varying[0]]))
        path.append(node.inputs[varying[0]])
    if peak not in backward_slice([exponent]):
        return None
    falls = negated == (peak.node[KIND] == "min") and all(bounds.is_positive(rate) for _, rate in rates)
    if not (falls or _is_one_at_peak(exponent, xs, peak)):
        return None
    return Weight(power, tuple(reversed(path)), tuple(reversed(rates)), negated, falls)


def _is_one_at_peak(exponent: Value, xs: list[Value], peak: Value) -> bool:
    """Then a slope of either sign will do: on the way, a weight is never further from 1 than it is in the end."""
    difference = as_difference(exponent)
    return difference is not None and difference.x in map(unrounded, xs) and unguarded(difference.shift) is peak
