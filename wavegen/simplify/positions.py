"""Where a tile lies along each dim, and which of its positions are past the end."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.ir import Tile, Value, boolean, i32, i64
from wavegen.ir.analysis import backward_slice
from wavegen.ir.divided import Within, divisor_of, finest, undivided
from wavegen.ir.folding import identity
from wavegen.ir.program import PART
from wavegen.ir.repeating import RepeatingBuilder
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job

from .linear import Sums


@dataclass(frozen=True)
class Term:
    dims: tuple[str, ...]  # that it mentions
    valid: Value
    edge: Value  # a scalar: whether any position of this tile may be invalid
    covers_tail: str | None = None  # a dim past whose end it is false
    loads: bool = False  # at an edge it reads a tensor, which other terms' edges should not set off


def unbroadcast(value: Value) -> Value:
    return source.inputs[0] if (source := value.made_by("broadcast")) else value


def scalar_bounds(valid: Value) -> list[tuple[Value, bool]]:
    """If a condition keeps one stretch of a tile, the scalars that bound it, and whether each is an upper bound."""
    bounds = []
    for term in backward_slice([valid], lambda node: node.op == "and"):
        inverse = term.made_by("xor")
        negated = inverse is not None and inverse.inputs[1].constant is True
        before = (inverse.inputs[0] if inverse and negated else term).made_by("before")
        if before and not before.inputs[0].dims:
            bounds.append((before.inputs[0], not negated))
        elif not term.made_by("and"):
            return []
    return bounds


class Positions(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.sums, self.builder = job, Sums(), RepeatingBuilder()
        self.index_type = Tile(job.index_dtype)
        self.steps: dict[str, Value] = {}  # the number of each open loop's tile

    def size(self, dim: str) -> Value:
        size = self.job.size(dim)
        if size is not None:
            return self.builder.constant(size, self.index_type)
        if divisor_of(dim) > 1 and not any(dim in tensor.dims for tensor in self.job.traced.tensors.values()):
            return self.builder.ceil_div(self.size(undivided(dim)), divisor_of(dim))
        return self.builder.emit("size", [], self.index_type, dim=self.job.traced.root(dim))

    def origin(self, dim: str) -> Value:
        """The global position of the tile's first element."""
        root = self.job.traced.leader(dim)
        if root in self.job.traced.grid:
            number = self.builder.emit("grid_tile", [], self.index_type, dim=root)
        elif root == self.job.traced.spread:
            number = self.builder.cast(self.part(), self.index_type.dtype)
        else:
            number = self.steps.get(root) or self.builder.constant(0, self.index_type)
        return self.start(number, dim)

    def _tiles_in_group(self, dim: str) -> int:
        return max(divisor_of(dim) // self.job.extents[undivided(dim)], 1)

    def start(self, number: Value, dim: str) -> Value:
        """The first position of the tile with this number."""
        tiles = self._tiles_in_group(dim)
        return (
            self.builder.apply("udiv", number, tiles) if tiles > 1 else self.builder.mul(number, self.job.extents[dim])
        )

    def end(self, count: Value, dim: str) -> Value:
        """The position after all those of so many tiles."""
        tiles = self._tiles_in_group(dim)
        return self.builder.ceil_div(count, tiles) if tiles > 1 else self.start(count, dim)

    def part(self) -> Value:
        """This workgroup's number among those that share a reduction."""
        return self.origin(PART) if PART in self.job.traced.grid else self.builder.emit("part", [], Tile(i32))

    def before(self, position: Value, dim: str) -> Value:
        """Whether each index along a dim is below a position, which lies in [0, size]."""
        builder, extent = self.builder, self.job.extents[dim]
        bound = builder.sub(position, self.origin(dim))
        if bound.dtype != i32:
            bound = builder.cast(builder.clamp(bound, 0, extent), i32)
        return builder.emit("before", [bound], Tile.shaped(boolean, bound.tile.shape | {dim: extent}), dim=dim)

    def reaches(self, position: Value, dim: str) -> Value:
        return self.builder.apply("lt", position, self.builder.add(self.origin(dim), self.job.extents[dim]))

    def tail(self, dim: str) -> list[Term]:
        if not self.job.is_ragged(dim):
            return []
        return [Term((dim,), self.before(self.size(dim), dim), self.reaches(self.size(dim), dim))]

    def masked(self, value: Value, terms: Sequence[Term], fill: float, dims: Sequence[str] = ()) -> Value:
        """The value with `fill` at invalid positions, broadcast to `dims` and to those of the terms."""
        builder = self.builder
        names = {*value.dims, *dims, *(dim for term in terms for dim in term.dims)}
        value = builder.broadcast(value, self.job.shaped(Tile(value.dtype, finest(names))))
        if not terms:
            return value
        conditions = [part for term in terms if term.loads for part in (term.valid, term.edge)]
        for everywhere in (True, False):  # a term that every tile needs does not bring the others with it
            if not (computed := [x for x in terms if not x.loads and (x.edge.constant is True) == everywhere]):
                continue
            edge = functools.reduce(functools.partial(builder.apply, "or"), [term.edge for term in computed])
            conditions = [builder.all([term.valid for term in computed]), edge, *conditions]
        return builder.emit("mask", [value, *conditions], value.type, fill=fill)

    def split(self, value: Value, dim: str, group: int) -> tuple[Value, str]:
        """To fold within groups: the value along those and a new dim, which is then folded whole."""
        if not group:
            return value, dim
        within = Within(dim, group)
        tile = self.job.shaped(Tile(value.dtype, tuple({*value.dims, within.groups, within} - {dim})))
        return self.builder.emit("split", [value], tile, dim=dim), within

    def reduce(
        self, kind: str, value: Value, dim: str, terms: Sequence[Term], init: Sequence[Value] = (), group: int = 0
    ) -> Value:
        value, dim = self.split(self.masked(value, terms, identity(kind, value.dtype), [dim]), dim, group)
        kept = {name: extent for name, extent in value.tile.shape.items() if name != dim}
        return self.builder.emit("reduce", [value, *init], Tile.shaped(value.dtype, kept), kind=kind, dim=dim)

    def extremes(self, integers: Value) -> list[Value]:
        """A tile's least and greatest. They are shared with a producer, which needs a loop's ends and has no tiles."""
        ends = [integers] * 2
        for dim in integers.dims:
            ends = [self.reduce(kind, end, dim, self.tail(dim)) for kind, end in zip(("min", "max"), ends)]
        return list(map(self._shared, ends)) if integers.dims else ends

    def _shared(self, scalar: Value) -> Value:
        builder = self.builder
        words = [scalar, builder.apply("shr", scalar, 32)] if scalar.dtype == i64 else [scalar]
        low, *high = (
            builder.cast(builder.emit("share", [builder.cast(x, i32)], Tile(i32)), scalar.dtype) for x in words
        )
        return builder.mad(high[0], 2**32, builder.apply("and", low, 2**32 - 1)) if high else low
