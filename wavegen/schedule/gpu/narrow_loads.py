"""Keeps a tile's narrow loads in flight together.

Each has a predicate, and a thread has only seven. So ptxas would use up a few loads at a time, and wait for memory
between them. A `pin` keeps the uses below the last load. Another makes a write check its range anew, where ptxas would
keep each of the loads' predicates in a register.
"""

from __future__ import annotations

import math

from wavegen.ir import Graph, Node, Value, boolean, i32
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import Layout, layout_of
from wavegen.simplify.access import ACCESS

_PREDICATES = 7
_MOST_LOADS = 32  # each holds a register; so many are a thread's usual share of a tile


def pin_narrow_loads(graph: Graph, job: Job) -> Graph:
    """MMAs have no registers to spare, and what a loop carries to its next step is not used in this one."""
    if job.target.serial or any(node.op in ("mma_chain", "mma_start", "fma_chain") for node in graph.walk()):
        return graph
    users = graph.users()
    reads = {
        node
        for node in graph.walk()
        if node.op == "read" and _in_pieces(node) and not any(user.blocks for user in users[node.result])
    }
    return _Pinner(reads).run(graph) if reads else graph


def _in_pieces(node: Node) -> Layout | None:
    """The layout with a fragment for each access, if those are many and take a register each."""
    access, value = node[ACCESS], (node.results or node.inputs)[0]
    if access.along not in value.dims or value.dtype == boolean or not any(axis.checked for axis in access.axes):
        return None
    layout = layout_of(value.tile)
    length = math.gcd(layout.run(access.along), access.width)
    if length * value.dtype.bytes > 4 or not _PREDICATES < layout.registers // length <= _MOST_LOADS:
        return None
    return Layout.of(dict(zip(layout.dims, layout.digits)), [(access.along, length)])


class _Pinner(Rewriter):
    def __init__(self, reads: set[Node]) -> None:
        super().__init__()
        self.reads = reads

    def on_read(self, node: Node) -> list[Value]:
        builder, (value,) = self.builder, self.default(node)
        if node not in self.reads or not (pieces := _in_pieces(node)):
            return [value]
        value = builder.emit("convert", [value], pieces.tile(value.dtype))  # to pack them would be a use
        return [builder.emit("convert", builder.node("pin", [value], [value.type]).results, node.result.type)]

    def on_write(self, node: Node) -> list[Value]:
        inputs = self.all(node.inputs)
        for place, axis in enumerate(node[ACCESS].axes if _in_pieces(node) else (), 2):
            if axis.checked and axis.walk and not (base := inputs[place]).dims and base.dtype == i32:
                inputs[place] = self.builder.emit("pin", [base], base.type, renews=True)
        return self.builder.node("write", inputs, [value.type for value in node.results], **node.attrs).results
