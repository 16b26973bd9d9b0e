"""Rewrites that let a sum share a pass with the reductions that it depends on.

A value is *late* if it comes from a reduction along the sum's own dim, and so is known only after a pass. A factor may
leave a sum only where that changes no infinity and no NaN, so only late ones do: that is what saves a pass.
"""

from __future__ import annotations

from collections.abc import Collection

from wavegen.algebra.bounds import Bounds, is_shifted, unrounded
from wavegen.algebra.products import Factor, Product, as_product, magnitude
from wavegen.algebra.rescaling import summed_operands
from wavegen.ir import Graph, Node, Value, bf16, f32
from wavegen.ir.analysis import backward_slice, derive, joined_by
from wavegen.ir.attributes import DIM, GROUP, KIND
from wavegen.ir.divided import undivided

from .builder import FormulaRewriter, dims_of, tile
from .scales import apply_scales_late
from .takes import take_before_shifting

_LOGARITHMS = {"exp": "log", "exp2": "log2"}


def normalised(graph: Graph, positive: frozenset[str] = frozenset(), empty: Collection[str] = ()) -> Graph:
    """No factor leaves a sum along one of the `empty` dims: that is 0 whatever the factor."""
    graph = apply_scales_late(take_before_shifting(graph), Bounds(positive))
    return _Normaliser(Bounds(positive), empty).rewritten(graph)


class _Normaliser(FormulaRewriter):
    def __init__(self, bounds: Bounds, empty: Collection[str]) -> None:
        super().__init__()
        self._bounds, self._empty = bounds, empty
        self._reduced: dict[Value, frozenset[str]] = {}

    def on_exp(self, node: Node) -> Value | list[Value]:
        """`exp(x - (peak + log(total)))` is `exp(x - peak) / total`, and so is `exp(x - peak - log(total))`."""
        builder = self.builder
        if difference := self[node.inputs[0]].made_by("sub"):
            x, shift = difference.inputs
            parts = pair.inputs if (pair := shift.made_by("add")) else [shift]
            for at, part in enumerate(parts):
                logarithm = part.made_by(_LOGARITHMS[node.op])
                if logarithm and self._bounds.of(logarithm.inputs[0])[0] >= 1:
                    weight = builder.apply(node.op, builder.sub(x, parts[1 - at]) if pair else x)
                    if self._bounds.magnitude(weight) <= 1:
                        return builder.spread(builder.apply("div", weight, logarithm.inputs[0]), node.result.dims)
        return self.default(node)

    on_exp2 = on_exp

    def on_reduce(self, node: Node) -> Value | list[Value]:
        builder, dim, operands = self.builder, node[DIM], self.all(summed_operands(node))
        product = as_product(operands, dim)
        is_plain = GROUP not in node and undivided(dim) not in self._empty
        if not (is_plain and any(self._is_late(each.value, dim) for each in product.factors)):
            return self.default(node)
        moved = [each for each in product.factors if dim not in each.value.dims and self._is_late(each.value, dim)]
        is_apart = product.parts.isdisjoint(each.value for each in product.factors)  # no part is a divisor too
        if not (is_apart and all(self._may_move(each, moved, product, dim) for each in moved)):
            moved = []
        operands = [self._without(operand, {each.value for each in moved}, product) for operand in operands]
        type = tile(f32, dims_of(operands) - {dim})
        result = builder.emit(node.op, operands, type, **node.attrs)
        # `where(mask, softmax(...), 0)` is how a row with nothing kept gets 0. Its NaN must not come back.
        anywhere = self._anywhere(product, dim)
        result = builder.select(anywhere, result, 0)
        for factor in moved:
            scale = builder.select(anywhere, builder.cast(factor.value, f32), 1)
            result = builder.apply("div" if factor.divides else "mul", result, scale)
        return builder.spread(result, node.result.dims)

    on_mma = on_reduce

    def _is_late(self, value: Value, dim: str) -> bool:
        def rule(each: Value, inputs: list[frozenset[str]]) -> frozenset[str]:
            own = [node[DIM]] if (node := each.made_by("reduce", "mma")) else []
            return frozenset(own).union(*inputs)

        return dim in derive(value, lambda each: each.node.inputs if each.node else (), rule, self._reduced)

    def _may_move(self, factor: Factor, moved: list[Factor], product: Product, dim: str) -> bool:
        """What stays must be weighted by something in [0, 1], which the factor only makes smaller or normalises."""
        bounds = self._bounds
        staying = (each.value for each in product.factors if dim in each.value.dims and not each.divides)
        weights = {value for value in staying if bounds.of(value)[0] >= 0 and bounds.magnitude(value) <= 1}
        if weights and magnitude(factor, bounds) <= 1:
            return product.tolerates_scaling(factor, moved, bounds)
        # Under a rate that may be negative, weights can exceed 1. They then overflow about where their total does.
        weights |= {each.value for each in product.factors if is_shifted(each.value)}
        parts = joined_by("add", unrounded(factor.value))
        sums = (node for part in parts if (node := part.made_by("reduce")) and node[KIND] == "add" and node[DIM] == dim)
        return (
            factor.divides
            and any(unrounded(node.inputs[0]) in weights for node in sums)
            and all(bounds.of(part)[0] >= 0 for part in parts)
            and all(cast.dtype == bf16 for cast in factor.casts)
        )

    def _without(self, operand: Value, moved: set[Value], product: Product) -> Value:
        def rule(value: Value, inputs: list[Value]) -> Value:
            if value in moved:
                return self.builder.constant(1, value.dtype)
            if not (value.node and inputs) or inputs == value.node.inputs:
                return value
            is_whole = value.node.op == "div" and inputs[1].constant == 1
            return inputs[0] if is_whole else self.builder.pointwise(value.node, inputs)

        def sources(value: Value) -> list[Value]:
            return value.node.inputs if value.node and value in product.parts else []

        return self.builder.spread(derive(operand, sources, rule), set(operand.dims) - dims_of(moved))

    def _anywhere(self, product: Product, dim: str) -> Value:
        """Whether a row has a term that is not chosen to be 0.

        Dropout is taken to leave one, unless the factors depend on its numbers too, which may then empty their row.
        """
        builder, kept, pending = self.builder, [], product.conditions[::-1]
        behind = set(backward_slice(factor.value for factor in product.factors))
        while pending:
            condition, holds = pending.pop()
            if all(value in behind for value in backward_slice([condition]) if value.made_by("random")):
                kept.append(condition if holds else builder.negate(condition))
            elif joined := condition.made_by("and" if holds else "or"):
                pending += [(each, holds) for each in joined.inputs]
        return builder.reduce("or", builder.all(kept), dim) if kept else builder.all([])
