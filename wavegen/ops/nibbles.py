"""Casts to and from the *nibbles*, the dtypes of four bits. They are values only, and nothing computes with them.

An i4 or a u4 is held as an i32 in its range. An f4e2m1 is a narrow float of the graph, in the low half of a byte.
"""

from __future__ import annotations

from wavegen.ir import DType, Value, f4e2m1, i4, i32
from wavegen.ir.types import NIBBLES

from .context import current
from .promotion import Operand, convert

_SPARE_BITS = 28  # of an i32


def from_low_bits(word: Value, dtype: DType) -> Operand:
    """The i4 or u4 that an i32 starts with."""
    builder = current().builder
    if dtype == i4:
        return Operand(builder.apply("shr", builder.apply("shl", word, _SPARE_BITS), _SPARE_BITS), nibble=dtype)
    return Operand(builder.apply("and", word, 15), nibble=dtype)


def cast(x: Operand, dtype: DType) -> Operand:
    """Of any dtype to any other."""
    builder = current().builder
    if dtype not in NIBBLES or dtype == f4e2m1:
        return Operand(convert(builder, x.value, dtype), nibble=dtype if dtype in NIBBLES else None)
    whole = convert(builder, x.value, i32)
    if x.value.dtype.is_float:
        return Operand(builder.clamp(whole, *dtype.limits), nibble=dtype)
    return from_low_bits(whole, dtype)
