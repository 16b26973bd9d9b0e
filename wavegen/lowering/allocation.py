"""Gives each buffer and ring its place in shared memory. Buffers that are never in use together share one."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from wavegen.ir import Block, Graph, Node
from wavegen.ir.attributes import ENDS_RINGS, RANK
from wavegen.ir.decisions import Place
from wavegen.layout.buffer import BOX_ALIGNMENT, BUFFER, RING, Buffer, Ring, buffers_of

MBARRIER_BYTES = 8


class _Occupancy:
    """Which memory is taken when: a segment tree over program order, of masks with a bit for each `BOX_ALIGNMENT`."""

    def __init__(self, duration: int) -> None:
        self.leaves = 1 << duration.bit_length()
        self.throughout: dict[int, int] = defaultdict(int)  # taken for all of a segment's time
        self.sometime: dict[int, int] = defaultdict(int)  # and for any of it

    def _segments(self, birth: int, death: int) -> tuple[list[int], list[int]]:
        """Those that make up a lifetime, and those that hold its ends."""
        low, high = self.leaves + birth, self.leaves + death + 1
        ends = [leaf >> level for leaf in (low, high - 1) for level in range(self.leaves.bit_length())]
        parts = []
        while low < high:
            parts += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) // 2, high // 2
        return parts, ends

    def take(self, size: int, alignment: int, birth: int, death: int) -> int:
        """The lowest start at which `size` bytes are free for a lifetime."""
        parts, ends = self._segments(birth, death)
        taken, wanted, start = 0, (1 << size // BOX_ALIGNMENT) - 1, 0
        for mask in (*map(self.sometime.__getitem__, parts), *map(self.throughout.__getitem__, ends)):
            taken |= mask
        while clash := taken >> start & wanted:
            start += clash.bit_length()
            start += ((taken >> start) + 1 & ~(taken >> start)).bit_length() - 1  # to the end of that run of bits
            start += -start % (alignment // BOX_ALIGNMENT)
        for segment in parts:
            self.throughout[segment] |= wanted << start
        for segment in (*parts, *ends):
            self.sometime[segment] |= wanted << start
        return start * BOX_ALIGNMENT


def allocate_shared(graph: Graph) -> Graph:
    """Decides `shared`, each one's place, and `shared_bytes`."""
    lives = _lifetimes(graph)
    occupancy = _Occupancy(max((death for _, death in lives.values()), default=0))
    places: dict[Buffer | Ring, Place] = {}
    writers = {
        node[BUFFER]: node.op for node in graph.walk() if node.op in ("write", "staged_write") and BUFFER in node
    }
    starts: dict[object, int] = {}
    for buffer in sorted(lives, key=lambda buffer: (-buffer.alignment, -buffer.stage_bytes * buffer.stages)):
        size = buffer.stage_bytes * buffer.stages
        # A write starts by waiting for its wave's earlier ones, so those with stages of one size can take turns.
        kind = (writers[buffer], buffer.stage_bytes, buffer.stages) if buffer in writers else buffer
        if kind not in starts:
            starts[kind] = occupancy.take(size, buffer.alignment, *lives[buffer])
        start = starts[kind]
        places[buffer] = Place(start, start + size, buffer.describe())
    end = max((place.end for place in places.values()), default=0)
    cleared = {node[RING] for node in graph.walk() if node.op == "clear"}
    for ring in dict.fromkeys(node[RING] for node in graph.walk() if RING in node):
        places[ring] = Place(end, end := end + (2 * ring.stages + (ring in cleared)) * MBARRIER_BYTES, "barriers")
    graph.decisions.shared, graph.decisions.shared_bytes = places, end
    return graph


def _lifetimes(graph: Graph) -> dict[Buffer, tuple[int, int]]:
    """Spans in program order. A use in a loop that does not hold all uses lasts for the whole loop."""
    spans: dict[Node, tuple[int, int]] = {}
    uses: dict[Buffer, list[tuple[Node, ...]]] = {}

    def number(block: Block, loops: tuple[Node, ...], clock: Iterator[int]) -> None:
        for node in block.nodes:
            start = next(clock)
            for child in node.blocks:
                number(child, (*loops, node) if node.op == "for" else loops, clock)
            spans[node] = start, next(clock)
            for buffer in buffers_of(node):
                uses.setdefault(buffer, []).append((*loops, node))

    number(graph.body, (), clock := itertools.count())
    lives, always = {}, (0, next(clock))
    end_of_rings = next((span for node, span in spans.items() if ENDS_RINGS in node), None)
    for buffer, paths in uses.items():
        ops = {path[-1].op for path in paths}
        if end_of_rings and not ops.isdisjoint(("fill", "write", "staged_write")):
            lives[buffer] = (0, end_of_rings[0]) if "fill" in ops else (end_of_rings[1], always[1])
            continue
        # Asynchronous work outlasts the node that starts it, and other workgroups read at times of their own.
        if buffer.stages > 1 or any(
            path[-1].op in ("fill", "copy", "staged_write", "share", "send") or RANK in path[-1] for path in paths
        ):
            lives[buffer] = always
            continue
        depth = next((depth for depth, nodes in enumerate(zip(*paths)) if len(set(nodes)) > 1), len(paths[0]) - 1)
        lives[buffer] = spans[paths[0][depth]][0], spans[paths[-1][depth]][1]
    return lives
