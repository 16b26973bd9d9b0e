"""A cheaper erf where only its absolute error counts, as in GELU's `1 + erf(x)`."""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value
from wavegen.ir.rewrite import Rewriter

# A minimax fit of log2(erfc(x)) / x on [0, 4], the lowest power first. The erf from it is within 8e-8.
_COEFFICIENTS = (-1.62791373, -0.918328634, -0.148963721, 0.0294526277, -0.00230235466, -0.00046151661, 0.000100210893)
_SATURATED = 4.0  # from here on, erf rounds to 1


def simplify_erf(graph: Graph) -> Graph:
    return _Erf(graph).run(graph) if any(node.op == "erf" for node in graph.walk()) else graph


def _adds_one(node: Node) -> bool:
    return node.op in ("add", "sub") and any(abs(value.constant or 0) >= 1 for value in node.inputs)


class _Erf(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()

    def on_erf(self, node: Node) -> Value | list[Value]:
        if not all(map(_adds_one, self.users[node.result])):
            return self.default(node)
        builder, x = self.builder, self[node.inputs[0]]
        magnitude = builder.apply("min", builder.apply("abs", x), _SATURATED)
        total = builder.constant(_COEFFICIENTS[-1], x.dtype)
        for coefficient in _COEFFICIENTS[-2::-1]:
            total = builder.apply("fma", total, magnitude, coefficient)
        result = builder.sub(1, builder.apply("exp2", builder.mul(total, magnitude)))
        return builder.select(builder.apply("lt", x, 0), builder.apply("neg", result), result)
