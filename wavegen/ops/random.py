"""Random numbers that are a pure function of a seed and of counters."""

from __future__ import annotations

import numbers

from wavegen.ir import Value, f32, i32, i64
from wavegen.ir.folding import as_dtype

from .context import as_wavegen_dtype, current, refuse
from .expression import Expression, ValueLike, operand
from .promotion import convert

_MOST_COUNTERS = 4  # the words of Philox's counter
# The binary digits of each float. It holds every multiple of 2 ** -digits in [0, 1), so none is rounded up to 1.
_DIGITS = {"f32": 24, "f16": 11, "bf16": 8, "f8e4m3": 4, "f8e5m2": 3}


def _integer(x: ValueLike, what: str) -> Value:
    if isinstance(x, numbers.Integral) and i64.limits[1] < int(x) < 2**64:
        x = as_dtype(int(x), i64)
    value = operand(x).value
    if value.dtype.kind != "int":
        raise refuse(f"{what} of wg.random must be an integer, not {value.dtype}")
    return value


def random(seed: ValueLike, *counters: ValueLike, dtype: object = f32) -> Expression:
    """Uniform in [0, 1), or over all of an integer dtype. Equal seeds and counters give equal numbers, anywhere.

    Neighbours along the last counter share the work, so give it the dim along which tensors are contiguous.
    """
    trace, wanted = current(), as_wavegen_dtype(dtype)
    builder, bits = trace.builder, 8 * wanted.bytes
    if len(counters) > _MOST_COUNTERS:
        raise refuse(f"wg.random takes at most {_MOST_COUNTERS} counters, not {len(counters)}; fold two into one")
    if wanted.name not in _DIGITS and not (wanted.kind == "int" and wanted.limits[1] - wanted.limits[0] == 2**bits - 1):
        raise refuse(f"wg.random does not draw {wanted}; draw a wg.u8 or a wg.f32, and compare or cast that")
    key = convert(builder, _integer(seed, "the seed"), i64)
    words = [key, builder.apply("shr", key, 32), *(_integer(counter, "a counter") for counter in counters or [0])]
    words = [convert(builder, word, i32) for word in words]
    tile = trace.tile(i64 if bits == 64 else i32, {dim for word in words for dim in word.dims})
    drawn = builder.emit("random", words, tile, bits=bits)
    if wanted.is_float:
        digits = _DIGITS[wanted.name]
        highest = builder.apply("and", builder.apply("shr", drawn, bits - digits), 2**digits - 1)
        drawn = builder.mul(builder.cast(highest, f32), 2.0**-digits)
    return Expression(convert(builder, drawn, wanted))
