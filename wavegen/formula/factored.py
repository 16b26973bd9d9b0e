"""A gradient, kept as a product for as long as possible.

A factor stays outside each sum whose dim it lacks, and outside a sum of gradients that share it. So a scale is applied
once, after an MMA, and `dP / total - delta / total` is computed as `(dP - delta) / total`, which cancels.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from wavegen.algebra.bounds import Bounds
from wavegen.ir import Value, f32
from wavegen.ops.context import current

from .builder import FormulaBuilder, dims_of

_LOG2_E = math.log2(math.e)


def building() -> FormulaBuilder:
    builder = current().builder
    assert isinstance(builder, FormulaBuilder)
    return builder


def product_of(factors: Iterable[Value]) -> Value:
    """The smallest go first, so that few elements are multiplied."""
    builder = building()
    return reduce(builder.mul, sorted(factors, key=lambda factor: len(factor.dims)), builder.constant(1, f32))


def with_totals_in_exponents(factors: Sequence[Value]) -> tuple[Value, ...]:
    """`exp(x) / total` as `exp2(x * log2(e) - log2(total))`, which is one FMA where the other is two products."""
    builder, bounds = building(), Bounds()
    powers = [node for each in factors if (node := each.made_by("exp", "exp2"))]
    for inverse in (node for each in factors if (node := each.made_by("div")) and node.inputs[0].constant == 1):
        total = inverse.inputs[1]
        for power in (each for each in powers if set(total.dims) <= set(each.result.dims) and bounds.of(total)[0] >= 1):
            exponent, rate = power.inputs[0], builder.constant(_LOG2_E if power.op == "exp" else 1, f32)
            if (scaled := exponent.made_by("mul")) and not scaled.inputs[1].dims:
                exponent, rate = scaled.inputs[0], builder.mul(scaled.inputs[1], rate)
            shift = builder.apply("neg", builder.apply("log2", total))
            rest = list(factors)
            rest.remove(power.result)
            rest.remove(inverse.result)
            return *rest, builder.apply("exp2", builder.apply("fma", exponent, rate, shift))
    return tuple(factors)


def as_factor(value: Value) -> Value:
    """The form that a quotient takes among a gradient's factors, so that it is computed only once."""
    if not (quotient := value.made_by("div")):
        return value
    joined, *others = with_totals_in_exponents([quotient.inputs[0], building().apply("div", 1, quotient.inputs[1])])
    return value if others else joined


@dataclass(frozen=True)
class Gradient:
    """All in f32. It is the same along any dim of its value that it lacks."""

    core: Value  # the part that is linear in the results' gradients
    factors: tuple[Value, ...] = ()
    negated: bool = False

    @property
    def dims(self) -> set[str]:
        return dims_of((self.core, *self.factors))

    def __neg__(self) -> Gradient:
        return replace(self, negated=not self.negated)

    def times(self, *factors: Value) -> Gradient:
        return replace(self, factors=with_totals_in_exponents((*self.factors, *factors)))

    def value(self) -> Value:
        factors = (*self.factors, building().constant(-1, f32)) if self.negated else self.factors
        return building().mul(self.core, product_of(factors))

    def split(self, dims: Iterable[str]) -> tuple[list[Value], tuple[Value, ...]]:
        """The factors that vary along one of the dims, and the others."""
        inside = [factor for factor in self.factors if not set(factor.dims).isdisjoint(dims)]
        return inside, tuple(factor for factor in self.factors if factor not in inside)

    def where(self, condition: Value, holds: bool = True) -> Gradient:
        """Elsewhere it is 0, even if a factor is not finite."""
        builder, bounds = building(), Bounds()
        scales = tuple(each for each in self.factors if not each.dims and bounds.is_positive(each))
        kept = builder.mul(self.core, product_of(each for each in self.factors if each not in scales))
        return Gradient(builder.select(condition, *((kept, 0) if holds else (0, kept))), scales, self.negated)

    def summed(self, dim: str) -> Gradient:
        builder = building()
        if dim not in self.dims:
            return self.times(builder.cast(builder.size(dim), f32))
        inside, outside = self.split([dim])
        if dim not in self.core.dims:
            return Gradient(self.core, (*outside, builder.reduce("add", product_of(inside), dim)), self.negated)
        return Gradient(builder.reduce("add", builder.mul(self.core, product_of(inside)), dim), outside, self.negated)


def total(gradients: Sequence[Gradient]) -> Gradient:
    """Those with one core add up their factors, which do not depend on the results' gradients."""
    alike: dict[Value, list[Gradient]] = {}
    for each in gradients:
        alike.setdefault(each.core, []).append(each)
    one, sums = building().constant(1, f32), []
    for core, group in alike.items():
        weight = _added([replace(each, core=one) for each in group])
        sums.append(Gradient(core, (*weight.factors, weight.core), weight.negated) if group[1:] else group[0])
    return _added(sums)


def _added(gradients: Sequence[Gradient]) -> Gradient:
    if len(gradients) == 1:
        return gradients[0]
    builder, common, rests = building(), [], [list(each.factors) for each in gradients]
    for factor in gradients[0].factors:
        if all(factor in rest for rest in rests):
            common.append(factor)
            for rest in rests:
                rest.remove(factor)
    # The smallest are added first, and each with the sign that it has beside the largest.
    terms = [(builder.mul(each.core, product_of(rest)), each.negated) for each, rest in zip(gradients, rests)]
    (core, negated), *others = sorted(terms, key=lambda term: len(term[0].dims))
    for term, sign in others:
        core, negated = builder.apply("add" if sign == negated else "sub", term, core), sign
    return Gradient(core, tuple(common), negated)
