"""Arithmetic on whole arrays that keeps, for each element, how far a right result may lie from it.

The bound is 0 wherever the result is exact in any order of evaluation, which for whole numbers is nearly everywhere.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FLOATS |= {"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
INTEGERS = {"i8": np.int8, "u8": np.uint8, "i16": np.int16, "i32": np.int32, "u32": np.uint32, "i64": np.int64}
_ONLY_CAST = {"i4": np.int8, "u4": np.uint8, "f4e2m1": np.float64, "f8e8m0": np.float64}
NUMPY = dict.fromkeys(FLOATS, np.float64) | INTEGERS | _ONLY_CAST | {"bool": np.bool_}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_ULP = 2.0**-23


class IllConditioned(Exception):
    """The language leaves the program's result open: rounding decides it, or whether a zero meets an infinity."""


class Bounded(NamedTuple):
    value: np.ndarray
    error: np.ndarray | float = 0.0
    # Of a sum whose terms may still be regrouped with whatever it is added to: their absolute values added up, and a
    # number that each is a multiple of. Terms that cancel in the whole sum need not do so in one tile's part of it.
    magnitude: np.ndarray | float = 0.0
    grain: np.ndarray | float = 1.0

    def settled(self):
        return Bounded(self.value, self.error)


_EXACT = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "round": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
}
FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh,
    "erf": lambda x: torch.erf(torch.tensor(x)).numpy(),
    "sin": np.sin,
    "cos": np.cos,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def _certain(x):
    if np.any(x.error):
        raise IllConditioned
    return x.value


def limits(dtype):
    """The identities of a maximum and of a minimum."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == "bool" else (np.iinfo(NUMPY[dtype]).min, np.iinfo(NUMPY[dtype]).max)


def rounded(x, dtype):
    """An exact number rounds in one way only. Any other keeps its value, and its bound grows."""
    info, saturates = torch.finfo(FLOATS[dtype]), dtype == "f8e4m3"
    value = np.clip(x.value, info.min, info.max) if saturates else x.value
    nearest = torch.tensor(value).to(torch.float32).to(FLOATS[dtype]).double().numpy()
    reach = np.abs(value) + x.error
    wider = np.where(saturates | (reach < info.max), x.error + info.eps * np.maximum(reach, info.tiny), np.inf)
    exact = (x.error == 0) | ~np.isfinite(x.value)
    return Bounded(np.where(exact, nearest, value), np.where(exact, 0, wider))


def as_tf32(x):
    cut = (x.value.astype(np.float32).view(np.int32) & 0x1FFF != 0) | (x.error != 0)
    return Bounded(x.value, np.where(cut & np.isfinite(x.value), x.error + 2.0**-10 * (np.abs(x.value) + x.error), 0))


def _computed(value, error):
    """An f32 result. Whether it is rounded depends on what fuses."""
    inexact = (value.astype(np.float32) != value) | (error != 0)
    error = np.where(np.abs(value) < 3e38, error + inexact * 2 * _ULP * np.abs(value), np.inf)
    return Bounded(value, np.where(np.isfinite(value), error, 0))


def _coarsely(value, dtype):
    """To one of the dtypes that nothing computes with."""
    if dtype == "f8e8m0":
        return torch.tensor(value).float().to(torch.float8_e8m0fnu).double().numpy()
    if dtype == "f4e2m1":
        magnitude = np.fmin(np.abs(value.astype(np.float64)), 6)
        step = np.where(magnitude < 2, 0.5, np.where(magnitude < 4, 1, 2))
        return np.where(np.isnan(value), 6, np.copysign(np.rint(magnitude / step) * step, value))
    low = -8 if dtype == "i4" else 0
    if value.dtype.kind == "f":
        return np.clip(np.nan_to_num(value), low, low + 15).astype(NUMPY[dtype])
    return (value.astype(np.int64) - low) % 16 + low


def cast(x, dtype):
    if dtype in _ONLY_CAST:
        return Bounded(_coarsely(_certain(x), dtype))
    if dtype in FLOATS and x.value.dtype.kind == "f":
        return rounded(x, dtype)
    if dtype in FLOATS:
        value = x.value.astype(np.float32).astype(np.float64)
        return rounded(Bounded(value), dtype) if not np.any(x.magnitude) else _total(value, x.magnitude, 0, 1)
    value, (low, high) = _certain(x), limits(dtype)
    if value.dtype.kind != "f" or dtype == "bool":
        return Bounded(value.astype(NUMPY[dtype]))
    whole = np.clip(np.nan_to_num(value), low, np.nextafter(high, 0)).astype(NUMPY[dtype])
    return Bounded(np.where(value >= high, high, whole).astype(NUMPY[dtype]))


def _sign_in_doubt(x):
    return (x.error > 0) & (x.error >= np.abs(x.value))


def select(condition, a, b):
    return Bounded(*(np.where(condition.value, *parts) for parts in zip(a, b)))


def elementwise(op, a, b=None):
    operands = [a] if b is None else [a, b]
    if op == "floordiv" and a.value.dtype.kind == "f":  # past 2^24, the steps of the division round
        value = np.asarray(_certain(a) // _certain(b))
        return _computed(value, (np.abs(a.value) >= 2**24) * 2 * _ULP * np.abs(value))
    if op in _EXACT or a.value.dtype.kind != "f":
        return Bounded(np.asarray((_EXACT | _ARITHMETIC)[op](*map(_certain, operands))))
    if op in FUNCTIONS:
        function = FUNCTIONS[op]
        value = np.asarray(function(a.value))
        moved = np.fmax(*(np.abs(function(a.value + sign * a.error) - value) for sign in (1, -1)))
        return _computed(value, moved + 1e-4 * np.abs(value) + (1e-30 if op in ("exp", "exp2") else 1e-5))
    if op == "pow":
        return elementwise("exp", elementwise("mul", elementwise("log", a), b))
    if op == "div":
        value, least = np.asarray(a.value / b.value), np.maximum(np.abs(b.value) - b.error, 0)
        return _computed(value, (a.error + np.abs(value) * b.error) / least + 2 * _ULP * np.abs(value))
    value = np.asarray(_ARITHMETIC[op](*(x.value for x in operands)))
    if any(np.any(np.isinf(value) & (_sign_in_doubt(x) if op == "mul" else np.isinf(x.error))) for x in operands):
        raise IllConditioned
    if op == "mul":
        result = _computed(value, a.error * np.abs(b.value) + b.error * np.abs(a.value) + a.error * b.error)
    else:
        result = _computed(value, sum(x.error for x in operands))
    if op not in ("add", "sub", "mul", "neg") or not any(np.any(x.magnitude) for x in operands):
        return result
    magnitudes, grains = zip(*map(_terms, operands))
    if op in ("mul", "neg"):
        return result._replace(magnitude=math.prod(magnitudes), grain=math.prod(grains))
    total = _total(value, sum(magnitudes), a.error + b.error, min(grains))
    adds_zero = (magnitudes[0] + a.error == 0) | (magnitudes[1] + b.error == 0)
    return total._replace(error=np.where(adds_zero, result.error, total.error))


def maybe_fused(product, unrounded, result, fused, dtype):
    """`result` is a sum with a product rounded to 16 bits, and `fused` the same sum without that rounding."""
    if np.any(np.isinf(product.value) & (np.abs(fused.value) <= torch.finfo(FLOATS[dtype]).max)):
        raise IllConditioned
    moved = np.isfinite(result.value) & (product.value != unrounded.value)
    distance = np.where(moved, np.abs(fused.value - result.value) + fused.error, 0)
    return result._replace(error=np.maximum(result.error, distance))


def _total(value, magnitude, error, grain):
    """A sum in any order, of terms that are multiples of `grain`. Matrix instructions truncate as they add."""
    exact = (magnitude < grain * 2**23) & (error == 0)
    total = _computed(np.asarray(value), np.where(exact, 0, error + 64 * _ULP * magnitude))
    return total._replace(magnitude=magnitude, grain=grain)


def summed_coarsely(total, count):
    """Hopper's fp8 instruction cuts each of its `count` terms, and its accumulator, to 13 bits below the largest."""
    magnitude, grain = _terms(total)
    exact = (magnitude < grain * 2**12) & (total.error == 0) | ~np.isfinite(total.value)
    return total._replace(error=np.where(exact, total.error, total.error + (count + 1) * 2.0**-13 * magnitude))


def _grain(x):
    x = np.where(np.isfinite(x), x, 0)
    return next((2.0**-bits for bits in range(8) if np.array_equal(scaled := x * 2**bits, np.rint(scaled))), 0)


def _terms(x):
    """The magnitude and grain that `x` brings to a sum."""
    return np.maximum(np.abs(x.value), x.magnitude), np.min(x.grain, initial=_grain(x.value))


def reduce(kind, x, axis, identity):
    if kind == "add" and x.value.dtype.kind == "f":
        magnitude, grain = _terms(x)
        return _total(*(part.sum(axis) for part in (x.value, magnitude, x.error)), grain)
    value = _ARITHMETIC[kind].reduce(x.value, axis, x.value.dtype, initial=identity)
    if kind == "add":  # its parts may be cast to floats one by one
        return Bounded(value, 0, np.abs(x.value.astype(np.float64)).sum(axis))
    return Bounded(value, np.where(np.isfinite(value), x.error.max(axis, initial=0), 0))


def scan(x, decay, axis, reverse):
    """y[i] = decay[i] * y[i - 1] + x[i], for exact decays."""
    factors = np.moveaxis(_certain(decay), axis, 0)[:: -1 if reverse else 1]

    def recur(terms, factors):
        steps = np.moveaxis(terms := np.array(terms), axis, 0)[:: -1 if reverse else 1]
        for at in range(1, len(steps)):
            steps[at] += factors[at] * steps[at - 1]
        return terms

    if x.value.dtype.kind != "f":
        return Bounded(recur(x.value, factors))
    magnitude, grain = _terms(x)
    sizes = (recur(part.astype(np.float64), np.abs(factors)) for part in (magnitude, x.error))
    return _total(recur(x.value, factors), *sizes, grain * (_grain(factors) == 1)).settled()


def add_at(memory, places, x, dtype):
    """In place, at flat positions that may repeat."""
    value, error = memory.value.reshape(-1), memory.error.reshape(-1)
    if dtype not in FLOATS:
        np.add.at(value, places, x.value)
        return
    (magnitude, grain), (added, added_grain) = _terms(Bounded(value)), _terms(x)
    for total, terms in ((value, x.value), (error, x.error), (magnitude, added)):
        np.add.at(total, places, terms)
    error[:] = _total(value, magnitude, error, grain := min(grain, added_grain)).error
    if dtype != "f32":  # each addend and each sum is rounded
        info, count = torch.finfo(FLOATS[dtype]), np.bincount(places, minlength=value.size)
        exact = (magnitude * info.eps <= 2 * grain) & (error == 0)
        exact |= np.isnan(value) | np.isinf(value) & (dtype != "f8e4m3")
        wider = error + count * info.eps * np.maximum(magnitude + error, info.tiny)
        error[:] = np.where(exact, 0, np.where(magnitude + wider < info.max, wider, np.inf))


def _contracted(x, y, axis):
    axes = list(range(x.ndim))
    return np.einsum(x, axes, y, axes, [n for n in axes if n != axis], optimize=True)


def check_skippable(valid, factor, axis):
    """0 x inf is NaN in a step that runs, and nothing in one that is skipped."""
    if not np.isfinite(factor).all() and _contracted(~valid, ~np.isfinite(factor), axis).any():
        raise IllConditioned


def contract(a, b, axis):
    if a.value.dtype.kind != "f":
        return Bounded(_contracted(a.value, b.value, axis))
    for x, y in ((a, b), (b, a)):
        if np.isinf(y.value).any() and _contracted(_sign_in_doubt(x), np.isinf(y.value), axis).any():
            raise IllConditioned
    left, right = np.abs(a.value), np.abs(b.value)
    error = _contracted(left + a.error, b.error, axis) + _contracted(a.error, right, axis)
    magnitude = _contracted(left, right, axis)
    return _total(_contracted(a.value, b.value, axis), magnitude, error, _grain(left) * _grain(right))


def decompress(kept, words, columns):
    """The 2:4 matrix that values and metadata stand for. All three have the rows first."""
    number = np.arange(kept.value.shape[1])
    places = number // 2 * 4 + (words[:, number // 16] >> number % 16 * 2 & 3)
    dense = [np.zeros((len(words), -(-columns // 4) * 4), part.dtype) for part in kept[:2]]
    for whole, part in zip(dense, kept):
        np.put_along_axis(whole, places, part, axis=1)
    if not np.isfinite(dense[0][:, columns:]).all():
        raise IllConditioned
    return Bounded(*np.broadcast_arrays(*(whole[:, :columns] for whole in dense), 0.0, 1.0))
