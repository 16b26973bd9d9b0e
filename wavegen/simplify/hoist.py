"""Moves what a loop does not change out of it, so that it is loaded once and may bound the loop."""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import defined_in
from wavegen.ir.attributes import DIM, TENSOR
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job


def hoist_invariants(graph: Graph, job: Job) -> Graph:
    copy = Rewriter().run(graph)
    _hoist_within(copy.body, job)
    return Rewriter().run(copy)  # shares what has become equal


def _hoist_within(block: Block, job: Job) -> None:
    nodes: list[Node] = []
    for node in block.nodes:
        for child in node.blocks:
            _hoist_within(child, job)
        if node.op == "iterate":
            body, varying, staying = node.blocks[0], defined_in(node), []
            for inner in body.nodes:
                if _is_invariant(inner, node[DIM], varying, job):
                    nodes.append(inner)
                    varying.remove(inner.result)
                else:
                    staying.append(inner)
            body.nodes = staying
        nodes.append(node)
    block.nodes = nodes


def _is_invariant(node: Node, dim: str, varying: set[Value], job: Job) -> bool:
    # Reductions stay, since the loop's condition may mask them. A read is always in range or guarded.
    if node.op not in PURE and (node.op != "read" or job.storage(node[TENSOR]) in job.written):
        return False
    named = [node[DIM]] if node.op == "index" else node.result.dims
    return dim not in map(job.traced.leader, named) and varying.isdisjoint(node.inputs)
