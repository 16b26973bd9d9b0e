"""Work whose result gets a mask starts from values that have that mask already, if there are such.

The two agree wherever the mask keeps anything. The plain value then ends at its own mask, and is not held in registers
beside its masked copy.
"""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.opcodes import ELEMENTWISE
from wavegen.ir.rewrite import Rewriter


def reuse_masked_values(graph: Graph) -> Graph:
    reuser = _Reuser(graph)
    return reuser.run(graph) if reuser.repeats else graph


class _Reuser(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.users = graph.users()
        self.repeats: dict[Node, tuple[list[Node], dict[Value, Value]]] = {}  # work to do again, and on what instead
        for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
            self._search(block)

    def _search(self, block: Block) -> None:
        places = {node: place for place, node in enumerate(block.nodes)}
        masked: dict[tuple[Value, ...], Value] = {}
        for mask in (node for node in block.nodes if node.op == "mask"):
            work, stand_ins, pending = [], {}, mask.inputs[:1]
            while pending:
                value = pending.pop()
                if (node := value.node) in places and node.op in ELEMENTWISE and len(self.users[value]) == 1:
                    work.append(node)
                    pending += node.inputs
                elif work and (other := masked.get((value, *mask.inputs[1:]))) and other.type == value.type:
                    stand_ins[value] = other
            if stand_ins:
                self.repeats[mask] = sorted(work, key=places.__getitem__), stand_ins
            masked.setdefault(tuple(mask.inputs), mask.result)

    def on_mask(self, node: Node) -> list[Value]:
        work, stand_ins = self.repeats.get(node, ([], {}))
        for inner in work:
            self.builder.location, inputs = inner.location, self.all(stand_ins.get(x, x) for x in inner.inputs)
            self.bind(inner.results, [self.builder.emit(inner.op, inputs, inner.result.type, **inner.attrs)])
        self.builder.location = node.location
        return self.default(node)
