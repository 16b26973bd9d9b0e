"""Takes, random numbers and the atomics beyond a plain addition: how each is drawn, and its eager evaluation."""

import functools

import numpy as np

from . import accesses, bounded, philox
from .bounded import FLOATS, NUMPY, Bounded
from .dims import undivided
from .values import as_value, dims_of, made


def choices(generator):
    """Ways to make a value, with their weights."""
    return {
        functools.partial(_take, generator.draft, generator.value): 2,
        functools.partial(_random, generator.draft): 1,
    }


def _take(draft, value, dims, dtype, depth, exact):
    """Along a whole dim. The positions bring in some of `dims`, and may vary along others."""
    brought = draft.some(dims, 0.3) | frozenset(draft.shuffled(dims & {*"DEF"})[:1])
    batch = dims - brought
    free = [dim for dim in "DEF" if dim not in map(undivided, batch) and draft.fits({*batch, dim})]
    free = [dim for dim in free if dim in dims or not draft.terms_on(dim)]
    if not free:
        return None
    along = draft.pick(*free, *[dim for dim in free if dim in dims] * 3)
    source = value(batch | {along}, dtype, depth, exact)
    positions = _positions(draft, brought | draft.some(batch, 0.15), draft.sizes[along])
    return f"wg.take({source}, at={{{along}: {positions}}})"


def _positions(draft, dims, size):
    if not dims and draft.chance(0.7):
        return draft.pick("0", str(size - 1), draft.scalar(draft.pick(1, -1, size, 2**32)))
    if not dims or draft.chance(0.25):
        return accesses.indices(draft, {*dims, *draft.some(draft.open_units)}, size)
    first, *others = map(draft.index, draft.shuffled(dims))
    index = "(" + " + ".join([first, *(f"{draft.pick(1, 4, -1)} * {other}" for other in others)]) + ")"
    step = draft.pick(1, 1, 2, 3, 8, size // 2)
    return draft.pick(
        f"{index} ^ {step}",
        f"{index} + {step}",
        f"{index} - {draft.pick(step, draft.scalar(step))}",
        f"({index} + {step}) % {size}",
        f"{size - 1} - {index}",
        f"{draft.pick(2, 4)} * {index} + {draft.pick(0, 1)}",
        f"{index} // {draft.pick(2, 3, 4)}",
        f"wg.where({index} < {step}, {index} * {index}, {index}.to(wg.i8))",
    )


def _random(draft, dims, *_):
    """A few small whole numbers."""
    counters = [draft.index(dim) for dim in draft.shuffled({*dims, *draft.some(draft.open_units)})]
    if len(counters) > 4:
        return None
    if counters and draft.chance(0.4):
        offset = draft.pick(16, 4, -3, 2**32 - 8)
        counters[-1] += draft.pick(f" + {offset}", f" + {draft.scalar(offset)}", " * 2", " // 2")
    seed, dtype = (
        draft.large_operand(draft.pick(0, -7, draft.large_number())),
        draft.pick(*(name for name in ("i8", "u8", *philox.DRAWN) if name in NUMPY)),
    )
    drawn = f"wg.random({', '.join([seed, *counters])}, dtype=wg.{dtype})"
    return f"({drawn}.to(wg.f32) * 4).to(wg.i32)" if dtype in FLOATS else f"{drawn}.to(wg.i64) % 5"


def found(draft, value, axes, dtype):
    """What an atomic finds where no other meets it."""
    tensor = draft.tensor(axes, dtype, accesses.BEFORE_WRITING, written=True)
    return draft.let(f"wg.{draft.pick('atomic_add', 'atomic_max', 'atomic_min')}({value}, {tensor})")


class EagerTakes:
    """A part of the stand-in for `wg`."""

    def take(self, x, at):
        ((along, positions),) = at.items()
        positions = as_value(positions)
        dims = sorted({*x.dims} - {along} | {*positions.dims})
        places = self._spread(positions, dims).value.astype(np.int64)
        inside = (places >= 0) & (places < self.sizes[along])
        grid = dict(zip(dims, np.indices(places.shape, sparse=True))) | {along: np.where(inside, places, 0)}
        parts = (np.where(inside, part[tuple(grid[dim] for dim in x.dims)], 0) for part in x.data[:2])
        return made(Bounded(*parts), dims, x.dtype, [x, positions])

    def random(self, *words, dtype):
        dims = dims_of(words := list(map(as_value, words)))
        return made(Bounded(philox.random(*(word.on(dims).value for word in words), dtype=dtype)), dims, dtype, words)

    def _atomic(self, kind, x, memory, at=()):
        before = self.read(memory, at)
        x = x if kind == "add" and x.dtype in FLOATS else x.to(memory.dtype)
        places, elements = self._valid_elements(x, memory, at)
        if kind == "add":
            bounded.add_at(memory.data, places, elements, memory.dtype)
        else:
            {"max": np.maximum, "min": np.minimum}[kind].at(memory.data.value.reshape(-1), places, elements.value)
            np.maximum.at(memory.data.error.reshape(-1), places, elements.error)
        return before

    atomic_add = functools.partialmethod(_atomic, "add")
    atomic_max = functools.partialmethod(_atomic, "max")
    atomic_min = functools.partialmethod(_atomic, "min")
