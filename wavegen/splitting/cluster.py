"""Parts that are the workgroups of a cluster. They merge through each other's shared memory, in one launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from wavegen.ir import Block, Node, ScheduleError, Tile, Value, i32
from wavegen.ir.source import Schedule, Signature
from wavegen.targets import Target

from .launch import Launch
from .merging import Sharer
from .split import Split

_LEAST_STRETCH = 32  # a wave's lanes, and the depth of the deepest dense MMA


def in_cluster(split: Split, signature: Signature, schedule: Schedule, target: Target, count: int) -> Launch:
    if count > target.max_cluster:
        why = f"{split.dim} is held whole" if split.held else "workspace is False"
        raise ScheduleError(f"splits={count} needs clusters of {count} workgroups, which {target.name} lacks: {why}")
    if batches := [dim for dim in schedule.bound if dim in split.traced.units and schedule.tiles[dim] > 1]:
        raise ScheduleError(f"splits={count} in a cluster needs a tile of 1 for {batches[0]}, a product's batch dim")
    traced = replace(split.traced, graph=_Member(split, count).run(split.traced.graph))
    schedule, dim = replace(schedule, splits=count), split.dim
    if split.held:
        sizes, whole = dict(signature.sizes), tuple(name for name in traced.whole if name != dim)
        traced = replace(traced, loops=(*traced.loops, dim), whole=whole, spread=dim)
        loop = (*schedule.loop, (dim, _stretch(sizes.pop(dim), count)))
        schedule = replace(schedule, loop=loop, bound=(*schedule.bound, dim))
        signature = replace(signature, sizes=tuple(sizes.items()))
    return Launch(traced, signature, schedule, count)


def _stretch(size: int, count: int) -> int:
    """How much of a whole dim each part holds. It is padded as a whole dim is, by under a quarter."""
    share = max(-(-size // count), 1)
    granule = max((1 << (share - 1).bit_length()) // 8, _LEAST_STRETCH)
    return -(-share // granule) * granule


class _Member(Sharer):
    def is_first(self) -> Value:
        return self.builder.apply("eq", self.builder.emit("part", [], Tile(i32)), 0)

    def emit_body(self, body: Block) -> None:
        last = [*self.split.shared][-1] if self.split.ends_in_one else None
        for place, node in enumerate(body.nodes):
            if node not in self.split.shared:
                self.visit(node)
            elif own := self.part_of(node):
                self._merge(node, list(map(self.widened, own)), by_all=node is not last)
            if node is last:
                return self.in_first(partial(self.inline, Block(nodes=body.nodes[place + 1 :])))

    def _merge(self, node: Node, own: list[Value], by_all: bool) -> None:
        """All parts that merge do so in the same order, and so get the same bits."""
        builder = self.builder
        builder.location = node.location

        def peer(value: Value, rank: int) -> Value:
            return builder.emit("peer", [value], value.type, rank=rank)

        def others(place: int) -> Iterator[Value]:
            return (peer(own[place], rank) for rank in range(1, self.count))

        with builder.inside() as block:
            first = [peer(value, 0) for value in own] if by_all else own
            block.results = self.merge(self.split.shared[node], first, others)
        types = [value.type for value in own]
        self.bind_merged(node, builder.node("merge", own, types, [block], by_all=by_all).results)
