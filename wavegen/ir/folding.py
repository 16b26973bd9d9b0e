"""What a node comes to when its inputs are constants or identities."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .attributes import INDEX
from .graph import Value
from .types import MINIFLOATS, DType, Type, bf16, f4e2m1, f8e5m2, f8e8m0, f16, f32

_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "ult": lambda a, b: a % 2**64 < b % 2**64,
}
_ON_FLOATS: dict[str, Callable[..., Any]] = {"mul": operator.mul, "neg": operator.neg}
_RIGHT_IDENTITY = {"add": 0, "sub": 0, "mul": 1, "udiv": 1, "or": 0, "xor": 0, "shl": 0, "shr": 0}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor"}


def as_dtype(number: float, dtype: DType) -> float:
    """The number that a constant of this dtype really holds."""
    if dtype.kind == "bool":
        return bool(number)
    if dtype.kind == "int":
        low = int(dtype.limits[0])
        return (int(number) - low) % (1 << dtype.bits) + low
    if dtype == f8e8m0:
        return _power_of_two(abs(as_dtype(number, f32)))
    if dtype == f4e2m1 and math.isnan(number):
        return MINIFLOATS[dtype].ceiling
    if (format := MINIFLOATS.get(dtype)) and not math.isnan(number):
        magnitude = min(abs(as_dtype(number, f32)), format.ceiling)
        step = max(2.0 ** (math.frexp(magnitude)[1] - 1 - format.fraction_bits), format.smallest)
        magnitude = round(magnitude / step) * step
        return math.copysign(math.inf if dtype == f8e5m2 and magnitude == format.ceiling else magnitude, number)
    try:
        (single,) = struct.unpack("<f", struct.pack("<f", float(number)))
        if dtype == f16:
            return struct.unpack("<e", struct.pack("<e", single))[0]
    except OverflowError:
        return math.inf if number > 0 else -math.inf
    if dtype == bf16 and math.isfinite(single):
        (bits,) = struct.unpack("<I", struct.pack("<f", single))
        return struct.unpack("<f", struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]
    return single


def _power_of_two(magnitude: float) -> float:
    """As an f8e8m0, which has no zero and no infinity."""
    if not magnitude < 1.5 * 2.0**127:
        return math.nan
    if magnitude <= 2.0**-126:
        return 2.0**-127 if magnitude <= 2.0**-127 else 2.0**-126
    fraction, exponent = math.frexp(magnitude)
    return 2.0 ** (exponent - (fraction < 0.75))


def fold(op: str, inputs: Sequence[Value], type: Type, attrs: dict[str, Any]) -> Value | float | None:
    """An existing value or a number that equals the node's result, or None."""
    if not inputs:
        return None
    first, numbers = inputs[0], [value.constant for value in inputs]
    if op in ("cast", "broadcast", "splat", "repeat"):
        if first.type == type:
            return first
        if numbers[0] is not None and (type.dtype.is_float or not first.dtype.is_float):
            return numbers[0]
        widened = first.made_by("cast") if op == "cast" and first.dtype == f32 else None
        return widened.inputs[0] if widened and type.dtype.is_float and widened.inputs[0].type == type else None
    if op == "bitcast":
        earlier = first.made_by("bitcast")
        return earlier.inputs[0] if earlier and earlier.inputs[0].type == type else None
    if op == "select" and numbers[0] is not None:
        chosen = inputs[1 if numbers[0] else 2]
        return chosen if chosen.type == type else chosen.constant
    if op == "extract":
        return _extracted(first, attrs["index"])
    if op == "build":
        return _rebuilt(inputs, type)
    table = _ON_FLOATS if first.dtype.is_float else _ON_INTEGERS
    if op in table and None not in numbers:
        return table[op](*numbers)
    if op in table and len(inputs) == 2:
        folded = _with_identity(op, first, numbers[1], type)
        return _with_identity(op, inputs[1], numbers[0], type) if folded is None and op in _COMMUTATIVE else folded
    return None


def _with_identity(op: str, value: Value, number: float | None, type: Type) -> Value | float | None:
    if number is None:
        return None
    if not value.dtype.is_float and (op, number) in (("mul", 0), ("and", 0), ("urem", 1)):
        return 0
    if value.dtype.kind == "bool" and op == "or" and number:
        return True
    neutral = number == _RIGHT_IDENTITY.get(op) or (value.dtype.kind == "bool" and op == "and" and number)
    return value if neutral and value.type == type else None


def _extracted(vector: Value, index: int) -> Value | float | None:
    if vector.length == 1:
        return vector
    if source := vector.made_by("build", "splat"):
        return source.inputs[index if source.op == "build" else 0]
    return vector.constant


def _rebuilt(elements: Sequence[Value], type: Type) -> Value | None:
    """The vector that these elements were just taken from, if they are all of it and in order."""
    if len(elements) == 1:
        return elements[0]
    first = elements[0].made_by("extract")
    if first is None or first.inputs[0].type != type:
        return None
    for index, element in enumerate(elements):
        source = element.made_by("extract")
        if source is None or source.inputs != first.inputs or source[INDEX] != index:
            return None
    return first.inputs[0]


def identity(kind: str, dtype: DType) -> float:
    """What a reduction gives over nothing."""
    low, high = dtype.limits
    return {"add": 0, "or": 0, "and": True, "max": low, "min": high}[kind]
