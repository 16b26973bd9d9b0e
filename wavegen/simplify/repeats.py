"""A read whose position repeats, as `packed[k // 2]` does, fetches each element once.

The *period* of such a read along a dim is the length of the stretches, from the tile's start on, in which its position
stays the same. The read becomes one of a plain tile along the divided dim `K/2`, which a `repeat` then widens to `K` in
registers. Where the period is the whole tile, as that of `scales[k // 128]` may be, the read loses the dim.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.ir import Graph, Node, Tile, Value, i32, i64
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.attributes import TENSOR
from wavegen.ir.divided import Divided, divisor_of, undivided
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .linear import Linear, Sums, without_index


def read_repeats_once(graph: Graph, job: Job) -> Graph:
    if job.target.serial or not any(node.op in ("floordiv", "shr") for node in graph.walk()):
        return graph
    return _Repeats(graph, job).run(graph)


@dataclass(frozen=True)
class _Quotient:
    """(index + rest) // divisor"""

    rest: Linear
    divisor: int


def _replaced(tile: Tile, dim: str, others: Sequence[str]) -> Tile:
    return Tile(tile.dtype, tuple(sorted({*tile.dims, *others} - {dim})))


class _Repeats(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.sums = job, Sums()
        reads = (node for node in graph.walk() if node.op == "read")
        # A table of positions, such as a page table, is left as it is: the runs that it makes are found from it.
        self.positions = set(backward_slice(coordinate for read in reads for coordinate in read.inputs))

    def _quotient(self, value: Value, dim: str) -> _Quotient | None:
        node = value.made_by("floordiv", "shr")
        if node is None or (number := node.inputs[1].constant) is None or number <= 0:
            return None
        # Taken in 64 bits, a sum of 32 comes apart only where it cannot wrap.
        slope, rest = without_index(self.sums.linear(node.inputs[0], i64), dim)
        if slope != 1 or (rest and value.dtype != i32) or any(leaf and dim in leaf.dims for leaf in rest):
            return None
        return _Quotient(rest, number if node.op == "floordiv" else 1 << number)

    def _sources(self, value: Value, dim: str) -> list[Value]:
        node = value.made_by(*POINTWISE)
        return node.inputs if node and dim in value.dims and not self._quotient(value, dim) else []

    def _period(self, coordinates: Sequence[Value], dim: str) -> int:
        extent = self.job.extents[dim]

        def rule(value: Value, periods: list[int]) -> int:
            if dim not in value.dims:
                return extent
            if quotient := self._quotient(value, dim):
                return math.gcd(extent, quotient.divisor, *quotient.rest.values())
            return math.gcd(*periods) or 1

        period = math.gcd(*(derive(each, lambda value: self._sources(value, dim), rule) for each in coordinates))
        # Only in a power of two is every period made of whole digits of every layout.
        return period if period == extent or extent.bit_count() == 1 else 1

    def _once_a_period(self, coordinate: Value, dim: str, period: int, index: Value) -> Value:
        """The coordinate in terms of an index that counts periods."""
        builder = self.builder

        def rule(value: Value, inputs: list[Value]) -> Value:
            if dim not in value.dims or value.node is None:
                return value
            tile = _replaced(value.tile, dim, index.dims)
            if not (quotient := self._quotient(value, dim)):
                return builder.emit(value.node.op, inputs, tile, **value.node.attrs)
            total = builder.cast(index, value.dtype)
            for leaf, factor in quotient.rest.items():
                term = builder.cast(leaf, value.dtype) if leaf else builder.constant(1, value.dtype)
                total = builder.mad(term, factor // period, total)
            if quotient.divisor > period:
                total = builder.apply("floordiv", total, quotient.divisor // period)
            return builder.broadcast(total, tile)

        return derive(coordinate, lambda value: self._sources(value, dim), rule)

    def on_read(self, node: Node) -> Value | list[Value]:
        if node.result in self.positions or self.job.tensors[node[TENSOR]].packed_axis is not None:
            return self.default(node)
        builder, coordinates, tile, repeated = self.builder, self.all(node.inputs), node.result.tile, []
        for dim in node.result.dims:
            period = self._period(coordinates, dim)
            coarse = Divided(undivided(dim), divisor_of(dim) * period)
            if period > 1 and coarse not in tile.dims:
                kept = (coarse,) if period < self.job.extents[dim] else ()
                index = builder.emit("index", [], Tile(self.job.index_dtype, kept), dim=coarse)
                coordinates = [self._once_a_period(each, dim, period, index) for each in coordinates]
                tile = _replaced(tile, dim, kept)
                repeated += [(coarse, dim)] if kept else []
        value = builder.emit("read", coordinates, tile, **node.attrs)
        for coarse, dim in reversed(repeated):
            value = builder.emit("repeat", [value], _replaced(value.tile, coarse, [dim]), names=((coarse, dim),))
        return builder.broadcast(value, node.result.tile)
