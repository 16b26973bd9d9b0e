"""Puts a barrier between accesses to one place where one of them writes.

Rings, prefetched stages and staged writes bring their own synchronisation, and are left alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from wavegen.ir import Block, Graph, Node, Type
from wavegen.ir.attributes import APART, ATOMIC, OVER
from wavegen.layout.buffer import BUFFER, buffers_of
from wavegen.simplify.access import ACCESS, Access


class _Touch(NamedTuple):
    """An access. Those that conflict with the same others are equal, so a set of them stays small."""

    place: range | str  # bytes of shared memory, or a tensor
    writes: bool
    commutes: str | None = None  # with others under the same name, as atomics of one kind do if they have no result
    repeatable: tuple[Access, Type] | None = None  # of a write; an equal one stores each element from the same thread

    def conflicts(self, other: _Touch) -> bool:
        if not (self.writes or other.writes) or (self.commutes and self.commutes == other.commutes):
            return False
        if isinstance(self.place, range) and isinstance(other.place, range):
            return self.place.start < other.place.stop and other.place.start < self.place.stop
        return self.place == other.place and not (self.repeatable and self.repeatable == other.repeatable)


def insert_barriers(graph: Graph) -> Graph:
    _Hazards(graph).protect(graph.body)
    return graph


class _Hazards:
    def __init__(self, graph: Graph) -> None:
        places = graph.decisions.shared
        stored = {node[BUFFER] for node in graph.walk() if node.op == "store"}
        self.stored = {each: range(places[each].start, places[each].end) for each in stored if each.stages == 1}
        self.touches, self.left_by = cache(self._touches), cache(self._left_by)

    def _touches(self, node: Node) -> set[_Touch]:
        """Its own, and those within it."""
        if node.blocks:
            return set().union(*(self.touches(inner) for block in node.blocks for inner in block.nodes))
        if node.op in ("read", "write"):
            access, writes = node[ACCESS], node.op == "write"
            commutes = None if node.results else node.get(ATOMIC, "apart" if APART in node else None)
            repeatable = writes and not (commutes or node.results) and all(axis.plain for axis in access.axes)
            return {_Touch(access.tensor, writes, commutes, (access, node.inputs[0].type) if repeatable else None)}
        return {_Touch(self.stored[each], node.op == "store") for each in buffers_of(node) if each in self.stored}

    def _sweep(self, block: Block, pending: set[_Touch], left_by: Callable[[Node], set[_Touch]]) -> set[_Touch]:
        """Put barriers between a block's own nodes. `pending` holds the accesses since the last, as the result does."""
        nodes = []
        for node in block.nodes:
            touches = self.touches(node)
            if node.op in ("barrier", "cluster_barrier"):
                pending.clear()
            elif touches and any(touch.conflicts(earlier) for touch in touches for earlier in pending):
                nodes.append(Node("barrier", [], location=node.location))
                pending.clear()
            nodes.append(node)
            pending |= left_by(node) if node.blocks else touches
        block.nodes = nodes
        return pending

    def protect(self, block: Block) -> set[_Touch]:
        return self._sweep(block, set(), self._protect_within)

    def _protect_within(self, node: Node) -> set[_Touch]:
        left = set().union(*map(self.protect, node.blocks))
        if node.op == "for":
            # Tiles of the grid have no order among them, even where one workgroup takes several.
            again = {touch for touch in left if isinstance(touch.place, range) or OVER not in node}
            self._sweep(node.blocks[0], again, self.left_by)
        return left

    def _left_by(self, node: Node) -> set[_Touch]:
        """The accesses that no barrier follows, in a node that is protected already."""
        return set().union(*(self._sweep(block, set(), self.left_by) for block in node.blocks))
