"""Casts of f8e4m3, which LLVM lacks and so holds as bytes: a sign, four bits of exponent biased by 7, three more."""

from __future__ import annotations

import math

from wavegen.ir.types import LARGEST_F8

from .cpu_math import Lanes

_NAN = 0x7F
_DROPPED_BITS = 20  # of an f32's fraction
_REBIAS = (127 - 7) << 23
_SMALLEST, _SMALLEST_NORMAL = 2.0**-9, 2.0**-6
_ROUNDER = _SMALLEST * 2**23  # a sum with this is rounded to a multiple of the smallest number


def widen_float8(byte: Lanes) -> Lanes:
    bits = byte.to("arith.extui", "i32")
    code = bits & _NAN
    normal = ((code << _DROPPED_BITS) + _REBIAS).view("f32")
    magnitude = code.compare("ult", 8).choose(code.to("arith.sitofp", "f32") * _SMALLEST, normal)
    magnitude = code.compare("eq", _NAN).choose(math.nan, magnitude)
    return (magnitude.view("i32") + (bits >> 7 << 31)).view("f32")


def narrow_to_float8(x: Lanes) -> Lanes:
    magnitude = (x.view("i32") & 0x7FFFFFFF).view("f32")
    magnitude = magnitude.compare("olt", LARGEST_F8).choose(magnitude, magnitude.like(LARGEST_F8))
    bits = magnitude.view("i32")
    normal = (bits - _REBIAS + ((1 << _DROPPED_BITS - 1) - 1) + ((bits >> _DROPPED_BITS) & 1)) >> _DROPPED_BITS
    subnormal = (magnitude + _ROUNDER).view("i32") & 0xF
    code = x.is_nan().choose(_NAN, magnitude.compare("olt", _SMALLEST_NORMAL).choose(subnormal, normal))
    return (code + (x.view("i32") >> 31 << 7)).to("arith.trunci", "i8")
