"""Scans and rankings in random programs: how they are drawn, and their evaluation one position at a time."""

import numpy as np

from . import bounded
from .bounded import FLOATS, Bounded, IllConditioned
from .values import as_value, common_dtype, dims_of, made, select

# Associative and exact in any dtype. Only the first commutes.
_COMBINERS = (
    (1, "wg.maximum"),
    (1, "lambda a, b: wg.where(b != 0, b, a)"),
    (2, "lambda a, at, b, bt: (wg.where(at <= bt, b, a), wg.where(at <= bt, bt, at))"),
)


def _scan(draft, value, dims, dim, dtype, depth, exact):
    """`value(dims, dtype, depth, exact)` draws an operand."""
    options = f"dim={dim}{', reverse=True' * draft.chance(0.4)}"
    if draft.chance(0.35):
        count, combine = draft.pick(*_COMBINERS)
        operands = [value(dims, dtype, depth, True)]
        if count == 1:
            return f"wg.scan({combine}, {operands[0]}, {options})"
        keys = value(draft.some(dims), "i32", depth, True)
        if draft.chance(0.5):
            return f"wg.scan({combine}, {operands[0]}, {keys}, {options})[0]"
        affine = "lambda a, x, b, y: (a * b, x * b + y)"  # integers wrap, so it stays exact
        return f"wg.scan({affine}, {keys} | 1, {operands[0]}.to(wg.i32), {options})[1] % 7"
    x = value(dims, "bool" if draft.chance(0.1) else dtype, depth, exact)
    if draft.chance(0.4):
        decay = f"{value(draft.some(dims, 0.8), 'i32', min(depth, 1), True)} % 3 - 1"
        options += f", decay={decay}" if exact else f", decay=({decay}) * 0.75"
    return f"wg.cumsum({x}, {options})"


def _best_position(draft, value, dims, dim, dtype, depth):
    op, x = draft.pick("argmax", "argmin"), value(dims | {dim}, dtype, depth, True)
    if draft.chance(0.6):
        return f"wg.{op}({x}, dim={dim})"
    init = f"({value(draft.some(dims), dtype, 0, True)}, {draft.pick(-1, 0, 3)})"
    return f"wg.{op}({x}, {init}, dim={dim})[{draft.pick(0, 1, 1)}]"


class DrawnScans:
    """The part of the generator that draws them."""

    def scannable(self, dims):
        terms_on = self.draft.terms_on
        return [dim for dim in sorted(dims & {*"DEF"}) if all(term <= dims for term in terms_on(dim))]

    def scan(self, dims, dtype, depth, exact):
        self.budget -= 1
        return _scan(self.draft, self.value, dims, self.draft.pick(*self.scannable(dims)), dtype, depth, exact)

    def ranking(self, dims, dtype, depth, exact):
        """A `topk` into one of the whole dims, or else the position of the best."""
        draft, whole = self.draft, sorted(dims & {*"DEF"})
        into = draft.pick(*whole) if whole and draft.chance(0.6) else None
        if not (dim := self.whole_dim(rest := dims - {into}, rest)):
            return None
        self.budget -= 1
        if not into:
            return _best_position(draft, self.value, dims, dim, dtype, depth)
        dim = dim if draft.sizes[dim] >= draft.sizes[into] else into
        if not all(term <= rest | {dim} for term in draft.terms_on(dim)):
            return None
        return f"wg.topk({self.value(rest | {dim}, dtype, depth, True)}, dim={dim}, into={into})[{draft.pick(0, 1)}]"

    def best_of_loop(self, dims, dtype, depth, exact):
        draft = self.draft
        if not (loops := self.free_loops(dims)):
            return None
        self.budget -= 1
        dim, op, first = draft.pick(*loops), draft.pick("argmax", "argmin"), self.value(draft.some(dims), dtype, 0)

        def body(*pair):
            x = self.value(draft.in_values({*dims, dim}), dtype, depth, True)
            best = draft.let(f"wg.{op}({x}, ({', '.join(pair)}), dim={dim})")
            return [f"{best}[0]", f"{best}[1]"]

        return self.loop(dim, dims, [first, "-1"], body)[draft.pick(0, 1, 1)]


class EagerScans:
    """The part of the stand-in for `wg` that walks a dim."""

    def _columns(self, dim, operands):
        """The dims that an op along `dim` has; and for each position, whether it is valid and the operands there."""
        terms = self._terms_along(dim)
        valid = self._masked(as_value(True).to("bool"), terms, False)
        if self._is_unit(dim):
            return dims_of([valid, *operands]), [(int(self.positions[dim]), valid, *operands)]
        dims = dims_of([valid, *operands], dim)
        rest, wholes = [each for each in dims if each != dim], [(x, self._spread(x, dims)) for x in (valid, *operands)]

        def column(x, whole, at):
            return made(Bounded(*(np.take(part, at, dims.index(dim)) for part in whole[:2])), rest, x.dtype, [x])

        return rest, [(at, *(column(*each, at) for each in wholes)) for at in range(self.sizes[dim])]

    def _stacked(self, columns, rest, dim, dtype, sources):
        dims = sorted([*rest, dim])
        if not columns:
            return made(Bounded(np.zeros([self.sizes[each] for each in dims])), dims, dtype, sources)
        parts = zip(*(self._spread(column, rest)[:2] for column in columns))
        return made(Bounded(*(np.stack(part, dims.index(dim)) for part in parts)), dims, dtype, sources)

    def scan(self, combine, *operands, dim, reverse=False):
        rest, columns = self._columns(dim, operands := list(map(as_value, operands)))
        state, begun, states = [as_value(0).to(x.dtype) for x in operands], as_value(False), {}
        for at, valid, *own in columns[:: -1 if reverse else 1]:
            new = combine(*state, *own)
            new = new if isinstance(new, tuple) else [new]
            states[at] = state = [select(valid, select(begun, x, y), old) for x, y, old in zip(new, own, state)]
            begun = begun | valid
        results = [
            self._stacked([states[at][number] for at in sorted(states)], rest, dim, x.dtype, operands)
            for number, x in enumerate(operands)
        ]
        return tuple(results) if len(results) > 1 else results[0]

    def cumsum(self, x, *, dim, reverse=False, decay=None):
        operands = [x, as_value(1 if decay is None else decay)]
        dtype, terms = "f32" if any(each.dtype in FLOATS for each in operands) else "i64", self._terms_along(dim)
        operands = [self._masked(each.to(dtype), terms, fill) for each, fill in zip(operands, (0, 1))]
        dims = dims_of(operands, dim)
        data = bounded.scan(*(self._spread(each, dims) for each in operands), dims.index(dim), reverse)
        return made(data, dims, dtype, operands)

    def _best(self, is_better, worst, x, init=None, *, dim):
        dtype = common_dtype([x] if init is None else [x, as_value(init[0])])
        rest, columns = self._columns(dim, [x.to(dtype)])
        best, place = init or (made(Bounded(bounded.limits(dtype)[worst]), (), dtype), -1)
        best, place = as_value(best).to(dtype), as_value(place).to("i64")
        for at, valid, own in columns:
            is_nan, was_nan = own != own, best != best
            ties = ((own == best) | is_nan & was_nan) & ((place > at) | (place < 0))
            wins = valid & (is_better(own, best) | is_nan & ~was_nan | ties)
            best, place = select(wins, own, best), select(wins, as_value(at).to("i64"), place)
        best, place = self.full(rest, best), self.full(rest, place)
        return place if init is None else (best, place)

    def argmax(self, *operands, dim):
        return self._best(lambda a, b: a > b, 0, *operands, dim=dim)

    def argmin(self, *operands, dim):
        return self._best(lambda a, b: a < b, 1, *operands, dim=dim)

    def topk(self, x, *, dim, into):
        valid = self._masked(as_value(True).to("bool"), self._terms_along(dim), False)
        dims = dims_of([x, valid], dim)
        (values, errors), kept = self._spread(x, dims)[:2], self._spread(valid, dims).value
        if errors.any():
            raise IllConditioned
        values, kept = (np.moveaxis(part, dims.index(dim), -1) for part in (values, kept))
        ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)  # NaN is the last
        order = np.argsort(np.where(kept, -ranks, 1), kind="stable")[..., : self.sizes[into]]
        found, result = np.take_along_axis(kept, order, -1), sorted({*dims} - {dim} | {into})
        best = np.where(found, np.take_along_axis(values, order, -1), bounded.limits(x.dtype)[0])
        best, places = (Bounded(np.moveaxis(y, -1, result.index(into))) for y in (best, np.where(found, order, -1)))
        return made(bounded.cast(best, x.dtype), result, x.dtype, [x]), made(places, result, "i64", [x])
