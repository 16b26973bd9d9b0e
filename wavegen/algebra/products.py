"""The operand of a sum, seen as a product."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from wavegen.ir import Value, bf16, f8e4m3, f8e5m2, f16

from .bounds import Bounds

_MOST_FACTORS = 64  # repeated squaring doubles them
_LARGEST = {f16: 65504.0, f8e4m3: 448.0, f8e5m2: 57344.0}


@dataclass(frozen=True)
class Factor:
    value: Value
    divides: bool
    casts: tuple[Value, ...]  # to narrow floats, between it and the product


@dataclass
class Product:
    factors: list[Factor] = field(default_factory=list)
    conditions: list[tuple[Value, bool]] = field(default_factory=list)  # it is 0 unless each has this truth
    parts: set[Value] = field(default_factory=set)  # the values between the factors and the product

    def tolerates_scaling(self, scaled: Factor, without: Collection[Factor], bounds: Bounds) -> bool:
        """Whether the casts above a factor merely round, if a factor of at most 1 is applied after them instead.

        That is so if what is left inside them cannot overflow. bf16 has the range of f32.
        """
        for cast in scaled.casts:
            inside = [each for each in self.factors if cast in each.casts and each not in without]
            largest = math.prod(magnitude(each, bounds) for each in inside)
            if cast.dtype != bf16 and not largest <= _LARGEST.get(cast.dtype, 0):
                return False
        return True


def magnitude(factor: Factor, bounds: Bounds) -> float:
    if not factor.divides:
        return bounds.magnitude(factor.value)
    low, _ = bounds.of(factor.value)
    return 1 / low if low > 0 else math.inf


def as_product(operands: Sequence[Value], dim: str) -> Product:
    """Of a sum's one operand, or an MMA's two. What does not vary along the dim is not taken apart."""
    product, pending = Product(), [Factor(operand, False, ()) for operand in operands]
    while pending:
        factor = pending.pop()
        value, casts, node = factor.value, factor.casts, factor.value.node
        inner: list[Factor] = []
        if node and dim in value.dims and not factor.divides and len(product.factors) + len(pending) < _MOST_FACTORS:
            if node.op in ("mul", "div", "neg", "broadcast"):
                inner = [Factor(each, node.op == "div" and at == 1, casts) for at, each in enumerate(node.inputs)]
            elif node.op == "cast" and node.inputs[0].dtype.is_float:
                inner = [Factor(node.inputs[0], False, (*casts, value) if value.dtype.is_narrow else casts)]
            elif node.op == "select" and 0 in (side.constant for side in node.inputs[1:]):
                holds = node.inputs[2].constant == 0
                inner = [Factor(node.inputs[1 if holds else 2], False, casts)]
                product.conditions.append((node.inputs[0], holds))
        if inner and value.dtype.is_float:
            product.parts.add(value)
            pending += inner
        else:
            product.factors.append(factor)
    return product
