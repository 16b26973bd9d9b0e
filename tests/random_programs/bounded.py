"""Arithmetic on whole arrays that keeps, for each element, how far a right result may lie from it.

The bound is 0 wherever the result is exact in any order of evaluation, which for whole numbers is nearly everywhere.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

NUMPY = {"f16": np.float64, "bf16": np.float64, "f32": np.float64, "i32": np.int32, "i64": np.int64, "bool": np.bool_}
_TORCH = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_ULP = 2.0**-23


class IllConditioned(Exception):
    """Rounding decides the program's result, so that no comparison could fail."""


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
    "ult": lambda a, b: a.astype(np.uint64) < b.astype(np.uint64),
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
_FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh,
    "erf": lambda x: torch.erf(torch.tensor(x)).numpy(),
    "sin": np.sin,
    "cos": np.cos,
    "reciprocal": np.reciprocal,
}


def _certain(x):
    if np.any(x.error):
        raise IllConditioned
    return x.value


def rounded(x, dtype):
    """An exact number rounds in one way only. Any other keeps its value, and its bound grows."""
    nearest = torch.tensor(x.value).to(torch.float32).to(_TORCH[dtype]).double().numpy()
    limits, reach = torch.finfo(_TORCH[dtype]), np.abs(x.value) + x.error
    wider = np.where(reach < limits.max, x.error + limits.eps * np.maximum(reach, limits.tiny), np.inf)
    exact = (x.error == 0) | np.isinf(x.value)
    return Bounded(np.where(exact, nearest, x.value), np.where(exact, 0, wider))


def _computed(value, error):
    """An f32 result. Whether it is rounded depends on what fuses."""
    inexact = (value.astype(np.float32) != value) | (error != 0)
    error = np.where(np.abs(value) < 3e38, error + inexact * 2 * _ULP * np.abs(value), np.inf)
    return Bounded(value, np.where(np.isfinite(value), error, 0))


def cast(x, dtype):
    if dtype in _TORCH:
        return rounded(Bounded(x.value.astype(np.float64), x.error), dtype)
    value, limits = _certain(x), np.iinfo(NUMPY[dtype])
    if value.dtype.kind != "f":
        return Bounded(value.astype(NUMPY[dtype]))
    whole = np.clip(np.nan_to_num(value), limits.min, np.nextafter(limits.max, 0)).astype(NUMPY[dtype])
    return Bounded(np.where(value >= limits.max, limits.max, whole).astype(NUMPY[dtype]))


def select(condition, a, b):
    return Bounded(*(np.where(condition.value, *parts) for parts in zip(a, b)))


def elementwise(op, a, b=None):
    operands = [a] if b is None else [a, b]
    if op in _EXACT or a.value.dtype.kind != "f":
        return Bounded(np.asarray((_EXACT | _ARITHMETIC)[op](*map(_certain, operands))))
    if op in _FUNCTIONS:
        function = _FUNCTIONS[op]
        value = np.asarray(function(a.value))
        moved = np.fmax(*(np.abs(function(a.value + sign * a.error) - value) for sign in (1, -1)))
        return _computed(value, moved + 1e-4 * np.abs(value) + (1e-30 if op.startswith("exp") else 1e-5))
    if op == "div":
        value, least = np.asarray(a.value / b.value), np.maximum(np.abs(b.value) - b.error, 0)
        return _computed(value, (a.error + np.abs(value) * b.error) / least + 2 * _ULP * np.abs(value))
    value = np.asarray(_ARITHMETIC[op](*(x.value for x in operands)))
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
    if np.any(np.isinf(product.value) & (np.abs(fused.value) <= torch.finfo(_TORCH[dtype]).max)):
        raise IllConditioned
    moved = np.isfinite(result.value) & (product.value != unrounded.value)
    distance = np.where(moved, np.abs(fused.value - result.value) + fused.error, 0)
    return result._replace(error=np.maximum(result.error, distance))


def _total(value, magnitude, error, grain):
    """A sum in any order, of terms that are multiples of `grain`. Matrix instructions truncate as they add."""
    exact = (magnitude < grain * 2**23) & (error == 0)
    total = _computed(np.asarray(value), np.where(exact, 0, error + 64 * _ULP * magnitude))
    return total._replace(magnitude=magnitude, grain=grain)


def _grain(x):
    return next((2.0**-bits for bits in range(8) if not np.any(np.nan_to_num(x) % 2.0**-bits)), 0)


def _terms(x):
    """The magnitude and grain that `x` brings to a sum."""
    return np.maximum(np.abs(x.value), x.magnitude), np.min(x.grain, initial=_grain(x.value))


def reduce(kind, x, axis, identity):
    error = np.broadcast_to(x.error, x.value.shape)
    if kind == "add" and x.value.dtype.kind == "f":
        magnitude, grain = _terms(x)
        return _total(*(part.sum(axis, keepdims=True) for part in (x.value, magnitude, error)), grain)
    value = (_EXACT | _ARITHMETIC)[kind].reduce(x.value, axis, x.value.dtype, keepdims=True, initial=identity)
    return Bounded(value, error.max(axis, keepdims=True, initial=0))


def add_at(memory, places, x):
    """In place, at flat positions that may repeat."""
    value, error = memory.value.reshape(-1), memory.error.reshape(-1)
    (magnitude, grain), (added, added_grain) = _terms(Bounded(value)), _terms(x)
    for total, terms in ((value, x.value), (error, x.error), (magnitude, added)):
        np.add.at(total, places, terms)
    if value.dtype.kind == "f":
        error[:] = _total(value, magnitude, error, min(grain, added_grain)).error


def contract(a, b, axis):
    def product(x, y):
        axes = list(range(x.ndim))
        x, y = np.broadcast_to(x, a.value.shape), np.broadcast_to(y, b.value.shape)
        return np.expand_dims(np.einsum(x, axes, y, axes, [n for n in axes if n != axis], optimize=True), axis)

    if a.value.dtype.kind != "f":
        return Bounded(product(a.value, b.value).astype(a.value.dtype))
    if not (np.isfinite(a.value).all() and np.isfinite(b.value).all()):
        raise IllConditioned  # 0 x inf is NaN in a step that runs, and nothing in one that is skipped
    left, right = np.abs(a.value), np.abs(b.value)
    error = product(left + a.error, b.error + 0 * right) + product(a.error + 0 * left, right)
    return _total(product(a.value, b.value), product(left, right), error, _grain(left) * _grain(right))
