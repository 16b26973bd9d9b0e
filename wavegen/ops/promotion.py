"""torch's rules for the dtype of an elementwise result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.ir import DType, Value, boolean, f8e8m0, f32, i32, i64, u32
from wavegen.ir.builder import Builder
from wavegen.ir.intervals import fits, limits_of
from wavegen.ir.types import INTEGERS

from .context import refuse

_RANK = {"bool": 0, "int": 1, "float": 2}


@dataclass(frozen=True)
class Operand:
    """A *weak* operand is a Python number, a run-time scalar or made of those alone. It never widens a float."""

    value: Value
    weak: bool = False
    is_python_int: bool = False
    nibble: DType | None = None  # the dtype of four bits that the value stands for

    @property
    def dtype(self) -> DType:
        return self.nibble or self.value.dtype


def promote(a: DType, b: DType) -> DType:
    if a.kind != b.kind:
        return max(a, b, key=lambda dtype: _RANK[dtype.kind])
    if a == b or a.is_float:
        return a if a == b else f32
    return next(dtype for dtype in INTEGERS if fits(limits_of(a), dtype) and fits(limits_of(b), dtype))


def common_dtype(operands: Sequence[Operand]) -> DType:
    strong_kinds = {operand.value.dtype.kind for operand in operands if not operand.weak}
    dtype = boolean
    for operand in operands:
        if not (operand.weak and "float" in strong_kinds or operand.is_python_int and "int" in strong_kinds):
            dtype = promote(dtype, operand.value.dtype)
    for number in (operand.value.constant for operand in operands if operand.is_python_int and dtype.kind == "int"):
        if not dtype.limits[0] <= number <= dtype.limits[1]:
            wider = promote(dtype, i32 if fits((number, number), i32) else i64)
            raise refuse(
                f"a Python int takes the dtype of the integer beside it, and {number} does not fit in {dtype};"
                f" widen that value first, with .to(wg.{wider})"
            )
    return f32 if dtype == f8e8m0 else dtype  # no result is rounded to a power of two unasked


def float_dtype(operands: Sequence[Operand]) -> DType:
    """For the ops that take integers to floats."""
    return common_dtype(operands) if any(operand.value.dtype.is_float for operand in operands) else f32


def working_dtype(dtype: DType) -> DType:
    """Narrow numbers are computed with in a dtype that holds them all, and rounded or wrapped after each op."""
    return f32 if dtype.is_float else i64 if dtype == u32 else i32 if dtype.is_narrow else dtype


def convert(builder: Builder, value: Value, dtype: DType) -> Value:
    if value.dtype == dtype:
        return value
    if dtype == boolean:
        return builder.apply("ne", builder.cast(value, working_dtype(value.dtype)), 0)
    if value.dtype.is_float or dtype.is_float:
        value = builder.cast(value, f32)
    return builder.cast(value, dtype)
