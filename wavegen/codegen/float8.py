"""Casts of the floats of 8 and 4 bits, which LLVM lacks and so holds as bytes."""

from __future__ import annotations

import math

from wavegen.ir import DType, f4e2m1, f8e4m3, f8e8m0
from wavegen.ir.types import MINIFLOATS

from .cpu_math import Lanes

_NAN = 0x7F
_FRACTION_BITS, _BIAS = 23, 127  # of an f32
_HALF = 1 << _FRACTION_BITS - 1  # the first bit of its fraction


def _moves(dtype: DType) -> tuple[int, int]:
    """How many bits of an f32's fraction are dropped, and what makes the exponent an f32's."""
    return _FRACTION_BITS - MINIFLOATS[dtype].fraction_bits, _BIAS - MINIFLOATS[dtype].bias << _FRACTION_BITS


def widen_e4m3(byte: Lanes) -> Lanes:
    dropped, rebias = _moves(f8e4m3)
    bits = byte.to("arith.extui", "i32")
    code = bits & _NAN
    normal = ((code << dropped) + rebias).view("f32")
    magnitude = code.compare("ult", 8).choose(code.to("arith.sitofp", "f32") * MINIFLOATS[f8e4m3].smallest, normal)
    magnitude = code.compare("eq", _NAN).choose(math.nan, magnitude)
    return (magnitude.view("i32") + (bits >> 7 << 31)).view("f32")


def widen_e8m0(byte: Lanes) -> Lanes:
    """It is an f32's exponent, except that the least is a subnormal, and the greatest is NaN as 0 * inf is."""
    power = (byte.to("arith.extui", "i32") << _FRACTION_BITS).apply("arith.maxui", _HALF).view("f32")
    return power.mad(0, power)


def e2m1_in_f16(byte: Lanes) -> Lanes:
    """The bits of an f16 with the same sign, exponent and fraction. Its bias makes it 2^14 times less."""
    bits = byte.to("arith.extui", "i16")
    return ((bits & 7) << 9) + ((bits & 8) << 12)


def narrow_to_float8(x: Lanes, dtype: DType) -> Lanes:
    if dtype == f8e8m0:
        return _narrow_to_e8m0(x)
    format, (dropped, rebias) = MINIFLOATS[dtype], _moves(dtype)
    magnitude = (x.view("i32") & 0x7FFFFFFF).view("f32")
    magnitude = magnitude.compare("olt", format.ceiling).choose(magnitude, magnitude.like(format.ceiling))
    bits = magnitude.view("i32")
    normal = (bits - rebias + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    subnormal = (magnitude + format.smallest * 2**_FRACTION_BITS).view(
        "i32"
    ) & 0xF  # the sum is rounded to its multiples
    is_nan, code = x.is_nan(), magnitude.compare("olt", 2.0 ** (1 - format.bias)).choose(subnormal, normal)
    if dtype == f4e2m1:  # it has no NaN, and takes one to its largest number
        return is_nan.choose(7, code + (x.view("i32") >> 31 << 3)).to("arith.trunci", "i8")
    return (is_nan.choose(_NAN, code) + (x.view("i32") >> 31 << 7)).to("arith.trunci", "i8")


def _narrow_to_e8m0(x: Lanes) -> Lanes:
    """A tie goes up, except the one that is itself the least number."""
    bits = x.view("i32") & 0x7FFFFFFF
    code = ((bits + _HALF) >> _FRACTION_BITS).apply("arith.minui", 0xFF)
    return bits.compare("eq", _HALF).choose(0, code).to("arith.trunci", "i8")
