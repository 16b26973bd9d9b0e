"""Finds the neighbours that draw their random numbers from one block."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from wavegen.ir import Graph, Node, Value
from wavegen.ir.attributes import BITS, Attribute
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .progressions import Progressions

BLOCK_BITS = 128


@dataclass(frozen=True)
class Stretch:
    """In each stretch of `length` positions along a dim, the last counter counts up and all else stays."""

    dim: str
    length: int
    aligned: bool  # it counts from a multiple of the length, and so lies in one block. Otherwise it may lie in two

    def __str__(self) -> str:
        return f"{self.dim}:{self.length}" + "?" * (not self.aligned)


STRETCH = Attribute[Stretch]("stretch")


def share_random_blocks(graph: Graph, job: Job) -> Graph:
    return _Sharer(job).run(graph) if any(node.op == "random" for node in graph.walk()) else graph


class _Sharer(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def _stretches(self, node: Node) -> Iterator[Stretch]:
        *others, last = node.inputs
        for dim, extent in last.tile.shape.items():
            for bits in range(1, math.gcd(extent, BLOCK_BITS // node[BITS]).bit_length()):
                known = Progressions(self.job, dim, length := 1 << bits)
                if (place := known[last]) and place.slope == 1 and all(map(known.is_steady, others)):
                    yield Stretch(dim, length, aligned=place.multiple() >= length)

    def on_random(self, node: Node) -> Value:
        best = max(self._stretches(node), key=lambda each: each.length * (1 + each.aligned), default=None)
        attrs = node.attrs | ({"stretch": best} if best else {})
        return self.builder.emit("random", self.all(node.inputs), node.result.type, **attrs)
