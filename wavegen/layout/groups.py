"""Groups in layouts. A position's high digits say which group it is in, and its low digits where within that.

`K: 2r 32l@1 4r` in groups of 16 is `K/16: 2r 8l@4` and `K%16: 4l@1 4r`. So a `split` only renames registers, a
reduction within groups shuffles among four lanes, and those four each hold the copy that a `repeat` wants.
"""

from __future__ import annotations

from wavegen.ir import Node
from wavegen.ir.attributes import DIM, NAMES
from wavegen.ir.divided import Within

from .layout import Layout


def dim_within(split: Node) -> Within:
    return next(dim for dim in split.result.dims if isinstance(dim, Within) and dim.along == split[DIM])


def after_split(split: Node, source: Layout) -> Layout | None:
    within = dim_within(split)
    return source.split(within.along, within.length, within.groups, within)


def before_repeat(repeat: Node, result: Layout) -> Layout | None:
    ((coarse, dim),) = repeat[NAMES]
    factor = result.extent(dim) // repeat.inputs[0].tile.shape[coarse]
    parts = result.split(dim, factor, coarse, dim)
    return parts and parts.restrict(repeat.inputs[0].dims)
