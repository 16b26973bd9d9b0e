"""A choice between tiles by one scalar becomes a branch, so that only the side that is taken is read and computed."""

from __future__ import annotations

from functools import partial

from wavegen.ir import Block, Graph, Node, Value, f32
from wavegen.ir.opcodes import ELEMENTWISE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .interior import is_worth_a_branch


def branch_around_choices(graph: Graph, job: Job) -> Graph:
    return _Brancher(graph, job).run(graph) if job.allows("interior") else graph


class _Brancher(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.users = job, graph.users()
        self.sides: dict[Node, list[list[Node]]] = {}
        self.deferred: set[Node] = set()
        for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
            for node in reversed(block.nodes):
                if node.op == "select" and not node.inputs[0].dims and node not in self.deferred:
                    sides = [self._work_for(node, value, block) for value in node.inputs[1:]]
                    if any(is_worth_a_branch(inner.result, job) for side in sides for inner in side):
                        self.sides[node] = sides
                        self.deferred.update(*sides)

    def _may_wait(self, node: Node) -> bool:
        unchanging = node.op == "read" and node.attrs["access"].tensor not in self.job.written
        return (unchanging or node.op in ELEMENTWISE) and bool(node.inputs and node.result.dims)

    def _work_for(self, choice: Node, side: Value, block: Block) -> list[Node]:
        """The nodes of the block that serve only this side of the choice."""
        work: dict[Node, None] = {}
        for node in reversed(block.nodes[: block.nodes.index(choice)]):
            if self._may_wait(node):
                outside = [user for user in self.users[node.result] if user not in work]
                if not outside or (outside == [choice] and node.result is side and choice.inputs.count(side) == 1):
                    work[node] = None
        return list(reversed(work))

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
        self.attrs["interior"] = True
        arms = (partial(self._take, node, work, side) for work, side in zip(self.sides[node], node.inputs[1:]))
        return self.builder.branch(self[node.inputs[0]], *arms)
