"""A left operand that passes through shared memory on the way to its layout is read there by the MMA itself.

That saves its load, its registers and a barrier. It is done where the right operand is stored by the waves too, since
such an MMA already keeps the next store waiting, while one that reads only rings and registers does not.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from wavegen.ir import Graph, Node, Value
from wavegen.ir.attributes import NAMES
from wavegen.ir.rewrite import Rewriter
from wavegen.layout.buffer import BUFFER, BUFFERS, Buffer
from wavegen.layout.mma_plan import PLAN, Names


def multiply_where_exchanged(graph: Graph) -> Graph:
    multiplier = _Multiplier(graph)
    return multiplier.run(graph) if multiplier.loads else graph


def _exchange_behind(mma: Node, stored: Container[Buffer]) -> tuple[Node, Names] | None:
    """The load that gives the left operand, and the MMA's names for its dims, if the MMA can read that buffer."""
    plan, (left, right, *_) = mma[PLAN], mma[BUFFERS]
    if left or right not in stored or not plan.atom.reads_shared or plan.metadata:
        return None
    rename = mma.inputs[0].made_by("rename")
    load, names = (rename or mma).inputs[0].made_by("load"), rename[NAMES] if rename else ()
    if load is None or (buffer := load[BUFFER]) not in stored or len(load.inputs) > 1 or not buffer.swizzle:
        return None
    may_lie_so = buffer.dtype.bytes == 2 or dict(names).get(buffer.inner, buffer.inner) == plan.depth
    is_plain = buffer == Buffer.swizzled(buffer.name, load.result.tile, buffer.inner)
    return (load, names) if may_lie_so and is_plain else None


class _Multiplier(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.loads: dict[Node, tuple[Node, Names]] = {}
        self.fenced: set[Buffer] = set()
        for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
            stores = (node for node in block.nodes if node.op == "store" and node[BUFFER].stages == 1)
            order = {node[BUFFER]: place for place, node in enumerate(stores)}
            for mma in (node for node in block.nodes if node.op == "mma_chain"):
                if found := _exchange_behind(mma, order):
                    self.loads[mma], left = found, found[0][BUFFER]
                    if order[left] > order[mma[BUFFERS][1] or left]:  # or the right operand's fence serves both
                        self.fenced.add(left)

    def on_store(self, node: Node) -> None:
        self.default(node)
        if node[BUFFER] in self.fenced:
            self.builder.node("proxy_fence")

    def on_mma_chain(self, node: Node) -> Value | list[Value]:
        if node not in self.loads:
            return self.default(node)
        load, names = self.loads[node]
        plan, buffers = replace(node[PLAN], aliases=(names, node[PLAN].aliases[1])), (load[BUFFER], node[BUFFERS][1])
        inputs = self.all([load.inputs[0], *node.inputs[1:]])
        return self.builder.emit("mma_chain", inputs, node.result.type, plan=plan, buffers=buffers)
