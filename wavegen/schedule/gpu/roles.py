"""Splits a kernel with rings in two: a producer that only fills them, and consumers that do all else."""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node, Tile, Value, i32
from wavegen.ir.decisions import Decisions
from wavegen.ir.rewrite import Rewriter, has_effect, remove_dead_code
from wavegen.layout.buffer import BUFFER, RING, Buffer, Ring

_RELAYED_AHEAD = 2  # stages


def _is_producers(node: Node) -> bool:
    return RING in node and node.op not in ("wait", "release")


def split_roles(graph: Graph) -> Graph:
    if not any(node.op == "acquire" for node in graph.walk()):
        return _Sharer(graph, set()).run(graph)
    producer, rings = _Sharer(graph, None).run(graph).body, {node[RING] for node in graph.walk() if RING in node}
    remove_dead_code(
        producer, lambda node: (_is_producers(node) and node[RING] in rings) or node.op == "cluster_barrier"
    )
    passed = {node[BUFFER] for node in producer.walk() if node.op in ("share", "post")}
    consumers = _Sharer(graph, passed).run(graph).body
    remove_dead_code(consumers, lambda node: node.op == "share" or (has_effect(node) and not _is_producers(node)))
    body = Block(nodes=[Node("roles", [], blocks=[producer, consumers])])
    decisions = Decisions()
    decisions.producer = True
    return Graph(graph.name, graph.level, body, graph.decisions | decisions)


class _Sharer(Rewriter):
    """Copies a graph for the producer, or for the consumers. Only the words that the producer needs are `passed`."""

    def __init__(self, graph: Graph, passed: set[Buffer] | None) -> None:
        super().__init__()
        self.passed = passed
        self.words = {
            node: Buffer(f"word{number}", i32, ("word",), (count := len(node.inputs),), count, stages=stages)
            for number, node in enumerate(node for node in graph.walk() if node.op in ("share", "relay"))
            for stages in [_RELAYED_AHEAD if node.op == "relay" else 1]
        }

    def on_share(self, node: Node) -> Value:
        word, inputs = self.words[node], self.all(node.inputs)
        if self.passed is not None and word not in self.passed:
            return inputs[0]
        return self.builder.emit("share", [] if self.passed is None else inputs, node.result.type, buffer=word)

    def on_relay(self, node: Node) -> list[Value]:
        """Through a ring, so that the producer need not wait for the consumers."""
        builder, buffer, words = self.builder, self.words[node], self.all(node.inputs)
        ring, types = Ring(f"{buffer.name}_ring", buffer.stages), [word.type for word in words]
        if self.passed is None:
            stage = builder.emit("acquire", [], Tile(i32), ring=ring)
            return builder.node("post", [stage, *words], types, ring=ring, buffer=buffer).results
        if buffer in self.passed:
            words = builder.node(
                "fetch", [builder.emit("wait", [], Tile(i32), ring=ring)], types, buffer=buffer
            ).results
            builder.node("release", [builder.all([])], ring=ring)
        return words
