"""The values of the eager evaluation: whole arrays on named dims, with the operators and promotion of the manual."""

from dataclasses import dataclass, replace

import numpy as np

from . import bounded
from .bounded import FLOATS, INTEGERS, NUMPY, Bounded
from .dims import divisor_of, relative, undivided

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and"}
_COMPARISONS = ("eq", "ne", "lt", "le")


def _operators(op):
    return lambda a, b: binary(op, a, b), lambda a, b: binary(op, b, a)


@dataclass(frozen=True, eq=False)
class Value:
    data: Bounded  # each part has an axis for each dim
    dims: tuple  # sorted
    dtype: str
    units: frozenset = frozenset()  # the dims with a tile of 1 on whose position it depends
    weak: bool = False  # a Python number, a run-time scalar or a size
    literal: bool = False  # a Python number
    conjuncts: tuple = ()  # what `&` made it of
    half: str | None = None  # the 16-bit dtype in which it may be held
    unrounded: "Value | None" = None  # of a product of 16-bit numbers, which may fuse with a sum

    def on(self, dims):
        """The data, with an axis of length 1 for each other dim, and repeated over the groups of finer ones."""
        parts = self.data
        for axis, own in enumerate(self.dims):
            if (dim := relative(own, dims)) != own:
                groups = np.arange(dim.sizes[dim]) * divisor_of(dim) // divisor_of(own)
                parts = [part.take(groups, axis) for part in parts]
        return Bounded(
            *(part[(*(slice(None) if relative(dim, self.dims) else None for dim in dims), ...)] for part in parts)
        )

    def to(self, dtype):
        if dtype == self.dtype:
            return replace(self, weak=False, literal=False)
        result = made(bounded.cast(self.data, dtype), self.dims, dtype, [self])
        return replace(result, half=self.half, unrounded=self.unrounded) if dtype in (self.half, "f32") else result

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __or__, __ror__ = _operators("or")
    __xor__, __rxor__ = _operators("xor")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __eq__, __ne__, __rpow__ = _operators("eq")[0], _operators("ne")[0], _operators("pow")[1]

    def __and__(self, other):
        return replace(binary("and", self, other), conjuncts=(*terms_of(self), *terms_of(other)))

    __rand__ = __and__

    def __pow__(self, exponent):
        return self * self if exponent == 2 else binary("pow", self, exponent)

    def __pos__(self):
        return self

    def __neg__(self):
        return replace(
            _applied("neg", [self], self.dtype), half=self.half, unrounded=self.unrounded and -self.unrounded
        )

    def __abs__(self):
        return _applied("abs", [self], self.dtype)

    def __invert__(self):
        return self ^ (True if self.dtype == "bool" else -1)


def made(data, dims, dtype, sources=()):
    data = Bounded(*np.broadcast_arrays(np.asarray(data.value, NUMPY[dtype]), *data[1:]))
    units = frozenset().union(*(source.units for source in sources))
    return Value(data, tuple(dims), dtype, units, half=dtype if dtype in ("f16", "bf16") else None)


def as_value(x):
    if isinstance(x, Value):
        return x
    dtype = {bool: "bool", float: "f32"}.get(type(x)) or ("i32" if -(2**31) <= x < 2**31 else "i64")
    return replace(made(Bounded(np.float32(x) if dtype == "f32" else x), (), dtype), weak=True, literal=True)


def terms_of(condition):
    return as_value(condition).conjuncts or (as_value(condition),)


def dims_of(values, *others):
    """Of a dim and its groups, only the finest."""
    dims = sorted((*others, *(dim for value in values for dim in value.dims)), key=divisor_of, reverse=True)
    return sorted({undivided(dim): dim for dim in dims}.values())


def in_groups(x, dim, groups, fill):
    """Along the groups in place of `dim`, and along a last dim `~` for the positions within each."""
    length, axis = divisor_of(groups) // divisor_of(dim), x.dims.index(dim)

    def folded(part, fill):
        padding = [(0, -size % length * (place == axis)) for place, size in enumerate(part.shape)]
        shape = (*part.shape[:axis], groups.sizes[groups], length, *part.shape[axis + 1 :])
        return np.moveaxis(np.pad(part, padding, constant_values=fill).reshape(shape), axis + 1, -1)

    dims = [*(groups if each == dim else each for each in x.dims), "~"]
    return made(Bounded(*map(folded, x.data, (fill, 0, 0, 1))), dims, x.dtype, [x])


def promoted(*dtypes):
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if floats:
        return "f32" if len(floats) > 1 else floats.pop()
    common = np.result_type(*(NUMPY[dtype] for dtype in dtypes))
    return next((name for name, kind in INTEGERS.items() if kind == common), "bool")


def common_dtype(values):
    if any(value.dtype in FLOATS and not value.weak for value in values):
        values = [value for value in values if not value.weak]
    elif any(value.dtype in INTEGERS and not value.literal for value in values):
        values = [value for value in values if not value.literal or value.dtype in FLOATS]
    return promoted(*(value.dtype for value in values))


def _applied(op, operands, dtype):
    """Floats are computed with in f32, and then rounded."""
    dims, working = dims_of(operands), "f32" if dtype in FLOATS else dtype
    operands = [(x if x.weak and op not in _COMPARISONS else x.to(dtype)).to(working) for x in operands]
    parts = [x.on(dims) for x in operands]
    data = bounded.elementwise(op, *parts)
    for place, x in enumerate(operands if op in ("add", "sub") else ()):
        if x.unrounded:
            exact = x.unrounded.on(dims)
            fused = bounded.elementwise(op, *parts[:place], exact, *parts[place + 1 :])
            data = bounded.maybe_fused(parts[place], exact, data, fused, x.half)
    if op in _COMPARISONS:
        return made(data, dims, "bool", operands)
    return made(data, dims, working, operands).to(dtype)


def binary(op, a, b):
    operands = as_value(a), as_value(b)
    dtype = common_dtype(operands)
    dtype = "f32" if op == "div" and dtype not in FLOATS else dtype
    halves = {x.half for x in operands if not x.literal}
    if op == "mul" and dtype in FLOATS and len(halves) == 1 and None not in halves:
        product = _applied(op, operands, "f32")
        return replace(product, half=halves.pop(), unrounded=product).to(dtype)
    result = _applied(_ON_BOOLS.get(op, op) if dtype == "bool" else op, operands, dtype)
    return replace(result, weak=all(x.weak for x in operands))


def function(name, x):
    return _applied(name, [x], x.dtype if x.dtype in FLOATS else "f32")


def whole(name, x):
    return _applied(name, [x], x.dtype) if x.dtype in FLOATS else x


def select(condition, a, b):
    condition, a, b = operands = as_value(condition), as_value(a), as_value(b)
    dims, dtype = dims_of(operands), common_dtype([a, b])
    return made(bounded.select(*(x.on(dims) for x in (condition, a.to(dtype), b.to(dtype)))), dims, dtype, operands)
