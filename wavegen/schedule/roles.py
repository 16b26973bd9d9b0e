"""Splits a kernel with rings in two: a producer that only fills them, and consumers that do all else."""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node
from wavegen.ir.rewrite import Rewriter, has_effect, remove_dead_code

_PRODUCER_ONLY = ("acquire", "fill")


def split_roles(graph: Graph) -> Graph:
    if not any(node.op == "fill" for node in graph.walk()):
        return graph
    producer, consumers = Rewriter().run(graph).body, Rewriter().run(graph).body
    remove_dead_code(producer, lambda node: node.op in (*_PRODUCER_ONLY, "cluster_barrier"))
    remove_dead_code(consumers, lambda node: has_effect(node) and node.op not in _PRODUCER_ONLY)
    body = Block(nodes=[Node("roles", [], blocks=[producer, consumers])])
    return Graph(graph.name, graph.level, body, graph.attrs | {"producer": True})
