"""A cluster's merges: each workgroup leaves its part in its shared memory, where the others load it."""

from __future__ import annotations

from dataclasses import replace

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.attributes import BY_ALL, RANK
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer


def merge_in_cluster(graph: Graph, job: Job) -> Graph:
    return _Merger(graph, splits).run(graph) if (splits := job.schedule.splits or 1) > 1 else graph


class _Merger(Rewriter):
    def __init__(self, graph: Graph, splits: int) -> None:
        super().__init__()
        self.splits = self.decisions.splits = splits
        self.merges = [node for node in graph.body.nodes if node.op == "merge"]
        self.buffers: dict[Value, Buffer] = {}

    def _rank(self) -> tuple[Value, Value]:
        """This workgroup's in its cluster, and whether it is the first."""
        rank = self.builder.apply("urem", self.builder.emit("workgroup_id", [], Tile(i32)), self.splits)
        return rank, self.builder.apply("eq", rank, 0)

    def on_part(self, node: Node) -> Value:
        return self._rank()[0]

    def on_merge(self, node: Node) -> list[Value]:
        builder, (block,) = self.builder, node.blocks
        for part in dict.fromkeys(inner.inputs[0] for inner in block.walk() if inner.op == "peer"):
            self.buffers[part] = replace(_buffer_for(part.tile), name=f"part{len(self.buffers)}")
            builder.node("store", [self[part], builder.constant(0)], buffer=self.buffers[part])
        builder.node("cluster_barrier")
        if node[BY_ALL]:
            merged = self.inline(block)
        else:
            unused = [next(self[part] for part in node.inputs if part.type == value.type) for value in node.results]
            merged = builder.branch(self._rank()[1], lambda: self.inline(block), lambda: unused)
        if node is self.merges[-1]:  # each one's memory must outlive the others' loads
            builder.node("cluster_barrier")
        return merged

    def on_peer(self, node: Node) -> Value:
        stage, buffer = self.builder.constant(0), self.buffers[node.inputs[0]]
        return self.builder.emit("load", [stage], node.result.type, buffer=buffer, rank=node[RANK])


def _buffer_for(tile: Tile) -> Buffer:
    return Buffer.swizzled("", tile, tile.dims[-1]) if tile.dims else Buffer("", tile.dtype, ("word",), (1,), 1)
