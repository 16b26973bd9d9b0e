"""The ops whose result depends on their inputs alone."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from wavegen.ir import DType, Node, Value, f32
from wavegen.ir.attributes import BYTES, DISTANCE, INDEX, KIND, VALUE

from .errors import Fault
from .registers import STORAGE, Register, convert, number, spread, widen

Function = Callable[..., Register]

_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _flushed(value: Register) -> Register:
    return value * (np.abs(value) >= _SMALLEST_NORMAL)


def _rounded_once(function: Function) -> Function:
    """NumPy's own f32 functions are off by up to several ulp, depending on the host."""
    return lambda *operands: function(*(operand.astype(np.float64) for operand in operands)).astype(np.float32)


def _with_one_nan(function: Function) -> Function:
    """The hardware makes only one. NumPy keeps its first operand's, so two lanes that swap values would disagree."""
    return lambda a, b: np.where(np.isnan(result := function(a, b)), np.float32(np.nan), result)[()]


def _unsigned(value: Register) -> Register:
    return value.astype(np.uint32 if value.itemsize == 4 else np.uint64)


def _divisor(value: Register) -> Register:
    if not (value.all() if value.ndim else value):
        raise Fault("divides an integer by zero")
    return value


def _remainder(a: Register, b: Register) -> Register:
    if ((b == -1) & (a == np.iinfo(a.dtype).min)).any():
        raise Fault("divides the least integer by -1, which overflows")
    return np.fmod(a, _divisor(b))


def _select(condition: Register, a: Register, b: Register) -> Register:
    return np.where(condition, a, b) if condition.ndim else a if condition else b


def _build(lanes: int, *elements: Register) -> Register:
    vector = np.empty((len(elements), lanes), elements[0].dtype)
    for index, element in enumerate(elements):
        vector[index] = element
    return vector


def _bytes_of(register: Register, like: Value, lanes: int) -> Register:
    """A row for each lane."""
    return np.ascontiguousarray(spread(np.asarray(register), like.length, lanes).T).view(np.uint8)


def _reinterpret(node: Node, lanes: int, *operands: Register) -> Register:
    """The operands' bytes, or those that the node picks, as its result."""
    dtype, length = node.result.dtype, node.result.length
    rows = [_bytes_of(operand, like, lanes) for operand, like in zip(operands, node.inputs)]
    padded = np.hstack([*rows, np.zeros((lanes, length * dtype.bytes), np.uint8)])
    elements = padded.take(node.get(BYTES, range(length * dtype.bytes)), 1).view(STORAGE[dtype]).T
    return elements if length > 1 else elements[0]


def _pick_by_lane(node: Node, lanes: int, a: Register, b: Register, step: Register) -> Register:
    shifts = 4 * np.arange(4)
    selectors = np.broadcast_to((np.array(node[BYTES]) << shifts).sum() + step, lanes)
    numbers = selectors[:, None] >> shifts & 15
    if (numbers > 7).any() or (selectors >> 16).any():
        raise Fault("picks a byte beyond the eight of its inputs")
    rows = np.hstack([_bytes_of(word, node.result, lanes) for word in (a, b)])
    return np.ascontiguousarray(np.take_along_axis(rows, numbers, 1)).view(np.int32)[:, 0]


def _packed(kind: str, dtype: DType, a: Register, b: Register) -> Register:
    return convert(ON_ANY[kind](widen(a, dtype), widen(b, dtype)), f32, dtype)


def _maximum(a: Any, b: Any) -> Any:
    """+0 is above -0, as on the hardware, so that lanes agree in whichever order they take the two."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))[()]


def _minimum(a: Any, b: Any) -> Any:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))[()]


ON_ANY: dict[str, Function] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": _minimum,
    "max": _maximum,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "select": _select,
}
_ON_INTEGERS: dict[str, Function] = {
    **ON_ANY,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "div": lambda a, b: (a - _remainder(a, b)) // b,
    "rem": _remainder,
    "mulhi": lambda a, b: (_unsigned(a).astype(np.uint64) * _unsigned(b) >> np.uint64(32)).astype(np.int32),
    "udiv": lambda a, b: (_unsigned(a) // _unsigned(_divisor(b))).astype(a.dtype),
    "urem": lambda a, b: (_unsigned(a) % _unsigned(_divisor(b))).astype(a.dtype),
    "ult": lambda a, b: _unsigned(a) < _unsigned(b),
}
_ON_FLOATS: dict[str, Function] = {
    **ON_ANY,
    "div": operator.truediv,
    "fast_div": operator.truediv,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "pow": _rounded_once(np.power),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "log1p": _rounded_once(np.log1p),
    "expm1": _rounded_once(np.expm1),
    "log2": _rounded_once(np.log2),
    "log": _rounded_once(np.log),
    "sqrt": np.sqrt,
    "tanh": _rounded_once(np.tanh),
    "sin": _rounded_once(np.sin),
    "cos": _rounded_once(np.cos),
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(np.float32),
    "reciprocal": lambda a: _flushed(np.reciprocal(_flushed(a))),
    "exp2": lambda a: _flushed(_rounded_once(np.exp2)(a)),
    "rsqrt": lambda a: np.reciprocal(np.sqrt(a)),
    "erf": lambda a: torch.from_numpy(np.array(a)).erf().numpy(),
}
_REDUCERS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}


def function_of(node: Node, lanes: int) -> Function | None:
    """What computes the node's result from its inputs, if nothing else goes into it."""
    if len(node.results) != 1:
        return None
    dtype, length = node.result.dtype, node.result.length
    match node.op:
        case "constant":
            constant = number(node[VALUE], dtype)
            constant = spread(constant, length, lanes) if length > 1 else constant
            return lambda: constant
        case "extract":
            return operator.itemgetter(node[INDEX])
        case "build":
            return partial(_build, lanes)
        case "splat":
            return lambda scalar: spread(scalar, length, lanes)
        case "pick_bytes" if len(node.inputs) == 3:
            return partial(_pick_by_lane, node, lanes)
        case "reinterpret" | "pick_bytes":
            return partial(_reinterpret, node, lanes)
        case "and_xor":
            return lambda a, b, c: a & b ^ c
        case "packed":
            return partial(_packed, node[KIND], dtype)
        case "cast":
            return partial(convert, source=node.inputs[0].dtype, result=dtype)
        case "bitcast":
            return lambda value: value.view(STORAGE[dtype])
        case "reduce":
            reducer = _REDUCERS[node[KIND]]
            return lambda vector: reducer.reduce(vector, 0, STORAGE[dtype]) if vector.ndim == 2 else vector
        case "shuffle":
            partners = np.arange(lanes) ^ node[DISTANCE]
            if partners.max() >= lanes:
                raise Fault(f"reaches past the {lanes} lanes of a wave")
            return lambda scalar: scalar[partners] if scalar.ndim else scalar
        case "permute":
            return lambda word, lane: word[..., spread(lane, lanes)] if word.ndim else word
        case "vote":
            return np.any
        case "uniform":
            return lambda scalar: scalar[0] if scalar.ndim else scalar
    if not node.inputs:
        return None
    operand = node.inputs[-1].dtype
    function = (_ON_FLOATS if operand.is_float else _ON_INTEGERS).get(node.op)
    if function and operand.is_narrow and node.op != "select":
        raise Fault(f"computes on {operand}, which may only be moved, selected and cast")
    if function and node.op in _REDUCERS and operand.is_float and any(x.made_by("shuffle") for x in node.inputs):
        return _with_one_nan(function)
    return function
