"""Gives each buffer and ring its place in shared memory. Buffers that are never in use together share one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from wavegen.ir import Block, Graph, Node
from wavegen.layout.buffer import Buffer, Ring

MBARRIER_BYTES = 8
_ALWAYS = (0, 1 << 62)


@dataclass(frozen=True)
class Place:
    start: int
    end: int
    holds: str

    def __str__(self) -> str:
        return f"{self.holds} at {self.start}"


def buffers_of(node: Node) -> list[Buffer]:
    return [buffer for buffer in (node.attrs.get("buffer"), *node.attrs.get("buffers", ())) if buffer]


def allocate_shared(graph: Graph) -> Graph:
    """Records `shared`, each one's place, and `shared_bytes` in the graph's attributes."""
    lives = _lifetimes(graph)
    places: dict[Buffer | Ring, Place] = {}
    for buffer in sorted(lives, key=lambda buffer: (-buffer.alignment, -buffer.stage_bytes * buffer.stages)):
        (birth, death), size, start = lives[buffer], buffer.stage_bytes * buffer.stages, 0
        taken = [
            places[other]
            for other in lives
            if other in places and lives[other][0] <= death and birth <= lives[other][1]
        ]
        for place in sorted(taken, key=lambda place: place.start):
            if place.start < start + size:
                start = max(start, -(-place.end // buffer.alignment) * buffer.alignment)
        places[buffer] = Place(start, start + size, buffer.describe())
    end = max((place.end for place in places.values()), default=0)
    cleared = {node.attrs["ring"] for node in graph.walk() if node.op == "clear"}
    for ring in dict.fromkeys(node.attrs["ring"] for node in graph.walk() if "ring" in node.attrs):
        places[ring] = Place(end, end := end + (2 * ring.stages + (ring in cleared)) * MBARRIER_BYTES, "barriers")
    graph.attrs.update(shared=places, shared_bytes=end)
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

    number(graph.body, (), itertools.count())
    lives = {}
    for buffer, paths in uses.items():
        # Asynchronous work outlasts the node that starts it, and other workgroups read at times of their own.
        if buffer.stages > 1 or any(
            path[-1].op in ("fill", "copy", "staged_write", "share") or "rank" in path[-1].attrs for path in paths
        ):
            lives[buffer] = _ALWAYS
            continue
        depth = next((depth for depth, nodes in enumerate(zip(*paths)) if len(set(nodes)) > 1), len(paths[0]) - 1)
        lives[buffer] = spans[paths[0][depth]][0], spans[paths[-1][depth]][1]
    return lives
