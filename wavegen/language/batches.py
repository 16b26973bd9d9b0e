"""Matrix instructions multiply two matrices, so a product's other dims are taken one position at a time."""

from __future__ import annotations

import math
from collections.abc import Mapping

from wavegen.ir import Node
from wavegen.ir.attributes import DIM, GROUP
from wavegen.ir.divided import grouped
from wavegen.ir.source import Schedule, Traced
from wavegen.schedule.choosing.lengths import length_class
from wavegen.simplify.groups import uncut_groups

_LEAST_PRODUCT = 16**3  # multiplications. A smaller one is mostly padding, and many at once do better as FMAs


def batch_dims(traced: Traced, schedule: Schedule, sizes: Mapping[str, int]) -> frozenset[str]:
    """The grid and loop dims that need a tile of 1 for each `mma` to be a product of two matrices."""
    tiles = {dim: length_class(sizes[dim]) for dim in schedule.open_dims} | schedule.tiles
    extents = {traced.root(dim): size for dim, size in sizes.items() if dim in traced.whole} | tiles
    products = [node for node in traced.graph.walk() if node.op == "mma"]
    kept = {node: _matrix_dims(node, traced, extents, tiles) for node in products}
    needed = {traced.leader(dim) for dims in kept.values() if len(dims) == 3 for dim in dims}
    needed |= set(map(traced.leader, uncut_groups(traced.graph)))
    found: set[str] = set()
    for node, dims in kept.items():
        others = set(node.result.dims) - {*dims, grouped(node[DIM], node.get(GROUP, 1))}
        is_large = math.prod(extents.get(traced.root(dim), 1) for dim in dims) >= _LEAST_PRODUCT
        if len(dims) == 3 and is_large and others <= tiles.keys() - needed:
            found |= others
    return frozenset(found)


def _matrix_dims(node: Node, traced: Traced, extents: Mapping[str, int], tiles: Mapping[str, int]) -> list[str]:
    """The depth, and the longest of each operand's own dims. A dim that is held whole has to stay."""
    a, b = (set(operand.dims) for operand in node.inputs[:2])

    def merit(dim: str) -> tuple[bool, int, str]:
        return dim not in tiles, extents.get(traced.root(dim), 1), dim

    return [node[DIM], *(max(own, key=merit) for own in (a - b, b - a) if own)]
