"""A product of operands in registers becomes one outer product for each position along the depth."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node
from wavegen.ir.attributes import DIM
from wavegen.layout.layout import layout_of
from wavegen.schedule.fma import multiply_add

from .fragments import FragmentBuilder, Fragments


def expand_fmas(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> Fragments:
    (a, b, accumulator), layout = inputs, layout_of(node.result.tile)
    dims, sums = (*layout.dims, node[DIM]), accumulator.vectors(builder, layout)
    for position in range(node.inputs[0].tile.shape[node[DIM]]):
        for number, piece in enumerate(layout.fragments):
            places = [(*place, position) for place in piece]
            sums[number] = multiply_add(
                builder, a.take(builder, dims, places), b.take(builder, dims, places), sums[number]
            )
    return Fragments.of(layout.dims, layout.fragments, sums)
