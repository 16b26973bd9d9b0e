"""Matrix instructions multiply two matrices, so a product's other dims are taken one position at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from wavegen.ir import Node
from wavegen.ir.attributes import DIM, GROUP
from wavegen.ir.divided import grouped
from wavegen.ir.source import Schedule, Traced
from wavegen.simplify.groups import uncut_groups

_LEAST_PRODUCT = 16**3  # multiplications. A smaller one is mostly padding, and many at once do better as FMAs
_USUAL_TILE, _SHORT = 64, 8  # for a dim whose tile is None


def batch_dims(traced: Traced, schedule: Schedule, sizes: Mapping[str, int]) -> frozenset[str]:
    """The grid and loop dims that need a tile of 1 for each `mma` to be a product of two matrices."""
    tiles = dict.fromkeys(schedule.open_dims, _USUAL_TILE) | schedule.tiles
    extents = {traced.root(dim): size for dim, size in sizes.items() if dim in traced.whole} | tiles

    def merit(dim: str) -> tuple[bool, int, int, str]:
        """A whole dim has to stay. Among those with no tile, the last is kept unless it is too short to fill one."""
        if dim in schedule.open_dims:
            length = 1 if sizes[dim] <= 1 else _SHORT if sizes[dim] <= _SHORT else _USUAL_TILE
            return False, length, 1 + schedule.open_dims.index(dim), dim
        return dim not in tiles, extents.get(traced.root(dim), 1), 0, dim

    products = [node for node in traced.graph.walk() if node.op == "mma"]
    kept = {node: _matrix_dims(node, merit) for node in products}
    needed = {traced.leader(dim) for dims in kept.values() if len(dims) == 3 for dim in dims}
    needed |= set(map(traced.leader, uncut_groups(traced.graph)))
    found: set[str] = set()
    for node, dims in kept.items():
        others = set(node.result.dims) - {*dims, grouped(node[DIM], node.get(GROUP, 1))}
        is_large = math.prod(extents.get(traced.root(dim), 1) for dim in dims) >= _LEAST_PRODUCT
        if len(dims) == 3 and is_large and others <= tiles.keys() - needed:
            found |= others
    return frozenset(found)


def _matrix_dims(node: Node, merit: Callable[[str], tuple[bool, int, int, str]]) -> list[str]:
    """The depth, and the best of each operand's own dims."""
    a, b = (set(operand.dims) for operand in node.inputs[:2])
    return [node[DIM], *(max(own, key=merit) for own in (a - b, b - a) if own)]
