"""A `topk` becomes a loop. On a GPU it has its layouts by then, so every step works in those of its operands.

For a few results, each *round* folds the elements that are left, and takes the best. For many, it is a bitonic sort.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from wavegen.ir import DType, Graph, Node, Tile, Value, i32
from wavegen.ir.attributes import DIM, INTO
from wavegen.ir.combiner import NOWHERE, best_of, chosen
from wavegen.ir.folding import identity
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import PlacedTile

_ROUNDS_PER_STEP = 2  # that take as long as one step of the sort, which stores and loads each element


def loop_over_ranks(graph: Graph, job: Job) -> Graph:
    return _Ranker(job).run(graph) if any(node.op == "topk" for node in graph.walk()) else graph


def _part(tile: Tile, dims: Sequence[str], dtype: DType) -> Tile:
    """The type of a value with some of a tile's dims."""
    if isinstance(tile, PlacedTile):
        return tile.layout.restrict(dims).tile(dtype)
    return Tile.shaped(dtype, {dim: tile.shape[dim] for dim in dims})


class _Ranker(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def _iota(self, tile: Tile, dim: str) -> Value:
        return self.builder.emit("iota", [], _part(tile, [dim], i32), dim=dim)

    def on_topk(self, node: Node) -> list[Value]:
        job, (values, positions) = self.job, self.all(node.inputs)
        count, levels = job.size(node[INTO]) or 0, (values.tile.shape[node[DIM]] - 1).bit_length()
        positions = self.builder.broadcast(positions, values.tile)
        size = math.prod(values.tile.extents) * (values.dtype.bytes + i32.bytes)
        fits = job.target.serial or size <= job.target.shared_bytes // 2
        if fits and count > _ROUNDS_PER_STEP * levels * (levels + 1) // 2 > 0:
            return self._by_sorting(node, values, positions, levels)
        return self._in_rounds(node, values, positions, count)

    def _in_rounds(self, node: Node, values: Value, positions: Value, count: int) -> list[Value]:
        builder, dim, worst = self.builder, node[DIM], identity("max", values.dtype)
        rows = [_part(values.tile, [name for name in values.dims if name != dim], x.dtype) for x in node.results]

        def take_best(rank: Value, left: Value, *found: Value) -> list[Value]:
            rest = builder.select(builder.apply("eq", left, NOWHERE), worst, values)
            best = builder.node(
                "fold", [rest, left], rows, dim=dim, combiner=best_of("argmax", rest.dtype, i32)
            ).results
            is_next = builder.apply("eq", self._iota(found[0].tile, node[INTO]), rank)
            left = builder.select(builder.apply("eq", left, best[1]), NOWHERE, left)
            return [left, *chosen(builder, is_next, best, found)]

        nothing = [builder.constant(0, result.type) for result in node.results]
        return builder.loop(0, count, 1, [positions, *nothing], take_best)[1:]

    def _by_sorting(self, node: Node, values: Value, positions: Value, levels: int) -> list[Value]:
        """Each level merges runs in pairs: its first step mirrors them, and each further one halves the distance.

        The better of two always goes to the lower place, so a partner past the tile's end is simply left out.
        """
        builder, dim, best = self.builder, node[DIM], best_of("argmax", values.dtype, i32)
        own, extent = self._iota(values.tile, dim), values.tile.shape[dim]

        def merge(level: Value, *runs: Value) -> list[Value]:
            def exchange(step: Value, *state: Value) -> list[Value]:
                distance = builder.apply("shl", 1, builder.sub(level, step))
                mask = builder.select(builder.apply("eq", step, 0), builder.mad(distance, 2, -1), distance)
                partner = builder.apply("xor", own, mask)
                partner = builder.select(builder.apply("lt", partner, extent), partner, own)
                other = [builder.emit("take", [value, partner], value.type, dim=dim) for value in state]
                wins = builder.apply("eq", best(builder, state, other)[1], state[1])
                return chosen(builder, builder.apply("xor", wins, builder.apply("lt", own, partner)), other, state)

            return builder.loop(0, builder.add(level, 1), 1, runs, exchange)

        ranks = builder.apply("min", self._iota(node.results[0].tile, node[INTO]), extent - 1)
        in_order = builder.loop(0, levels, 1, [values, positions], merge)
        return [builder.emit("take", [x, ranks], result.type, dim=dim) for x, result in zip(in_order, node.results)]
