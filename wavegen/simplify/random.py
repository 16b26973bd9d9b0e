"""Finds the neighbours that draw their random numbers from one block."""

from __future__ import annotations

import math

from wavegen.ir import Graph, Node, Value
from wavegen.ir.attributes import BITS
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .progressions import Progressions

BLOCK_BITS = 128


def share_random_blocks(graph: Graph, job: Job) -> Graph:
    return _Sharer(job).run(graph) if any(node.op == "random" for node in graph.walk()) else graph


class _Sharer(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def _shares_block(self, node: Node, dim: str, length: int) -> bool:
        """Whether in each stretch the last counter counts up from a multiple of the length, and all else stays."""
        known, (*others, last) = Progressions(self.job, dim, length), node.inputs
        place = known[last]
        return bool(place and place.slope == 1 and place.multiple() >= length and all(map(known.is_steady, others)))

    def on_random(self, node: Node) -> Value:
        stretches = [
            (dim, length)
            for dim, extent in node.inputs[-1].tile.shape.items()
            for length in (2, 4, 8, 16)
            if math.gcd(extent, BLOCK_BITS // node[BITS]) >= length and self._shares_block(node, dim, length)
        ]
        longest = {"stretch": max(stretches, key=lambda stretch: stretch[1])} if stretches else {}
        return self.builder.emit("random", self.all(node.inputs), node.result.type, **node.attrs, **longest)
