"""Consumers that only count the steps of two nested loops take them as one, so their MMAs do not drain in between.

A convolution's do, once the producer has taken over all addresses.
"""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value, i64
from wavegen.ir.analysis import carried_values, initial_values
from wavegen.ir.attributes import DIM
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter


def merge_nests(graph: Graph) -> Graph:
    """The innermost pairs first."""
    while nests := _find_nests(graph):
        graph = _Merger(nests).run(graph)
    return graph


def _find_nests(graph: Graph) -> dict[Node, Node]:
    """The inner loop of each outer one."""
    loops = [node for node in graph.walk() if node.op == "for" and DIM in node] if graph.decisions.producer else []
    users, nests = graph.users() if len(loops) > 1 else {}, {}
    for outer in loops:
        body = outer.blocks[0]
        work = [node for node in body.nodes if node.op not in PURE]
        if len(work) != 1 or (inner := work[0]).op != "for" or any(node.op == "for" for node in inner.blocks[0].walk()):
            continue
        carried = carried_values(outer)
        only_counts = all(
            not users[loop.blocks[0].arguments[0]] and loop.inputs[2].constant == 1 for loop in (outer, inner)
        )
        hands_on = (initial_values(inner), inner.results) == (carried, body.results)
        if only_counts and hands_on and all(len(users[value]) == 1 for value in (*carried, *inner.results)):
            nests[outer] = inner
    return nests


class _Merger(Rewriter):
    def __init__(self, nests: dict[Node, Node]) -> None:
        super().__init__()
        self.nests = nests

    def _steps(self, loop: Node) -> Value:
        start, stop = (self.builder.cast(bound, i64) for bound in self.all(loop.inputs[:2]))
        return self.builder.apply("max", self.builder.sub(stop, start), 0)

    def on_for(self, outer: Node) -> list[Value]:
        if not (inner := self.nests.get(outer)):
            return self.default(outer)
        for node in outer.blocks[0].nodes:
            if node is not inner:
                self.visit(node)
        steps, initial = self.builder.mul(self._steps(outer), self._steps(inner)), self.all(initial_values(outer))
        self.builder.location = inner.location
        return self.builder.loop(0, steps, 1, initial, lambda *each: self.inline(inner.blocks[0], each), **inner.attrs)
