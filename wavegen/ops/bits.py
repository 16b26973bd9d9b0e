"""Values as the bits that they are made of: one under another dtype, or several in one integer."""

from __future__ import annotations

import sympy

from wavegen.ir import DType, Value, boolean, f4e2m1, i4, i16, i32, i64, u4, u8
from wavegen.ir.divided import divisor_of, grouped, relative_among, undivided

from .context import as_wavegen_dtype, axis_name, current, listed, refuse
from .expression import Expression, ValueLike, operand
from .nibbles import from_low_bits
from .promotion import Operand, convert
from .reduce import check_reducible, reduce_value
from .shape import position

_BITS_OF_FLOATS = {1: u8, 2: i16, 4: i32}  # by their bytes


def _as_integer(value: Value) -> Value:
    if not value.dtype.is_float:
        return value
    return current().builder.emit("bitcast", [value], value.type.of(_BITS_OF_FLOATS[value.dtype.bytes]))


def _made_of(bits: Value, dtype: DType) -> Operand:
    """The value that an integer's lowest bits spell."""
    builder = current().builder
    if dtype == boolean:
        return Operand(convert(builder, builder.apply("and", builder.cast(bits, i32), 1), boolean))
    if dtype in (i4, u4):
        return from_low_bits(builder.cast(bits, i32), dtype)
    if not dtype.is_float:
        return Operand(builder.cast(bits, dtype))
    bits = from_low_bits(builder.cast(bits, i32), u4).value if dtype == f4e2m1 else bits
    value = builder.emit("bitcast", [builder.cast(bits, _BITS_OF_FLOATS[dtype.bytes])], bits.type.of(dtype))
    return Operand(value, nibble=dtype if dtype == f4e2m1 else None)


def bitcast(x: ValueLike, dtype: object) -> Expression:
    """The same bits in another dtype of that width."""
    source, result = operand(x, nibbles=True), as_wavegen_dtype(dtype, nibbles=True)
    if boolean in (source.dtype, result):
        raise refuse("wg.bitcast takes numbers, not bools; cast with .to(), or compare with 0")
    if source.dtype.bits != result.bits:
        raise refuse(
            f"wg.bitcast keeps the width, but {source.dtype} has {source.dtype.bits} bits and {result} has"
            f" {result.bits}; use .to() to convert a value, or wg.unpack and wg.pack to split and join integers"
        )
    return Expression(_made_of(_as_integer(source.value), result))


def _count(name: str, word: DType, element: DType) -> int:
    """How many elements an integer holds."""
    if word.kind != "int" or word in (i4, u4):
        raise refuse(f"wg.{name} needs integers of 8 bits or more to hold the elements, not {word}; see wg.bitcast")
    if word.bits <= element.bits:
        raise refuse(f"wg.{name} needs several elements in each integer, but {word} is no wider than {element}")
    return word.bits // element.bits


def _unpacked_dim(words: Value, element: DType, count: int, dim: sympy.Expr | None) -> str:
    holds = f"each {words.dtype} holds {count} of {element}"
    if dim is not None:
        along = axis_name(dim)
        if undivided(along) in current().units:
            raise refuse(f"cannot unpack along {along}: a dim with a tile of 1 is in no value")
        if (packed := grouped(along, count)) not in words.dims:
            raise refuse(f"{holds}, so they must lie along {packed}, but their dims are {listed(words.dims)}")
        return along
    fitting = [undivided(each) for each in words.dims if divisor_of(each) == count]
    if not fitting:
        raise refuse(f"{holds}, so they must lie along a dim like K/{count}, but their dims are {listed(words.dims)}")
    if len(fitting) > 1:
        raise refuse(f"{holds}, which fits each of {listed(fitting)}; name the one to unpack along with dim=")
    return fitting[0]


def _shift(dim: str, count: int, width: int, dtype: DType) -> Value:
    """The first bit of each position's element, in an integer that holds `count` of them."""
    builder = current().builder
    return builder.mul(builder.cast(builder.apply("and", position(dim), count - 1), dtype), width)


def unpack(x: ValueLike, dtype: object, *, dim: sympy.Expr | None = None) -> Expression:
    """The n elements of `dtype` in each integer along `K / n`, along `K`. The first is in the lowest bits."""
    builder, words, element = current().builder, operand(x).value, as_wavegen_dtype(dtype, nibbles=True)
    count, width = _count("unpack", words.dtype, element), element.bits
    along = _unpacked_dim(words, element, count, dim)
    bits = builder.cast(words, i64 if words.dtype == i64 else i32)
    if width < 8 and words.dtype.bytes > 1:  # bytes first: a lane may hold just one, and then finds it once
        count, places = 8 // width, words.dtype.bytes
        bits = builder.cast(builder.apply("shr", bits, _shift(grouped(along, count), places, 8, bits.dtype)), i32)
    return Expression(_made_of(builder.apply("shr", bits, _shift(along, count, width, bits.dtype)), element))


def pack(x: ValueLike, dtype: object, *, dim: sympy.Expr) -> Expression:
    """Integers of `dtype` along `K / n`, each with n elements of `x` along `dim=K`. Invalid ones are zero bits."""
    builder, source, word = current().builder, operand(x, nibbles=True), as_wavegen_dtype(dtype, nibbles=True)
    count, width = _count("pack", word, source.dtype), source.dtype.bits
    along = axis_name(dim)
    if (own := relative_among(source.value.dims, along)) and divisor_of(own) < divisor_of(along):
        raise refuse(f"`dim` names the dim of the elements that wg.pack takes, which is {own}, not {along}")
    check_reducible(along, "wg.pack", may_be_partial=False, group=count)
    bits = builder.apply("and", builder.cast(_as_integer(source.value), i64 if word == i64 else i32), 2**width - 1)
    placed = builder.apply("shl", bits, _shift(along, count, width, bits.dtype))
    return Expression(builder.cast(reduce_value("or", placed, None, along, count), word))
