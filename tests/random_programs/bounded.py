"""Arithmetic on whole arrays that keeps, for each element, how far a right result may lie from it.

The bound is 0 wherever the result is exact in any order of evaluation, which for whole numbers is nearly everywhere.
"""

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


_EXACT = {
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "shl": np.left_shift, "shr": np.right_shift,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "floordiv": np.floor_divide, "mod": np.mod,
    "ult": lambda a, b: a.astype(np.uint64) < b.astype(np.uint64),
}  # fmt: skip
_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.minimum, "max": np.maximum, "neg": np.negative,
    "abs": np.abs,
}  # fmt: skip
_FUNCTIONS = {
    "exp": np.exp, "exp2": np.exp2, "log": np.log, "log2": np.log2, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh, "erf": lambda x: torch.erf(torch.tensor(x)).numpy(), "sin": np.sin, "cos": np.cos,
    "reciprocal": np.reciprocal,
}  # fmt: skip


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
    return Bounded(np.where(condition.value, a.value, b.value), np.where(condition.value, a.error, b.error))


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
        return _computed(value, a.error * np.abs(b.value) + b.error * np.abs(a.value) + a.error * b.error)
    return _computed(value, sum(x.error for x in operands))


def _total(value, magnitude, error, grain):
    """A sum in any order, of terms that are multiples of `grain`. Matrix instructions truncate as they add."""
    exact = (magnitude < grain * 2**23) & (error == 0)
    return _computed(np.asarray(value), np.where(exact, 0, error + 64 * _ULP * magnitude))


def _grain(x):
    return next((2.0**-bits for bits in range(8) if not np.any(np.nan_to_num(x) % 2.0**-bits)), 0)


def reduce(kind, x, axis, identity):
    error = np.broadcast_to(x.error, x.value.shape)
    if kind == "add" and x.value.dtype.kind == "f":
        parts = (part.sum(axis, keepdims=True) for part in (x.value, np.abs(x.value), error))
        return _total(*parts, _grain(x.value))
    value = (_EXACT | _ARITHMETIC)[kind].reduce(x.value, axis, x.value.dtype, keepdims=True, initial=identity)
    return Bounded(value, error.max(axis, keepdims=True, initial=0))


def add_at(memory, places, x):
    """In place, at flat positions that may repeat."""
    value, error = (part.reshape(-1) for part in memory)
    magnitude, grain = np.abs(value), min(_grain(value), _grain(x.value))
    for total, terms in ((value, x.value), (error, x.error), (magnitude, np.abs(x.value))):
        np.add.at(total, places, terms)
    if value.dtype.kind == "f":
        error[:] = _total(value, magnitude, error, grain).error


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
