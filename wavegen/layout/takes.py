"""The layout of one side of a take, from that of the other: the cheapest of a few that follow the positions.

The *fresh* dims are those that the positions bring in. In a layout they count as one dim, whose digits stand for those
of the dim that is taken along.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from wavegen.ir import Node
from wavegen.ir.attributes import DIM, INTO
from wavegen.job import Job
from wavegen.simplify.takes import NOWHERE, TABLE

from .layout import Digit, Layout
from .routes import find_route

_STEPS = (2, 4, 8)  # of a strided slice, or how often each element is repeated
_FEW_RANKS = 8  # a thread may as well hold so many of a topk's results, and then needs no shuffles for them


def _fresh_dims(node: Node) -> list[str]:
    """The one along which the positions move least comes first, as it takes the lowest digits."""
    (source, positions), table = node.inputs, node.get(TABLE)

    def step(dim: str) -> float:
        if table is None:
            return 0
        rows = np.moveaxis(table.entries, positions.dims.index(dim), 0)
        steps = abs(rows[1:] - rows[:-1])[(rows[1:] != NOWHERE) & (rows[:-1] != NOWHERE)]
        return int(steps.max(initial=0)) or math.inf

    return sorted((dim for dim in positions.dims if dim == node[DIM] or dim not in source.dims), key=step)


def _split_off(digits: Sequence[Digit], extent: int) -> tuple[list[Digit], list[Digit]]:
    """The high digits and the low ones, which cover the extent. Registers make up for what they cannot."""
    high, low = list(digits), list[Digit]()
    while high and (size := math.gcd(high[-1].size, extent)) > 1:
        digit, extent = high.pop(), extent // size
        low.insert(0, Digit(size, digit.owner, digit.stride))
        high += [Digit(digit.size // size, digit.owner, digit.stride * size)] * (digit.size > size)
    return high, [Digit(extent), *low]


def _variants(digits: Sequence[Digit]) -> Iterator[Sequence[Digit]]:
    yield digits
    for step in _STEPS:
        yield _split_off(digits, step)[0]
        yield [*digits, Digit(step)]
    yield [digit for digit in digits if digit.owner != "wave"]  # each wave has a copy, as of a table to look up in
    yield [digit for digit in digits if digit.owner == "lane"]


def dealt(layout: Layout, old: Sequence[str], new: Mapping[str, int]) -> Iterator[Layout]:
    """Layouts in which new dims, with these extents, have the old ones' digits. Both go from low digits to high."""
    kept = {dim: layout[dim] for dim in layout.dims if dim not in old}
    for left in _variants([digit for dim in reversed(old) for digit in layout[dim]]):
        digits: dict[str, Sequence[Digit]] = dict(kept)
        for dim, extent in new.items():
            left, digits[dim] = _split_off(left, extent)
        sides, fragment = dict(zip(sorted(digits), Layout.of(digits).box)), list[tuple[str, int]]()
        for dim, size in reversed(layout.fragment):
            for name in list(new)[:1] if dim in old else [dim]:
                fragment.insert(0, (name, math.gcd(size, sides[name])))
                sides[name] //= fragment[0][1]
        yield Layout.of(digits, fragment)


def _cheapest(node: Node, pairs: Iterable[tuple[Layout, Layout]], job: Job) -> tuple[Layout, Layout]:
    """A register that is held counts as one select. Of those that need memory, the first is taken."""

    def cost(pair: tuple[Layout, Layout]) -> float:
        route = find_route(node, *pair, job)
        return route.cost + sum(layout.registers for layout in pair) if route else math.inf

    return min(dict.fromkeys(pairs), key=cost)


def _within_reason(layouts: Iterable[Layout], usual: Layout, other: Layout) -> list[Layout]:
    """The usual layout comes first. Another may repeat its work, but not many times over."""
    return [usual, *(layout for layout in layouts if layout.registers <= max(2 * usual.registers, other.registers))]


def after_take(node: Node, source: Layout, usual: Layout, job: Job) -> Layout:
    fresh = {dim: node.result.tile.shape[dim] for dim in _fresh_dims(node)}
    layouts = _within_reason(dealt(source, [node[DIM]], fresh), usual, source)
    return _cheapest(node, ((source, layout) for layout in layouts), job)[1]


def before_take(node: Node, result: Layout, usual: Layout, job: Job) -> Layout:
    layouts = dealt(result, _fresh_dims(node), {node[DIM]: node.inputs[0].tile.shape[node[DIM]]})
    return _cheapest(node, ((layout, result) for layout in _within_reason(layouts, usual, result)), job)[0]


def after_topk(node: Node, source: Layout, job: Job) -> Layout:
    """Lanes share the results, which for a length like 56 takes the lanes' digits before those of a vector."""
    layouts = dealt(source, [node[DIM]], {node[INTO]: job.extents[node[INTO]]})
    return min(layouts, key=lambda layout: max(layout.restrict([node[INTO]]).registers, _FEW_RANKS))
