"""Runs a program's source on whole tensors, by the manual's rules and with none of wavegen's code.

An `_Eager` stands in for the module `wg`. A tiled loop takes one step, which covers its whole dim, and one workgroup
has the whole grid. Only dims with a tile of 1 are walked position by position.
"""

import functools
import inspect
import itertools
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from . import bounded, values
from .bits import EagerBits
from .bounded import FLOATS, NUMPY, Bounded, IllConditioned
from .composed import EagerComposed
from .dims import Dim, Sizes, Within, divisor_of, relative, undivided
from .scans import EagerScans
from .takes import EagerTakes
from .values import as_value, common_dtype, dims_of, in_groups, made, promoted, select, terms_of


def evaluate(source, arguments):
    """What each tensor holds after a call of the `kernel` that the source defines."""
    names = {"wg": _Eager()}
    exec(source, names)
    with np.errstate(all="ignore"):
        return names["kernel"](arguments)


def as_array(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy().copy()


@dataclass
class _Memory:
    dims: tuple
    dtype: str
    data: Bounded = None

    def __class_getitem__(cls, items):
        *dims, dtype = items if isinstance(items, tuple) else [items]
        return cls(tuple(dims), dtype)


class _Size:
    def __class_getitem__(cls, dim):
        return dim


class _Eager(EagerBits, EagerComposed, EagerTakes, EagerScans):
    Memory, Size = _Memory, _Size
    where, abs = staticmethod(select), staticmethod(abs)
    maximum, minimum = (staticmethod(functools.partial(values.binary, op)) for op in ("max", "min"))

    def __init__(self):
        vars(self).update({dtype: dtype for dtype in NUMPY})
        vars(self).update({name: functools.partial(values.function, name) for name in bounded.FUNCTIONS})
        vars(self).update({name: functools.partial(values.whole, name) for name in ("round", "floor", "ceil")})
        self.sizes, self.tiles, self.positions, self.terms, self.open_loops = Sizes(), {}, {}, [], []

    def dims(self, names):
        return tuple(Dim(name, self.sizes) for name in names.split())

    def kernel(self, grid, loop):
        self.tiles = grid | loop
        return lambda body: functools.partial(self._call, body, grid)

    def _call(self, body, grid, arguments):
        kinds = {name: parameter.annotation for name, parameter in inspect.signature(body).parameters.items()}
        given = {name: self._argument(kind, arguments[name]) for name, kind in kinds.items()}
        units = [dim for dim in grid if self._is_unit(dim)]
        if all(self.sizes[dim] for dim in grid):
            for positions in itertools.product(*(range(self.sizes[dim]) for dim in units)):
                self.positions.update(zip(units, positions))
                body(**given)
        return {name: memory.data for name, memory in given.items() if isinstance(memory, _Memory)}

    def _argument(self, kind, argument):
        if isinstance(argument, torch.Tensor):
            self.sizes.update(zip(kind.dims, argument.shape))
            return replace(kind, data=Bounded(as_array(argument), np.zeros(argument.shape)))
        if isinstance(kind, Dim):
            self.sizes[kind] = argument
            return self.size(kind)
        return replace(as_value(argument), literal=False)

    # Dims.

    def _is_unit(self, dim):
        return self.tiles.get(undivided(dim)) == 1

    def _spread(self, x, dims):
        return Bounded(*(np.broadcast_to(part, [self.sizes[dim] for dim in dims]) for part in x.on(dims)))

    def size(self, dim):
        return replace(made(Bounded(self.sizes[dim]), (), "i64"), weak=True)

    def index(self, dim):
        if self._is_unit(dim):
            position = self.positions[undivided(dim)] // divisor_of(dim)
            return replace(made(Bounded(position), (), "i64"), units=frozenset([undivided(dim)]))
        return made(Bounded(np.arange(self.sizes[dim])), [dim], "i64")

    def full(self, dims, value):
        value = as_value(value)
        dims = dims_of([value], *dims)
        return made(self._spread(value, dims), dims, value.dtype, [value])

    def rename(self, x, names):
        self.sizes |= {new: self.sizes[old] for old, new in names.items()}
        self.tiles |= {new: self.tiles[old] for old, new in names.items() if old in self.tiles}
        dims = [names.get(dim, dim) for dim in x.dims]
        data = Bounded(*(part.transpose([dims.index(dim) for dim in sorted(dims)]) for part in x.data))
        return made(data, sorted(dims), x.dtype, [x])

    # Loops and conditions.

    @contextmanager
    def _under(self, condition):
        """Gives whether the scalar terms hold. The code inside runs either way, which tells its dtypes."""
        outer, terms = self.terms, terms_of(condition)
        self.terms = [*outer, *terms]
        yield all(term.data.value for term in terms if not term.dims)
        self.terms = outer

    def when(self, condition):
        def run(body):
            with self._under(condition):
                body()

        return run

    def iterate(self, dim, init, where=lambda: True):
        def run(body):
            carried = [as_value(x).to(as_value(x).dtype) for x in init]
            self.open_loops.append(dim)
            for position in range(max(self.sizes[dim], 1) if self._is_unit(dim) else 1):
                self.positions[dim] = position
                with self._under(as_value(where()) & (self.sizes[dim] > 0)) as runs:
                    pairs = zip(map(as_value, body(*carried)), carried)
                    carried = [select(runs, new.to(promoted(new.dtype, old.dtype)), old) for new, old in pairs]
            self.open_loops.pop()
            return carried if not all(map(self._is_unit, self.open_loops)) else list(map(_settled, carried))

        return run

    # Reductions and products, with the rule for invalid positions.

    def _terms_along(self, dim):
        """A group is valid where the terms along finer dims all hold at one of its positions."""
        terms = [term for term in self.terms if term.dims and relative(dim, (*term.dims, *term.units))]
        finer = [term for term in terms if divisor_of(relative(dim, term.dims) or dim) < divisor_of(dim)]
        if not finer:
            return terms
        valid = functools.reduce(functools.partial(values.binary, "and"), finer)
        valid = in_groups(valid, relative(dim, valid.dims), dim, False)
        some = made(Bounded(valid.data.value.any(-1)), valid.dims[:-1], "bool")
        return [some, *(term for term in terms if all(term is not other for other in finer))]

    def _folded_dim(self, dim, *operands):
        """The dim to fold along, and the groups to keep apart, if any."""
        if not isinstance(dim, Within):
            return dim, None
        own = relative(dim.dim, dims_of(operands))
        return own if own and divisor_of(own) < dim.length else dim.dim, dim.dim / dim.length

    def _covering(self, x, dim, groups, fill):
        """The value along all of a dim, or along its groups and `~`."""
        dims = dims_of([x], dim)
        x = made(self._spread(x, dims), dims, x.dtype, [x])
        return in_groups(x, dim, groups, fill) if groups else x

    def _masked(self, x, terms, fill):
        fill = made(Bounded(fill), (), x.dtype)
        return functools.reduce(lambda x, term: select(term, x, fill), terms, x)

    def _along(self, dim, total):
        """The kernel adds up a tiled dim in parts, which it joins to other terms one by one."""
        return total if undivided(dim) in self.tiles else _settled(total)

    def _reduce(self, kind, x, init=None, *, dim):
        dtype = common_dtype([x] if init is None else [x, as_value(init)])
        dtype = dtype if kind != "add" else "f32" if dtype in FLOATS else "i64"
        (low, high), (dim, groups) = bounded.limits(dtype), self._folded_dim(dim, x)
        identity = {"add": 0, "max": low, "min": high}[kind]
        x = self._masked(x.to(dtype).to("f32" if dtype in FLOATS else dtype), self._terms_along(dim), identity)
        if not self._is_unit(dim):
            x, dim = self._covering(x, dim, groups, identity), "~" if groups else dim
            data = bounded.reduce(kind, x.data, x.dims.index(dim), identity)
            x = made(data, [each for each in x.dims if each != dim], x.dtype, [x])
        x = x if init is None else values.binary(kind, x, as_value(init).to(dtype).to(x.dtype))
        return self._along(dim, x).to(dtype)

    sum = functools.partialmethod(_reduce, "add")
    max = functools.partialmethod(_reduce, "max")
    min = functools.partialmethod(_reduce, "min")

    def mma(self, a, b, acc=None, dim=None, *, precision=None):
        dim, groups = self._folded_dim(dim, a, b)
        terms = [[term for term in self._terms_along(dim) if dims_of([term, x]) == [*x.dims]] for x in (a, b)]
        if precision:
            a, b = (made(bounded.as_tf32(x.data), x.dims, "f32", [x]) for x in (a, b))
        return self._product((a, b), terms, acc, dim, groups)

    def sparse_mma(self, kept, metadata, b, acc=None):
        (dim,) = (dim for dim in b.dims if f"{dim}/2" in kept.dims)
        (row,) = {*kept.dims} - {f"{dim}/2"}
        by_rows = [Bounded(*(part if x.dims[0] == row else part.T for part in x.data)) for x in (kept, metadata)]
        dense = bounded.decompress(by_rows[0], by_rows[1].value, self.sizes[dim])
        a = made(Bounded(*(part if row < dim else part.T for part in dense)), sorted([row, dim]), kept.dtype, [kept])
        if not np.isfinite(self._masked(b, self._terms_along(dim), 0).data.value).all():
            raise IllConditioned  # the zeros that are not stored may or may not be multiplied
        return self._product((a, b), [[], self._terms_along(dim)], acc, dim)

    def _product(self, factors, terms, acc, dim, groups=None):
        """`terms` holds those that zero each factor."""
        dtype = "f32" if factors[0].dtype in FLOATS else promoted("i32", *(x.dtype for x in factors))
        a, b = (x.to(dtype) for x in factors)
        if self._is_unit(dim):
            product = self._masked(a * b, self._terms_along(dim), 0)
        else:
            a, b, dims = self._masked(a, terms[0], 0), self._masked(b, terms[1], 0), dims_of(factors)
            for term, other in [(term, other) for own, other in zip(terms, (b, a)) for term in own]:
                bounded.check_skippable(term.on(dims).value, other.on(dims).value, dims.index(dim))
            if groups:
                a, b = (self._covering(x, dim, groups, 0) for x in (a, b))
                dim, dims, self.sizes["~"] = "~", dims_of([a, b]), a.data.value.shape[-1]
            data = bounded.contract(a.on(dims), b.on(dims), dims.index(dim))
            product = made(data, [each for each in dims if each != dim], dtype, factors)
        total = product if acc is None else product + acc
        if factors[0].dtype.startswith("f8") and not self._is_unit(dim):
            total = made(bounded.summed_coarsely(total.data, self.sizes[dim]), total.dims, total.dtype, [total])
        return self._along(dim, total)

    # Memory.

    def _locate(self, memory, at, *others):
        """The coordinates, the dims of those and of `others`, which positions are in range, and their flat places."""
        coordinates = [as_value(at[dim]) if dim in at else self.index(dim) for dim in memory.dims]
        dims = dims_of([*coordinates, *others])
        inside, places = np.ones([self.sizes[dim] for dim in dims], bool), 0
        for coordinate, size in zip(coordinates, memory.data.value.shape):
            position = coordinate.on(dims).value.astype(np.int64)
            inside, places = inside & (0 <= position) & (position < size), places * size + position
        return coordinates, dims, inside, np.broadcast_to(places, inside.shape)

    def read(self, memory, at=()):
        coordinates, dims, inside, places = self._locate(memory, at)
        parts = [np.zeros(inside.shape, stored.dtype) for stored in memory.data[:2]]
        for part, stored in zip(parts, memory.data):
            part[inside] = stored.reshape(-1)[places[inside]]
        return made(Bounded(*parts), dims, memory.dtype, coordinates)

    def _valid_elements(self, x, memory, at):
        _, dims, valid, places = self._locate(memory, at, x, *self.terms)
        for term in self.terms:
            valid = valid & term.on(dims).value
        return places[valid], Bounded(*(part[valid] for part in self._spread(x, dims)))

    def write(self, x, memory, at=()):
        places, elements = self._valid_elements(x.to(memory.dtype), memory, at)
        for stored, part in zip(memory.data[:2], elements):
            stored.reshape(-1)[places] = part


def _settled(x):
    return made(x.data.settled(), x.dims, x.dtype, [x])
