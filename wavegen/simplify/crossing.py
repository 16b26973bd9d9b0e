"""Scans a condition that *crosses* two vectors, as `ids[m] == ids[n]` does, without making its matrix.

One wave does it alone, on scalars that differ from lane to lane. Each lane reads a few neighbours along the loop's dim,
and compares their least and greatest with those of the whole other vector. So a producer can scan ahead of the waves
that compute, and the same bounds show which steps need no mask.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

from wavegen.ir import Node, Tile, Value, boolean, i32, i64
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import TENSOR
from wavegen.ir.folding import identity
from wavegen.ir.intervals import limits_of

from .access import ACCESS, Axis
from .bounds import Bounds, StepBounds, Trend, followed_operands
from .positions import Positions, unbroadcast

_NEIGHBOURS = 8  # that a lane reads at once, which a producer's few registers can hold


def _read_of(value: Value) -> Node | None:
    """If the value is a vector of integers or bools that was read, and perhaps widened."""
    cast = value.made_by("cast")
    read = (cast.inputs[0] if cast and cast.inputs[0].dtype.is_narrow else value).made_by("read")
    is_exact = read is not None and value.dtype in (i32, i64, boolean) and not read.result.dtype.is_float
    return read if is_exact and len(value.dims) == 1 else None


def _leaves(term: Value) -> list[Value]:
    """The tiles from which the term's bounds follow, other than positions."""
    followed = backward_slice([term], lambda node: bool(followed_operands(node.results[0])))
    return [x for x in followed if x.dims and not (followed_operands(x) or x.made_by("index", "constant"))]


def crosses_vectors(positions: Positions, term: Value, dim: str) -> bool:
    """Both are read, one element after the other, from tensors that keep still."""
    job, leaves = positions.job, _leaves(term)

    def is_plain(leaf: Value) -> bool:
        read = _read_of(leaf)
        if read is None or job.storage(read[TENSOR]) in job.written:
            return False
        return all(coordinate.made_by("index") for coordinate in read.inputs if coordinate.dims)

    sides = {side for leaf in leaves for side in leaf.dims}
    roots = {*job.traced.grid, *job.traced.loops}
    return len(sides) == 2 and dim in sides and sides == set(term.dims) <= roots and all(map(is_plain, leaves))


class Crossings(StepBounds):
    """Bounds such terms over one lane's neighbours. It is made ahead of the loop."""

    def __init__(
        self,
        positions: Positions,
        dim: str,
        varying: set[Value],
        terms: Sequence[Value],
        enter: Callable[[Value], object],
    ) -> None:
        """`enter` moves to a step."""
        self.terms, self.enter, self.lanes = terms, enter, positions.job.target.lanes
        self.lane = positions.builder.emit("lane", [], Tile(i32))
        self.neighbours = math.gcd(positions.job.extents[dim], _NEIGHBOURS)
        self.place: Value | None = None  # of the lane's first neighbour in its step's tile
        super().__init__(positions, dim, varying, terms, reduces=False)

    def _bounds(self, value: Value, operands: list[Bounds]) -> Bounds:
        if not _read_of(value):
            return super()._bounds(value, operands)
        builder, (dim,), is_bool = self.builder, value.dims, value.dtype == boolean
        ever = (0, 1) if is_bool else limits_of(value.dtype)
        if dim != self.dim:
            extent = self.positions.job.extents[dim]
            count = math.gcd(-(-extent // self.lanes), _NEIGHBOURS)
            places = [builder.mad(self.lane, count, start) for start in range(0, extent, count * self.lanes)]
        elif self.place:
            count, places = self.neighbours, [self.place]
        else:
            return self._within(value, ever)
        read = (element for place in places for element in self._elements(value, place, count))
        elements = [builder.cast(element, i32 if is_bool else value.dtype) for element in read]
        ends = [reduce(partial(builder.apply, kind), elements) for kind in ("min", "max")]
        if dim != self.dim:
            ends = [self._over_lanes(kind, end) for kind, end in zip(("min", "max"), ends)]
        low, high = (builder.apply("ne", end, 0) if is_bool else end for end in ends)
        return Bounds(low, high, ever, Trend.ERRATIC)

    def _elements(self, value: Value, place: Value, count: int) -> Iterator[Value]:
        """So many from a place in the tile on, which is a multiple of that. The last stand in for those past an end."""
        builder, positions, (dim,), traced = self.builder, self.positions, value.dims, _read_of(value)
        assert traced and (read := unbroadcast(positions[traced.result]).made_by("read"))
        access, type, extent = read[ACCESS], Tile(traced.result.dtype), positions.job.extents[dim]
        is_whole = access.whole_vectors and not type.dtype.is_narrow and type.dtype != boolean
        width = access.width if is_whole and math.gcd(count, extent) % access.width == 0 else 1
        left = builder.cast(builder.apply("min", builder.sub(positions.size(dim), positions.origin(dim)), extent), i32)
        final = builder.mul(builder.apply("floordiv", builder.sub(left, 1), width), width)
        axes = tuple(Axis(axis.dim, None, plain=False, checked=True) if axis.walk else axis for axis in access.axes)
        own = replace(access, axes=axes, along=None, width=width, whole_vectors=width > 1)
        for step in range(0, count, width):
            start = builder.apply("min", builder.add(place, step), final)
            bases = [
                builder.add(base, builder.cast(start, base.dtype)) if axis.walk else base
                for axis, base in zip(access.axes, read.inputs)
            ]
            if width == 1:
                yield builder.emit("read", bases, type, access=own)
            else:
                yield from builder.node("read_run", bases, [type] * width, access=own, shifts=(0,) * len(bases)).results

    def _over_lanes(self, kind: str, own: Value) -> Value:
        for digit in range(self.lanes.bit_length() - 1):
            own = self.builder.apply(kind, own, self.builder.emit("shuffle", [own], own.type, distance=1 << digit))
        return own

    def _fold(
        self, first: Value, last: Value, kinds: Sequence[str], words: Callable[[Value, Value, Value], list[Value]]
    ) -> list[Value]:
        """Folds `words(step - first, may hold, holds throughout)` over all neighbours in these steps."""
        builder, extent = self.builder, self.positions.job.extents[self.dim]
        begin, end = builder.mul(first, extent), builder.mul(last, extent)
        offset = builder.cast(builder.mul(self.lane, self.neighbours), end.dtype)

        def step(start: Value, *found: Value) -> list[Value]:
            own = builder.apply("min", builder.add(start, offset), builder.sub(end, self.neighbours))
            number, self.place = (
                builder.apply("udiv", own, extent),
                builder.cast(builder.apply("urem", own, extent), i32),
            )
            self.enter(number)
            bounds = self.over(self.terms, number, builder.add(number, 1))
            may_hold, holds = builder.all([each.high for each in bounds]), builder.all([each.low for each in bounds])
            made = words(builder.cast(builder.sub(number, first), i32), may_hold, holds)
            return list(map(builder.apply, kinds, found, made))

        initial = [builder.constant(identity(kind, i32)) for kind in kinds]
        found = builder.loop(begin, end, self.lanes * self.neighbours, initial, step, scans=self.dim)
        agreed = [builder.emit("uniform", [word], word.type) for word in map(self._over_lanes, kinds, found)]
        return builder.node("relay", agreed, [word.type for word in agreed]).results

    def trim(self, first: Value, last: Value) -> tuple[Value, Value]:
        """The steps from the first to the last that may have a valid position."""
        builder, (least, greatest) = self.builder, i32.limits

        def ends(number: Value, may_hold: Value, _: Value) -> list[Value]:
            return [builder.select(may_hold, number, greatest), builder.select(may_hold, builder.add(number, 1), least)]

        start, stop = self._fold(first, last, ("min", "max"), ends)
        stop = builder.apply("max", stop, 0)
        start, stop = (
            builder.add(first, builder.cast(x, first.dtype)) for x in (builder.apply("min", start, stop), stop)
        )
        return start, stop

    def scan(self, first: Value, last: Value) -> list[Value]:
        """A bit for each step from `first` on that may have a valid position, and one if it may have an invalid one."""
        builder = self.builder

        def bits(number: Value, may_hold: Value, holds: Value) -> list[Value]:
            return [builder.select(x, builder.apply("shl", 1, number), 0) for x in (may_hold, builder.negate(holds))]

        return self._fold(first, last, ("or", "or"), bits)
