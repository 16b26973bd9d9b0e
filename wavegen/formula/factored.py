"""A gradient, kept as a product for as long as possible.

A factor stays outside each sum whose dim it lacks, and outside a sum of gradients that share it. So a scale is applied
once, after an MMA, and `dP / total - delta / total` is computed as `(dP - delta) / total`, which cancels.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from wavegen.ir import Value, f32
from wavegen.ops.context import current

from .builder import FormulaBuilder, dims_of


def building() -> FormulaBuilder:
    builder = current().builder
    assert isinstance(builder, FormulaBuilder)
    return builder


def product_of(factors: Iterable[Value]) -> Value:
    """The smallest go first, so that few elements are multiplied."""
    builder = building()
    return reduce(builder.mul, sorted(factors, key=lambda factor: len(factor.dims)), builder.constant(1, f32))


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
        return replace(self, factors=(*self.factors, *factors))

    def value(self) -> Value:
        factors = (*self.factors, building().constant(-1, f32)) if self.negated else self.factors
        return building().mul(self.core, product_of(factors))

    def split(self, dims: Iterable[str]) -> tuple[list[Value], tuple[Value, ...]]:
        """The factors that vary along one of the dims, and the others."""
        inside = [factor for factor in self.factors if not set(factor.dims).isdisjoint(dims)]
        return inside, tuple(factor for factor in self.factors if factor not in inside)

    def where(self, condition: Value, holds: bool = True) -> Gradient:
        """Elsewhere it is 0, even if a factor is not finite."""
        kept, zero = self.value(), building().constant(0, f32)
        return Gradient(building().select(condition, *((kept, zero) if holds else (zero, kept))))

    def summed(self, dim: str) -> Gradient:
        builder = building()
        if dim not in self.dims:
            return self.times(builder.cast(builder.size(dim), f32))
        inside, outside = self.split([dim])
        if dim not in self.core.dims:
            return Gradient(self.core, (*outside, builder.reduce("add", product_of(inside), dim)), self.negated)
        return Gradient(builder.reduce("add", builder.mul(self.core, product_of(inside)), dim), outside, self.negated)


def total(gradients: Sequence[Gradient]) -> Gradient:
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
