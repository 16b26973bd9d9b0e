"""The typing rules of elementwise ops, and the nodes that each becomes."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import DType, Value, boolean, i32, u32

from .context import current, refuse
from .promotion import Operand, common_dtype, convert, float_dtype, working_dtype

_ON_BOOLS = {"add": "or", "mul": "and", "max": "or", "min": "and", "and": "and", "or": "or", "xor": "xor"}
_INTEGERS_ONLY = {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SIGNLESS = {"add", "sub", "mul", "and", "or", "xor", "shl"}  # they give the same bits for u32 as for i32
_LARGEST_UNROLLED_POWER = 4


def _prepared(operands: Sequence[Operand], dtype: DType, *, round_weak: bool = False) -> list[Value]:
    builder = current().builder
    rounded = [x.value if x.weak and not round_weak else convert(builder, x.value, dtype) for x in operands]
    return [convert(builder, value, working_dtype(dtype)) for value in rounded]


def _result(value: Value, dtype: DType, operands: Sequence[Operand]) -> Operand:
    return Operand(convert(current().builder, value, dtype), all(operand.weak for operand in operands))


def binary(op: str, a: Operand, b: Operand) -> Operand:
    builder = current().builder
    dtype = float_dtype([a, b]) if op == "div" else common_dtype([a, b])
    if dtype.is_float and op in _INTEGERS_ONLY:
        raise refuse(f"{_INTEGERS_ONLY[op]} needs integers or bools, not {dtype}; put comparisons in parentheses")
    if dtype == boolean:
        if op not in _ON_BOOLS:
            raise refuse("this operator is not defined for two bools; cast one with .to(wg.i32)")
        op = _ON_BOOLS[op]
    x, y = _prepared([a, b], i32 if dtype == u32 and op in _SIGNLESS else dtype)
    if op in ("floordiv", "mod") and not dtype.is_float and b.weak and y.constant == 0:
        raise refuse("integer division by zero")
    if op in ("shl", "shr"):
        last = 8 * dtype.bytes - 1
        fits = builder.apply("ult", y, last + 1)
        shifted = builder.apply(op, x, builder.select(fits, y, last))
        empties = op == "shl" or dtype.is_unsigned
        return _result(builder.select(fits, shifted, 0) if empties else shifted, dtype, [a, b])
    return _result(builder.apply(op, x, y), dtype, [a, b])


def power(base: Operand, exponent: Operand) -> Operand:
    builder, dtype = current().builder, common_dtype([base, exponent])
    x, y = _prepared([base, exponent], dtype)
    count = y.constant
    if dtype.is_float and count not in range(_LARGEST_UNROLLED_POWER + 1):
        return _result(builder.apply("pow", x, y), dtype, [base, exponent])
    if dtype == boolean or count is None or count < 0:
        raise refuse("an integer's exponent must be a Python int that is not negative; or cast the base to wg.f32")
    result = builder.constant(1, builder.joined_type([x, y]))
    for bit in bin(int(count))[2:]:
        result = builder.mul(result, result)
        result = builder.mul(result, x) if bit == "1" else result
    return _result(result, dtype, [base, exponent])


def compare(op: str, a: Operand, b: Operand) -> Operand:
    dtype = common_dtype([a, b])
    x, y = _prepared([a, b], i32 if dtype == boolean else dtype, round_weak=True)
    return _result(current().builder.apply(op, x, y), boolean, [a, b])


def signed(op: str, a: Operand) -> Operand:
    """`neg` or `abs`."""
    builder, dtype = current().builder, common_dtype([a])
    if dtype == boolean:
        raise refuse("a bool has no sign; use ~ to invert it")
    (x,) = _prepared([a], dtype)
    if dtype.is_float:
        return _result(builder.apply(op, x), dtype, [a])
    return _result(builder.sub(0, x) if op == "neg" else builder.apply("max", x, builder.sub(0, x)), dtype, [a])


def invert(a: Operand) -> Operand:
    if a.value.dtype.is_float:
        raise refuse(f"~ needs an integer or a bool, not {a.value.dtype}; put comparisons in parentheses")
    (x,) = _prepared([a], a.value.dtype)
    return _result(current().builder.apply("xor", x, -1), a.value.dtype, [a])


def function(op: str, a: Operand) -> Operand:
    builder, dtype = current().builder, float_dtype([a])
    (x,) = _prepared([a], dtype)
    if op == "sigmoid":
        op, x = "reciprocal", builder.add(builder.apply("exp", builder.apply("neg", x)), 1)
    return _result(builder.apply(op, x), dtype, [a])


def rounded(op: str, a: Operand) -> Operand:
    """`round`, `floor` or `ceil`."""
    if a.value.dtype == boolean:
        raise refuse(f"wg.{op} needs a number, not a bool; cast it with .to(wg.i32)")
    return function(op, a) if a.value.dtype.is_float else a


def select(condition: Operand, a: Operand, b: Operand) -> Operand:
    if condition.value.dtype != boolean:
        raise refuse(f"the condition of wg.where must be a bool, not {condition.value.dtype}; compare it with 0")
    builder, dtype = current().builder, common_dtype([a, b])
    chosen = builder.select(condition.value, convert(builder, a.value, dtype), convert(builder, b.value, dtype))
    return _result(chosen, dtype, [condition, a, b])
