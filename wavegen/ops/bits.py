"""Values as the bits that they are made of."""

from __future__ import annotations

from wavegen.ir import DType, Value, boolean

from .context import as_wavegen_dtype, current, refuse
from .expression import Expression, ValueLike, operand


def same_bits(value: Value, dtype: DType) -> Value:
    builder = current().builder
    if value.dtype == dtype or not (value.dtype.is_float or dtype.is_float):
        return builder.cast(value, dtype)
    return builder.emit("bitcast", [value], value.type.of(dtype))


def bitcast(x: ValueLike, dtype: object) -> Expression:
    """The same bits in another dtype of that width."""
    value, result = operand(x).value, as_wavegen_dtype(dtype)
    if boolean in (value.dtype, result):
        raise refuse("wg.bitcast takes numbers, not bools; cast with .to(), or compare with 0")
    if value.dtype.bits != result.bits:
        raise refuse(
            f"wg.bitcast keeps the width, but {value.dtype} has {value.dtype.bits} bits and {result} has {result.bits};"
            " use .to() to convert a value, or wg.unpack and wg.pack to split and join integers"
        )
    return Expression(same_bits(value, result))
