"""A choice between tiles by one scalar becomes a branch, so that only the side that is taken is read and computed."""

from __future__ import annotations

from collections import Counter
from functools import partial

from wavegen.ir import Graph, Node, Value, f32
from wavegen.ir.opcodes import ELEMENTWISE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.schedule.interior import is_worth_a_branch
from wavegen.simplify.access import ACCESS


def branch_around_choices(graph: Graph, job: Job) -> Graph:
    return _Brancher(graph, job).run(graph) if job.allows("interior") else graph


class _Brancher(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.sides: dict[Node, list[list[Node]]] = {}
        self.deferred: set[Node] = set()
        decided: set[Node] = set()  # a choice within a side goes with that side, whether or not it gets a branch
        for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
            places = {node: place for place, node in enumerate(block.nodes)}
            for node in reversed(block.nodes):
                if node.op == "select" and not node.inputs[0].dims and node not in decided:
                    sides = [self._work_for(value, places) for value in node.inputs[1:]]
                    decided.update(*sides)
                    if any(is_worth_a_branch(inner.result, job) for side in sides for inner in side):
                        self.sides[node] = sides
                        self.deferred.update(*sides)

    def _may_wait(self, node: Node) -> bool:
        unchanging = node.op == "read" and node[ACCESS].tensor not in self.job.written
        return (unchanging or node.op in ELEMENTWISE) and bool(node.inputs and node.result.dims)

    def _work_for(self, side: Value, places: dict[Node, int]) -> list[Node]:
        """The nodes of the block that serve only this side of a choice."""
        uses: Counter[Value] = Counter()
        work, pending = [], [side]
        while pending:
            uses[value := pending.pop()] += 1
            if value.node in places and uses[value] == len(self.users[value]) and self._may_wait(value.node):
                work.append(value.node)
                pending += value.node.inputs
        return sorted(work, key=places.__getitem__)

    def visit(self, node: Node) -> None:
        if node not in self.deferred:
            super().visit(node)

    def _take(self, choice: Node, work: list[Node], side: Value) -> list[Value]:
        for node in work:
            super().visit(node)
        value = self.builder.broadcast(self[side], choice.result.tile)
        if work and value.dtype == f32:  # LLVM would turn a branch around mere arithmetic back into selects
            return self.builder.node("pin", [value], [value.type]).results
        return [value]

    def on_select(self, node: Node) -> list[Value]:
        if node not in self.sides:
            return self.default(node)
        self.decisions.interior = True
        arms = (partial(self._take, node, work, side) for work, side in zip(self.sides[node], node.inputs[1:]))
        return self.builder.branch(self[node.inputs[0]], *arms)
