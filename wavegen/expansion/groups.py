"""A `repeat` and a `split` only give registers other names, since their layouts share their digits."""

from __future__ import annotations

import itertools

from wavegen.ir import Node
from wavegen.ir.attributes import NAMES
from wavegen.layout.groups import dim_within
from wavegen.layout.layout import Coordinate, layout_of

from .fragments import Fragments


def expand_repeat(node: Node, source: Fragments) -> Fragments:
    ((coarse, dim),) = node[NAMES]
    layout, held = layout_of(node.result.tile), layout_of(node.inputs[0].tile)
    axes = [layout.dims.index(dim if name == coarse else name) for name in source.dims]
    factors = [layout.box[axis] // side for axis, side in zip(axes, held.box)]
    elements = {
        place: source.elements[tuple(place[axis] // factor for axis, factor in zip(axes, factors))]
        for place in itertools.product(*map(range, layout.box))
    }
    return Fragments(layout.dims, elements)


def expand_split(node: Node, source: Fragments) -> Fragments:
    layout, within = layout_of(node.result.tile), dim_within(node)

    def before(place: Coordinate) -> Coordinate:
        at = dict(zip(layout.dims, place))
        at[within.along] = at[within.groups] * len(layout.offsets(within)) + at[within]
        return tuple(at[dim] for dim in source.dims)

    places = itertools.product(*map(range, layout.box))
    return Fragments(layout.dims, {place: source.elements[before(place)] for place in places})
