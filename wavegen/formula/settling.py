"""A value that is compared with its own elements, as in `s == max(s)`, must have the same bits on both sides.

Two kernels, or two passes, may each compute it, and add or fuse in different orders. So it is *settled*: computed once.
"""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value, f32
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import KIND
from wavegen.ir.opcodes import COMPARISONS

from .builder import FormulaRewriter, Wrapper

_ROUNDED_IN_ANY_WAY = ("mul", "fma", "mma", "reduce", "cumsum", "scan")
_PICKS_ACROSS = ("reduce", "argmax", "argmin", "topk", "lookup", "scan")
_PICKS_IN_PLACE = ("cast", "broadcast", "repeat", "detach", "select", "max", "min", "neg", "abs")


def is_unsettled(value: Value) -> bool:
    """Whether its bits may depend on the kernel that computes it."""
    sources = () if value.made_by("settled") else backward_slice([value])
    return any(each.made_by(*_ROUNDED_IN_ANY_WAY) for each in sources if each.dtype.is_float)


def _picks(node: Node) -> bool:
    """Whether each element of its first result is one of its inputs' elements, but for its sign and its dtype."""
    return node.op in (*_PICKS_ACROSS, *_PICKS_IN_PLACE) and node.get(KIND) != "add"


def _picked(value: Value) -> set[Value]:
    return set(backward_slice([value], lambda node: _picks(node) and node.results[0].dtype.is_float))


def is_picked_from_settled(value: Value) -> bool:
    """Another pass must then pick it again, from its own copy."""
    return value.dtype.is_float and any(each.made_by("settled") for each in _picked(value))


def settle_compared(graph: Graph) -> Graph:
    compared: set[Value] = set()
    for node in graph.body.nodes:
        if node.op in COMPARISONS and node.inputs[0].dtype.is_float:
            first, second = map(_picked, node.inputs)
            if any(value.node and _picks(value.node) and value.made_by(*_PICKS_ACROSS) for value in first ^ second):
                shared = (value for value in first & second if value.node and not _picks(value.node))
                compared.update(value for value in shared if value.dtype.is_float and is_unsettled(value))
    return Wrapper("settled", compared).rewritten(graph) if compared else graph


class Rounder(FormulaRewriter):
    """A maximum saw its operand rounded. When that is computed again, it must not fuse with the subtraction."""

    def __init__(self, rounded: set[Value]) -> None:
        super().__init__()
        self._rounded = rounded

    def on_mul(self, node: Node) -> Value | list[Value]:
        if node.result not in self._rounded or node.result.dtype != f32:
            return self.default(node)
        return self.builder.emit("fma", [*self.all(node.inputs), self.builder.constant(-0.0, f32)], node.result.type)
