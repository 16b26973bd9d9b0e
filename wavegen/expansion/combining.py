"""Folds and scans by a combiner. They go the way of a reduction: registers first, then shuffles over the lanes.

The combiner is copied in for each pair of states that meet. What crosses waves has become a store and a load already.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from wavegen.ir import Node, Value, boolean, i32
from wavegen.ir.attributes import DIM, REVERSE, TOTALS
from wavegen.ir.combiner import COMBINER, IN_ORDER, Combine, State, chosen, combine_present
from wavegen.layout.layout import Coordinate, Digit, layout_of

from .fragments import FragmentBuilder, Fragments
from .reduce import distances_within


class _Rows:
    """A *row* is the registers of a thread that differ only along the node's dim."""

    def __init__(self, builder: FragmentBuilder, node: Node) -> None:
        self.builder, self.node, self.dim = builder, node, node[DIM]
        self.layout = layout_of(node.inputs[0].tile)
        self.axis = self.layout.dims.index(self.dim)

    def __iter__(self) -> Iterator[Coordinate]:
        """Each one's first register."""
        sides = (1 if axis == self.axis else side for axis, side in enumerate(self.layout.box))
        return itertools.product(*map(range, sides))

    def places(self, row: Coordinate, length: int = 0) -> list[Coordinate]:
        return [(*row[: self.axis], at, *row[self.axis + 1 :]) for at in range(length or self.layout.box[self.axis])]

    def state(self, values: Sequence[Fragments], place: Coordinate) -> list[Value]:
        return [value.take(self.builder, self.layout.dims, [place]) for value in values]

    def results(self, states: dict[Coordinate, State]) -> list[Fragments]:
        dims = self.node.results[0].dims
        axes = [self.layout.dims.index(dim) for dim in dims]
        own = {tuple(place[axis] for axis in axes): state for place, state in states.items()}
        return [
            Fragments(dims, {place: (state[number], 0) for place, state in own.items()})
            for number in range(len(self.node.results))
        ]


def _shuffled(builder: FragmentBuilder, value: Value, distance: int) -> Value:
    """A scan and its waves' totals want the same shuffles, and so do rows that share a decay."""
    if value.constant is not None:
        return value
    if value.dtype == boolean:
        return builder.apply("ne", _shuffled(builder, builder.cast(value, i32), distance), 0)
    return builder.once(
        ("shuffle", value, distance), lambda: builder.emit("shuffle", [value], value.type, distance=distance)
    )


def _in_pairs(combine: Combine, states: Sequence[State]) -> State:
    """A tree keeps the order, and its ops hide each other's latency."""
    half = len(states) // 2
    return combine(_in_pairs(combine, states[:half]), _in_pairs(combine, states[half:])) if half else states[0]


def expand_fold(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> list[Fragments]:
    rows, combiner, totals = _Rows(builder, node), node[COMBINER], {}
    for row in rows:
        states = [rows.state(inputs, place) for place in rows.places(row)]
        total = _in_pairs(partial(node.get(IN_ORDER, combiner), builder), states)
        for distance in (each for digit in reversed(rows.layout[rows.dim]) for each in distances_within(digit)):
            total = combiner(builder, total, [_shuffled(builder, value, distance) for value in total])
        totals[row] = total
    return rows.results(totals)


class _Scanner:
    """Scans a row, one digit of its positions at a time. Each state here ends in whether it is present."""

    def __init__(self, builder: FragmentBuilder, combine: Combine, reverse: bool) -> None:
        self.builder, self.reverse = builder, reverse
        self.join: Callable[[State, State], State] = partial(combine_present, builder, combine)

    def absent(self, like: State) -> State:
        return [*like[:-1], self.builder.constant(False, boolean)]

    def _over_lanes(self, total: State, digit: Digit) -> tuple[State, State]:
        """What the earlier lanes of a digit hold together, and what all of them do."""
        builder, before = self.builder, self.absent(total)
        for distance in distances_within(digit):
            other = [_shuffled(builder, value, distance) for value in total]
            is_later = builder.apply("eq", builder.digit(builder.id_of("lane"), distance, 2), int(not self.reverse))
            before = self.join([*other[:-1], is_later], before)
            total = [*chosen(builder, is_later, self.join(other, total)[:-1], self.join(total, other)[:-1]), total[-1]]
        return before, total

    def prefixes(self, states: Sequence[State], digits: Sequence[Digit], start: State) -> tuple[list[State], State]:
        """All that comes before each state, from `start` on; and the total of the states over these digits.

        Totals go up the digits, and prefixes come back down, so the work is linear.
        """
        if not digits:
            return [start], states[0]
        *higher, digit = digits
        if digit.owner == "lane":
            nearer, totals = zip(*(self._over_lanes(state, digit) for state in states))
            farther, total = self.prefixes(totals, higher, start)
            return list(map(self.join, farther, nearer)), total
        runs = [states[first : first + digit.size] for first in range(0, len(states), digit.size)]
        farther, total = self.prefixes([reduce(self.join, run) for run in runs], higher, start)
        chains = (itertools.accumulate(run[:-1], self.join, initial=prefix) for run, prefix in zip(runs, farther))
        return list(itertools.chain(*chains)), total


def expand_scan(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> list[Fragments]:
    rows, combiner, reverse = _Rows(builder, node), node[COMBINER], REVERSE in node
    count, taken = combiner.count, len(combiner.body.arguments) - combiner.count
    values, outside, totals = inputs[:count], inputs[count:taken], inputs[taken:]
    layout, dim, direction = rows.layout, rows.dim, -1 if reverse else 1
    digits = list(itertools.dropwhile(lambda digit: digit.owner == "wave", layout[dim]))
    waves = node.inputs[-1].tile.shape[dim] if totals else 1
    stretch, own = layout.extent(dim) // waves, builder.position(layout, dim, ["wave"])
    present, found = builder.constant(True, boolean), dict[Coordinate, State]()
    for row in rows:
        scanner = _Scanner(builder, partial(combiner, builder, outside=rows.state(outside, row)), reverse)
        places = rows.places(row)[::direction]
        states = [[*rows.state(values, place), present] for place in places]
        start = scanner.absent(states[0])
        for wave, place in list(enumerate(rows.places(row, waves)))[::direction][:-1]:
            is_earlier = builder.apply("lt", *(wave * stretch, own)[::direction])
            start = scanner.join(start, [*rows.state(totals, place), is_earlier])
        prefixes, total = scanner.prefixes(states, digits, start)
        found |= {row: total} if TOTALS in node else dict(zip(places, map(scanner.join, prefixes, states)))
    return rows.results(found)
