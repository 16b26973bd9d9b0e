"""Puts a barrier between accesses to one place where one of them writes.

Rings, prefetched stages and staged writes bring their own synchronisation, and are left alone.
"""

from __future__ import annotations

from dataclasses import dataclass

from wavegen.ir import Block, Graph, Node

from .allocation import Place, buffers_of


@dataclass(frozen=True)
class _Touch:
    node: Node
    place: Place | str  # in shared memory, or a tensor
    writes: bool

    def conflicts(self, other: _Touch) -> bool:
        if not (self.writes or other.writes) or (self.node.attrs.get("add") and other.node.attrs.get("add")):
            return False
        if isinstance(self.place, Place) and isinstance(other.place, Place):
            return self.place.start < other.place.end and other.place.start < self.place.end
        # Run again, a write along plain axes stores each element from the same thread as before.
        repeats = (
            self.node is other.node
            and self.node.op == "write"
            and all(axis.plain for axis in self.node.attrs["access"].axes)
        )
        return self.place == other.place and not repeats


def insert_barriers(graph: Graph) -> Graph:
    _Hazards(graph).protect(graph.body, set())
    return graph


class _Hazards:
    def __init__(self, graph: Graph) -> None:
        self.places = graph.attrs["shared"]
        self.stored = {node.attrs["buffer"] for node in graph.walk() if node.op == "store"}
        self.stored -= {buffer for buffer in self.stored if buffer.stages > 1}

    def _touches(self, node: Node) -> set[_Touch]:
        if node.op in ("read", "write"):
            return {_Touch(node, node.attrs["access"].tensor, node.op == "write")}
        return {
            _Touch(node, self.places[buffer], node.op == "store")
            for buffer in buffers_of(node)
            if buffer in self.stored
        }

    def protect(self, block: Block, pending: set[_Touch]) -> set[_Touch]:
        """`pending` holds the accesses since the last barrier; returns the same for the block's end."""
        nodes = []
        for node in block.nodes:
            touches = {touch for inner in node.walk() for touch in self._touches(inner)}
            if node.op in ("barrier", "cluster_barrier"):
                pending = set()
            elif any(touch.conflicts(earlier) for touch in touches for earlier in pending):
                nodes.append(Node("barrier", [], location=node.location))
                pending = set()
            nodes.append(node)
            if node.op == "for":
                pending = pending | self._protect_loop(node)
            elif node.blocks:
                pending = pending.union(*(self.protect(child, set()) for child in node.blocks))
            else:
                pending = pending | touches
        block.nodes = nodes
        return pending

    def _protect_loop(self, loop: Node) -> set[_Touch]:
        left = self.protect(loop.blocks[0], set())
        # Tiles of the grid have no order among them, even where one workgroup takes several.
        again = {touch for touch in left if isinstance(touch.place, Place) or "over" not in loop.attrs}
        self.protect(loop.blocks[0], again)
        return left
