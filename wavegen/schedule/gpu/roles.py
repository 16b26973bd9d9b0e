"""Splits a kernel with rings in two: a producer that only fills them, and consumers that do all else."""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node, Value, i32
from wavegen.ir.decisions import Decisions
from wavegen.ir.rewrite import Rewriter, has_effect, remove_dead_code
from wavegen.layout.buffer import BUFFER, RING, Buffer


def _is_producers(node: Node) -> bool:
    return RING in node and node.op not in ("wait", "release")


def split_roles(graph: Graph) -> Graph:
    if not any(node.op == "acquire" for node in graph.walk()):
        return _Sharer(graph, set()).run(graph)
    producer = _Sharer(graph, None).run(graph).body
    remove_dead_code(producer, lambda node: _is_producers(node) or node.op == "cluster_barrier")
    awaited = {node[BUFFER] for node in producer.walk() if node.op == "share"}
    consumers = _Sharer(graph, awaited).run(graph).body
    remove_dead_code(consumers, lambda node: node.op == "share" or (has_effect(node) and not _is_producers(node)))
    body = Block(nodes=[Node("roles", [], blocks=[producer, consumers])])
    decisions = Decisions()
    decisions.producer = True
    return Graph(graph.name, graph.level, body, graph.decisions | decisions)


class _Sharer(Rewriter):
    """Copies a graph for the producer, or for consumers that send it the scalars which it `awaits`."""

    def __init__(self, graph: Graph, awaits: set[Buffer] | None) -> None:
        super().__init__()
        shares = [node for node in graph.walk() if node.op == "share"]
        self.awaits = awaits
        self.words = {node: Buffer(f"word{number}", i32, ("word",), (1,), 1) for number, node in enumerate(shares)}

    def on_share(self, node: Node) -> Value:
        word, inputs = self.words[node], self.all(node.inputs)
        if self.awaits is not None and word not in self.awaits:
            return inputs[0]
        return self.builder.emit("share", [] if self.awaits is None else inputs, node.result.type, buffer=word)
