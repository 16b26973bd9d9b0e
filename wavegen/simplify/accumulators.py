"""Gives reductions and MMAs one form, however they were spelled: `acc + mma(a, b)` becomes `mma(a, b, acc)`."""

from __future__ import annotations

from wavegen.ir import Graph, Node, Type, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import KIND
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.rewrite import Rewriter
from wavegen.ir.types import FLOAT8


def fuse_accumulators(graph: Graph) -> Graph:
    return _Fuser(graph).run(graph)


class _Fuser(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()
        self.blocks = {node: block for parent in graph.walk() for block in parent.blocks for node in block.nodes}
        self.carried: dict[Value, set[Type]] = {}  # the types of the carried values that each is computed from

    def on_add(self, node: Node) -> Value | list[Value]:
        for value, other in (node.inputs, node.inputs[::-1]):
            source = value.made_by("mma", "reduce")
            if source and self._takes(source, node, other):
                init = self.builder.broadcast(self[other], value.tile) if source.op == "mma" else self[other]
                return self.builder.emit(source.op, [*self.all(source.inputs), init], value.type, **source.attrs)
        return self.default(node)

    on_max = on_min = on_add

    def _takes(self, source: Node, user: Node, init: Value) -> bool:
        if source.get(KIND, "add") != user.op or source.result.type != user.result.type:
            return False
        if self.users[source.result] != [user] or self.blocks.get(source) is not self.blocks.get(user):
            return False
        if source.op == "reduce":
            return len(source.inputs) == 1
        if source.inputs[0].dtype in FLOAT8:  # the instruction's own sum is less precise than the one written
            return False
        # Anything but a carried value, such as a bias, would only hold the MMA up.
        return len(source.inputs) == 2 and init.type in derive(init, _pointwise_inputs, _carried_types, self.carried)


def _pointwise_inputs(value: Value) -> list[Value]:
    return value.node.inputs if value.node and value.node.op in POINTWISE else []


def _carried_types(value: Value, of_inputs: list[set[Type]]) -> set[Type]:
    return set().union(*of_inputs) if value.node else {value.type}
