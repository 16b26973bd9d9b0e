"""A product of operands in registers becomes one FMA for each element of the result and position along the depth."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from wavegen.ir import Node
from wavegen.ir.attributes import DIM
from wavegen.layout.layout import layout_of
from wavegen.schedule.fma import multiply_add

from .fragments import FragmentBuilder, Fragments


def expand_fmas(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> Fragments:
    """Row by row, since ptxas then keeps one factor in the reuse cache, and the others' register banks apart."""
    (a, b, accumulator), layout = inputs, layout_of(node.result.tile)
    dims, sums = (*layout.dims, node[DIM]), accumulator.vectors(builder, layout)
    rows: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, (corner, *_) in enumerate(layout.fragments):
        rows[tuple(at for dim, at in zip(layout.dims, corner) if layout.span(dim) == 1)].append(number)
    for row in rows.values():
        for position, number in itertools.product(range(node.inputs[0].tile.shape[node[DIM]]), row):
            places = [(*place, position) for place in layout.fragments[number]]
            factors = a.take(builder, dims, places), b.take(builder, dims, places)
            sums[number] = multiply_add(builder, *factors, sums[number])
    return Fragments.of(layout.dims, layout.fragments, sums)
