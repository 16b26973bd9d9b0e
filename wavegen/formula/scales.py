"""`x * scale - max(x * scale)` as `(x - max(x)) * scale`, so that the scale joins that of the exponential.

That holds for a positive scale. So a scale is split into two, of which one is 1: a positive one applies late, and any
other early. Where its sign is known, the choice folds away.
"""

from __future__ import annotations

import math

from wavegen.algebra.bounds import Bounds
from wavegen.ir import Graph, Node, Value, f32
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM, GROUP, KIND
from wavegen.ir.folding import as_dtype

from .builder import FormulaRewriter

# Between these, no product with log2(e) flushes to 0 or overflows.
_LEAST, _MOST = as_dtype(1e-30, f32), as_dtype(1e30, f32)
_BASES = 16  # nor does one with a further factor up to this, or down to its reciprocal


def apply_scales_late(graph: Graph, bounds: Bounds) -> Graph:
    return _Scaler(graph, bounds).rewritten(graph)


def _scalar_and_tile(x: Value) -> list[Value]:
    """A product's factors, that with fewer dims first."""
    return sorted(product.inputs, key=lambda each: len(each.dims)) if (product := x.made_by("mul")) else [x, x]


class _Scaler(FormulaRewriter):
    def __init__(self, graph: Graph, bounds: Bounds) -> None:
        super().__init__()
        self._users, self._results, self._bounds = graph.users(), graph.body.results, bounds

    def on_le(self, node: Node) -> Value | list[Value]:
        return self._at_most(*self.all(node.inputs)) if self._is_choice(node) else self.default(node)

    def _is_choice(self, node: Node) -> bool:
        return (
            not node.result.dims
            and node.op == "le"
            and (node.inputs[0].constant == _LEAST or node.inputs[1].constant == _MOST)
        )

    def _at_most(self, a: Value, b: Value) -> Value:
        is_known = self._bounds.of(a)[1] <= self._bounds.of(b)[0]
        return self.builder.all([]) if is_known else self.builder.apply("le", a, b)

    def on_sub(self, node: Node) -> Value | list[Value]:
        x, peak = node.inputs
        reduction, masks = peak.made_by("reduce"), []
        if not (reduction and reduction[KIND] == "max" and reduction.inputs[0] is x and GROUP not in reduction):
            return self.default(node)
        # A change of base, as by `* log2(e)`, may follow the masks.
        factor, rest = _scalar_and_tile(x)
        is_rebased = rest is not x and not rest.made_by("mma", "tanh") and 1 / _BASES < (factor.constant or 0) < _BASES
        base, x = (factor.constant or 1, rest) if is_rebased else (1, x)
        while (mask := x.made_by("select")) and -math.inf in (arm.constant for arm in mask.inputs[1:]):
            masks.append(mask)
            x = mask.inputs[1 if mask.inputs[2].constant == -math.inf else 2]
        # Any other operand may be exact, or so large that its product is meant to overflow.
        scale, scores = _scalar_and_tile(x)
        if scale.dims or not scores.made_by("mma", "tanh") or self._users[peak] != [node] or peak in self._results:
            return self.default(node)
        if any(each.made_by("read") or (each.node and self._is_choice(each.node)) for each in backward_slice([scale])):
            return self.default(node)
        builder, (least, most) = self.builder, (self.builder.constant(each, f32) for each in (_LEAST, _MOST))
        is_late = builder.all([self._at_most(least, self[scale]), self._at_most(self[scale], most)])
        x = builder.mul(self[scores], builder.select(is_late, 1, self[scale]))
        for mask in reversed(masks):
            x = builder.select(
                self[mask.inputs[0]], *(x if arm.constant is None else -math.inf for arm in mask.inputs[1:])
            )
        x = builder.spread(x, node.inputs[0].dims)
        rate = builder.mul(builder.select(is_late, self[scale], 1), base)
        rate = builder.clamp(rate, *(builder.mul(end, base) for end in (least, most)))  # shows that -inf stays -inf
        return builder.mul(builder.sub(x, builder.reduce("max", x, reduction[DIM])), rate)
