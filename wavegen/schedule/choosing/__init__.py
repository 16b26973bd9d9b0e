"""Chooses the tiles that are None."""

from __future__ import annotations

import math
from collections.abc import Mapping

from wavegen.ir.source import Choice, Schedule, Signature, Traced
from wavegen.targets import Target

from .lengths import length_class

_ELEMENTS = 4096  # of a tile that no MMA takes


def choose(
    traced: Traced, signature: Signature, schedule: Schedule, target: Target, sizes: Mapping[str, int]
) -> Choice:
    from wavegen.schedule.fitting.tiles import granules

    products = [node for node in traced.graph.walk() if node.op == "mma"]
    matrix = {traced.leader(dim) for node in products for operand in node.inputs[:2] for dim in operand.dims}
    least, tiles = granules(traced, target), {}
    room = _ELEMENTS // max(math.prod(size for _, size in signature.sizes), 1)
    for dim in (dim for dim in reversed(schedule.open_dims) if dim not in traced.units):
        most = (64 if dim in traced.loops else 128) if dim in matrix else 1 << max(room, 1).bit_length() - 1
        tiles[dim] = max(min(length_class(sizes[dim]), most), least.get(dim, 1))
        room //= tiles[dim]
    return Choice(tuple(tiles.items()))
