"""`topk` along a dim that is too long to hold, in terms of ops that need not hold it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from wavegen.formula.builder import FormulaBuilder, tile
from wavegen.formula.formula import Sizes
from wavegen.ir import Value, i64
from wavegen.ir.combiner import best_of
from wavegen.ir.divided import undivided
from wavegen.ir.folding import identity

LONGEST_RANKED = 2048
_LEAST_SHRINKAGE = 4  # of each round, or the rounds would be too many

LookUp = Callable[[Value, Mapping[str, Value]], Value]


class Ranker:
    def __init__(
        self, builder: FormulaBuilder, sizes: Sizes, new_dim: Callable[[str, int], str], look_up: LookUp
    ) -> None:
        self._builder, self._sizes, self._new_dim, self._look_up = builder, sizes, new_dim, look_up

    def topk(self, x: Value, dim: str, into: str) -> list[Value]:
        builder = self._builder
        if self._sizes[dim] <= LONGEST_RANKED:
            types = [tile(dtype, {*x.dims} - {dim} | {into}) for dtype in (x.dtype, i64)]
            return builder.node("topk", [x], types, dim=dim, into=into).results
        if self._sizes[into] * _LEAST_SHRINKAGE <= LONGEST_RANKED:
            return self._in_rounds(x, dim, into)
        return self._by_counting(x, dim, into)

    def _in_rounds(self, x: Value, dim: str, into: str) -> list[Value]:
        """The best of each part, and then the best of those. Both keep the earlier of equals first."""
        builder, length, count = self._builder, self._sizes[dim], self._sizes[into]
        parts = -(-length // LONGEST_RANKED)
        part, within, finalist = map(
            self._new_dim,
            (f"{undivided(dim)}_{name}" for name in ("part", "within", "finalist")),
            (parts, LONGEST_RANKED, parts * count),
        )
        position = builder.mad(builder.index(part), LONGEST_RANKED, builder.index(within))
        padded = builder.select(
            builder.apply("lt", position, length), self._look_up(x, {dim: position}), identity("max", x.dtype)
        )
        values, places = self.topk(padded, within, into)

        def at(number: Value) -> dict[str, Value]:
            return {part: builder.apply("floordiv", number, count), into: builder.apply("mod", number, count)}

        best, numbers = self.topk(builder.lookup(values, at(builder.index(finalist))), finalist, into)
        return [best, builder.mad(at(numbers)[part], LONGEST_RANKED, builder.lookup(places, at(numbers)))]

    def _by_counting(self, x: Value, dim: str, into: str) -> list[Value]:
        """An element's rank is how many beat it. The work grows with the square of the length."""
        builder = self._builder
        own, rival = (self._new_dim(f"{undivided(dim)}_{name}", self._sizes[dim]) for name in ("ranked", "rival"))
        first, second = ([self._look_up(x, {dim: builder.index(each)}), builder.index(each)] for each in (own, rival))
        _, winner = best_of("argmax", x.dtype, i64)(builder, first, second)
        rank = builder.reduce("add", builder.cast(builder.apply("ne", winner, first[1]), i64), rival)
        places = builder.reduce("add", builder.select(builder.apply("eq", rank, builder.index(into)), first[1], 0), own)
        return [self._look_up(x, {dim: places}), places]
