"""Where `mma(g, v) - sum(g * y)` has y equal to v, it must be exactly 0. So both are summed in the order of an MMA.

That is the gradient of a weighted mean in which one weight is 1. At large scores, a rounding error there would be
multiplied by the large inputs.
"""

from __future__ import annotations

from wavegen.formula.builder import FormulaRewriter
from wavegen.formula.formula import Sizes
from wavegen.ir import DType, Graph, Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM, KIND

from .nodes import folded_dim, leaders


def with_dots(graph: Graph, sizes: Sizes, longest: int) -> Graph:
    """`longest` is the most that a kernel can hold of the summed dim."""
    dots: dict[Node, list[Value]] = {}
    for node in graph.body.nodes:
        for first, second in (node.inputs, node.inputs[::-1]) if node.op in ("add", "sub") else ():
            product = first.made_by("mma")
            if product and folded_dim(product) and sizes[product[DIM]] <= longest:
                for term in backward_slice([second], lambda each: each.op in ("add", "sub")):
                    if term.node and (operands := _as_dot(term, product)):
                        dots[term.node] = operands
    return _Dotter(dots).rewritten(graph) if dots else graph


def _exactly(value: Value, dtype: DType) -> Value:
    cast = value.made_by("cast")
    return cast.inputs[0] if cast and value.dtype != dtype else value


def _as_dot(term: Value, product: Node) -> list[Value] | None:
    total, dtype = term.made_by("reduce"), product.inputs[0].dtype
    if not (total and folded_dim(total) and total[KIND] == "add" and total[DIM] == product[DIM] and term.dims):
        return None
    factors = node.inputs if (node := total.inputs[0].made_by("mul")) else []
    operands = sorted((_exactly(each, dtype) for each in factors), key=lambda each: each not in product.inputs)
    is_alike = bool(operands) and all(each.type == operands[0].type for each in operands)
    is_plain = is_alike and operands[0] in product.inputs and leaders(operands) == set(operands[0].dims)
    return operands if is_plain and dtype.is_float and len(term.dims) < len(product.result.dims) else None


class _Dotter(FormulaRewriter):
    def __init__(self, dots: dict[Node, list[Value]]) -> None:
        super().__init__()
        self._dots = dots

    def on_reduce(self, node: Node) -> Value | list[Value]:
        if node not in self._dots:
            return self.default(node)
        return self.builder.emit("dot", self.all(self._dots[node]), node.result.type, dim=node[DIM])
