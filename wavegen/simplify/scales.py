"""Joins the factors of a quantised product: `mma(a, b) * row_scales * block_scale` takes one multiplication an element.

The scales' own product could leave the range of f32 where the whole does not. A sum of 8-bit products lies within 2^-32
and about 2^45, so that shows only in results beyond 2^90 or below 2^-80, and in 0 times an overflow.
"""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value
from wavegen.ir.rewrite import Rewriter


def join_scales(graph: Graph) -> Graph:
    return _Joiner(graph).run(graph) if any(_is_quantised(node) for node in graph.walk()) else graph


def _is_quantised(node: Node | None) -> bool:
    if node and node.op == "cast" and node.inputs[0].dtype.kind == "int":
        node = node.inputs[0].node
    return node is not None and node.op == "mma" and len(node.inputs) == 2 and node.inputs[0].dtype.bytes == 1


class _Joiner(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()

    def on_mul(self, node: Node) -> Value | list[Value]:
        for scaled, second in (node.inputs, node.inputs[::-1]):
            inner = self[scaled].made_by("mul")
            if inner is None or self.users[scaled] != [node] or not scaled.dtype.is_float:
                continue
            for product, first in (inner.inputs, inner.inputs[::-1]):
                if _is_quantised(product.node) and {*first.dims, *second.dims} < set(product.dims):
                    return self.builder.mul(product, self.builder.mul(first, self[second]))
        return self.default(node)
