"""The scale of 8-bit scores waits until after their maximum, and joins the FMA before the exponential.

Such MMAs are over too soon to hide a multiplication of each score. Rounding keeps the order of the scores under a
positive scale, so the peak has the same bits. Any other scale is applied at once, in a branch.
"""

from __future__ import annotations

import math

from wavegen.ir import Graph, Node, Tile, Value, boolean
from wavegen.ir.attributes import KIND
from wavegen.ir.rewrite import Rewriter
from wavegen.layout.buffer import buffers_of

_LARGEST = 2.0**50  # of a scale or a rate, and its reciprocal the least, so that their product is a normal number


def scale_in_exponents(graph: Graph) -> Graph:
    if not any(node.op == "rare_sub" for node in graph.walk()):
        return graph
    scaler = _Scaler(graph)
    return scaler.run(graph) if scaler.scalings else graph


def _masking(value: Value) -> tuple[Value, set[Node]] | None:
    """What a mask with -inf takes, and the mask's nodes."""
    branch = value.made_by("if")
    masked, plain = (block.results[branch.results.index(value)] for block in branch.blocks) if branch else (value, None)
    select = masked.made_by("select")
    if not select or select.inputs[2].constant != -math.inf or plain not in (None, select.inputs[1]):
        return None
    return select.inputs[1], {select, branch or select}


def _scales_quick_product(node: Node) -> bool:
    product = node.inputs[0].made_by("mma_chain")
    is_quick = product and all(buffer.dtype.bytes == 1 for buffer in buffers_of(product))
    return bool(is_quick) and not node.inputs[1].dims and node.inputs[2].constant == 0


class _Scaler(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()
        self.scalings: dict[Node, Node] = {}  # for the scaling itself, and for each node that takes its scores
        self.scales: dict[Node, Value] = {}  # what each has left to apply
        for node in graph.walk():
            if node.op == "rare_sub" and len(node.inputs) == 3:
                self._search(node)

    def _search(self, shift: Node) -> None:
        scores, (exponent, *others) = shift.inputs[0], self.users[shift.result]
        rate = exponent.inputs[1].constant if exponent.op == "fma" and not others else None
        peaks = [user for user in self.users[scores] if user is not shift]
        if not (rate and 1 / _LARGEST < rate < _LARGEST and all(self._is_maximum(peak, scores) for peak in peaks)):
            return
        while (masking := _masking(scores)) and masking[1].issuperset(self.users[masking[0]]):
            scores = masking[0]
        if (scaling := scores.made_by("fma")) and _scales_quick_product(scaling):
            self.scalings |= dict.fromkeys([scaling, *peaks, shift, exponent], scaling)

    def _is_maximum(self, node: Node, scores: Value) -> bool:
        is_reduction = node.op == "reduce" and node[KIND] == "max" and node.inputs[0] is scores
        return is_reduction and all(initial.type == node.result.type for initial in node.inputs[1:])

    def _scaled(self, scores: Value, scale: Value) -> Value:
        """As an FMA, which fuses with no subtraction."""
        return self.builder.apply("fma", scores, scale, -0.0)

    def _pinned(self, value: Value) -> list[Value]:
        """Or LLVM would make selects of a branch."""
        return self.builder.node("pin", [value], [value.type]).results

    def on_fma(self, node: Node) -> Value | list[Value]:
        if node not in self.scalings:
            return self.default(node)
        builder, scaling, (scores, factor, offset) = self.builder, self.scalings[node], self.all(node.inputs)
        if node is not scaling:
            (shift,) = (value.node for value in node.inputs[:1] if value.node)
            rate = builder.select(self[shift.inputs[2]], builder.mul(factor, self.scales[scaling]), factor)
            return builder.emit("fma", [scores, rate, offset], node.result.type)
        can_wait = builder.all([builder.apply("lt", 1 / _LARGEST, factor), builder.apply("lt", factor, _LARGEST)])
        self.scales[node] = builder.select(can_wait, factor, 1)
        return builder.branch(
            builder.negate(can_wait), lambda: self._pinned(self._scaled(scores, factor)), lambda: [scores]
        )

    def on_reduce(self, node: Node) -> Value | list[Value]:
        if node not in self.scalings:
            return self.default(node)
        builder, (scores, *initial) = self.builder, self.all(node.inputs)
        peak = self._scaled(
            builder.emit("reduce", [scores], node.result.type, **node.attrs), self.scales[self.scalings[node]]
        )
        return builder.apply("max", peak, *initial) if initial else peak

    def on_rare_sub(self, node: Node) -> list[Value]:
        if node not in self.scalings:
            return self.default(node)
        builder, (scores, peak, mild) = self.builder, self.all(node.inputs)

        def shifted() -> list[Value]:
            (scale,) = self._pinned(builder.select(mild, 1, self.scales[self.scalings[node]]))
            return [builder.sub(self._scaled(scores, scale), builder.select(mild, 0, peak))]

        return builder.branch(builder.emit("vote", [builder.negate(mild)], Tile(boolean)), shifted, lambda: [scores])
