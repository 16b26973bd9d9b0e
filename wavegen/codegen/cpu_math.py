"""Elementary functions on CPU vectors, free of branches and calls.

An embedded IREE executable has next to no libm, and IREE's own approximations hold over a narrow range only.
Polynomials are listed from the constant term up; those that are not Taylor series are minimax fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wavegen.expansion import tanh

from .writer import Ssa, Writer, element_of

_EXP2 = (1.0, 0.6931470444, 0.2402293056, 0.05548528052, 0.009675451733, 0.001246784512, 0.0002161291897)  # on [0, 1]
_ERF = (  # erf(x) / x - 1, in x^2 on [0, 1]
    0.1283791659,
    -0.3761262714,
    0.1128360018,
    -0.02685444459,
    0.00518953534,
    -0.0008020841283,
    7.889119544e-05,
)
_LOG2_ERFC = (  # on [1, 4]
    0.0002265375456,
    -1.629427505,
    -0.913956865,
    -0.1559699344,
    0.03608609356,
    -0.005961001296,
    0.0006154569016,
    -2.947988457e-05,
)
_ATANH = [2 / math.log(2) / odd for odd in range(1, 15, 2)]  # log2((1 + s) / (1 - s)) / s, in s^2
_EXPM1 = [1 / math.factorial(k) for k in range(1, 10)]  # expm1(x) / x
_SIN_PI = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]  # sin(pi t) / t, in t^2

# 1 / pi to 189 bits, in pieces so short that a product with an f32 is exact in f64.
_INVERSE_PI = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C43904
_INVERSE_PI_PIECES = [math.ldexp(_INVERSE_PI >> (189 - bits) & (2**27 - 1), -bits) for bits in range(27, 190, 27)]


@dataclass(frozen=True)
class Lanes:
    """An MLIR scalar or vector under Python's operators. A Python number takes the other operand's type."""

    writer: Writer
    value: Ssa

    def like(self, other: Lanes | float) -> Lanes:
        return other if isinstance(other, Lanes) else Lanes(self.writer, self.writer.constant(other, self.value.type))

    def apply(self, name: str, *others: Lanes | float) -> Lanes:
        return Lanes(self.writer, self.writer.value(name, [self.value, *(self.like(x).value for x in others)]))

    def _arithmetic(self, name: str, other: Lanes | float) -> Lanes:
        return self.apply(f"arith.{name}{str(element_of(self.value.type))[0]}", other)  # addf for f32, addi for i32

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._arithmetic("add", other)

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self.apply("arith.divf", other)

    def __neg__(self) -> Lanes:
        return self.apply("arith.negf")

    def __abs__(self) -> Lanes:
        return self.apply("math.absf")

    def __and__(self, other: Lanes | int) -> Lanes:
        return self.apply("arith.andi", other)

    def __lshift__(self, count: int) -> Lanes:
        return self.apply("arith.shli", count)

    def __rshift__(self, count: int) -> Lanes:
        return self.apply("arith.shrui", count)

    def compare(self, predicate: str, other: Lanes | float) -> Lanes:
        return Lanes(self.writer, self.writer.compare(predicate, self.value, self.like(other).value))

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self.compare("olt", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self.compare("ogt", other)

    def equals(self, other: Lanes | float) -> Lanes:
        return self.compare("oeq", other)

    def is_nan(self) -> Lanes:
        return self.compare("uno", self)

    def choose(self, then: Lanes | float, otherwise: Lanes) -> Lanes:
        return Lanes(self.writer, self.writer.select(self.value, otherwise.like(then).value, otherwise.value))

    def to(self, name: str, element: str) -> Lanes:
        return Lanes(self.writer, self.writer.convert(name, self.value, element))

    def view(self, element: str) -> Lanes:
        return self.to("arith.bitcast", element)

    def wide(self) -> Lanes:
        return self.to("arith.extf", "f64")

    def single(self) -> Lanes:
        return self.to("arith.truncf", "f32")

    def floor(self) -> Lanes:
        return self.apply("math.floor")

    def nearest(self) -> Lanes:
        return self.apply("math.roundeven")

    def mad(self, factor: Lanes | float, addend: Lanes | float) -> Lanes:
        return self.apply("llvm.intr.fmuladd", factor, addend)

    def with_sign_of(self, other: Lanes) -> Lanes:
        return self.apply("math.copysign", other)

    def at_least(self, low: Lanes | float) -> Lanes:
        """One x86 instruction, which keeps a NaN of `self`."""
        return (self < low).choose(low, self)

    def at_most(self, high: Lanes | float) -> Lanes:
        return (self > high).choose(high, self)

    def polynomial(self, coefficients: Sequence[float]) -> Lanes:
        result = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = result.mad(self, coefficient)
        return result


def _max(a: Lanes, b: Lanes) -> Lanes:
    return b.is_nan().choose(b, a.at_least(b))


def _min(a: Lanes, b: Lanes) -> Lanes:
    return b.is_nan().choose(b, a.at_most(b))


def _exp2(x: Lanes) -> Lanes:
    x = x.at_least(-127).at_most(128)  # as exponents, these two spell 0 and infinity
    whole = x.floor()
    scale = ((whole + (2**23 + 127)).view("i32") << 23).view("f32")  # the sum's low bits are the biased exponent
    return (x - whole).polynomial(_EXP2) * scale


def _wide_log2(x: Lanes) -> Lanes:
    """To about 40 bits. In f64, no f32 is subnormal."""
    return _log2_of_wide(x.wide())


def _log2_of_wide(x: Lanes) -> Lanes:
    bits = x.view("i64")
    one, root_half = 0x3FF0_0000_0000_0000, 0x3FE6_A09E_667F_3BCD
    biased = (bits + (one - root_half)) >> 52
    mantissa = (bits + one - (biased << 52)).view("f64")  # between sqrt(1 / 2) and sqrt(2)
    exponent = (biased + 0x4330_0000_0000_0000).view("f64") - (2**52 + 1023)
    s = (mantissa - 1) / (mantissa + 1)
    result = (x < math.inf).choose(s.mad((s * s).polynomial(_ATANH), exponent), x)
    return x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, result))


def _log1p(x: Lanes) -> Lanes:
    """In f64, 1 + x is exact unless x is so small that it is the result."""
    return (abs(x) < 2**-25).choose(x, (_log2_of_wide(x.wide() + 1) * math.log(2)).single())


def _expm1(x: Lanes) -> Lanes:
    power = x.at_least(-100).at_most(100).wide()
    whole = (power * (1 / math.log(2))).nearest()
    rest = whole.mad(-math.log(2), power)
    scale = ((whole + (2**52 + 1023)).view("i64") << 52).view("f64")
    return (rest * rest.polynomial(_EXPM1)).mad(scale, scale - 1).single().with_sign_of(x)


def _pow(base: Lanes, exponent: Lanes) -> Lanes:
    power = (_wide_log2(abs(base)) * exponent.wide()).at_least(-200).at_most(200)
    whole = power.floor()
    scale = ((whole + (2**52 + 1023)).view("i64") << 52).view("f64")
    magnitude = abs(base).equals(1).choose(1, ((power - whole).polynomial(_EXP2) * scale).single())
    half = exponent * 0.5
    odd = (half - half.floor()).equals(0.5)
    undefined = (base < 0) & (base > -math.inf) & exponent.compare("une", exponent.floor())
    result = undefined.choose(math.nan, odd.choose(magnitude.with_sign_of(base), magnitude))
    return exponent.equals(0).choose(1, result)


def _tanh(x: Lanes) -> Lanes:
    size, square = abs(x), x * x
    near = size.mad(square * square.polynomial(tanh.COEFFICIENTS), size)
    far = x.like(1) - x.like(2) / (_exp2(size * (2 / math.log(2))) + 1)
    return (size < tanh.NEAR).choose(near, far).with_sign_of(x)


def _erf(x: Lanes) -> Lanes:
    size = abs(x)
    near = size.mad((x * x).polynomial(_ERF), size)
    far = x.like(1) - _exp2(size.at_most(4).polynomial(_LOG2_ERFC))
    return (size < 1).choose(near, far).with_sign_of(x)


def _sine(x: Lanes, phase: float) -> Lanes:
    """sin(x + phase * pi). Whole turns are dropped exactly, piece by piece, so that any x keeps its precision."""
    x = x.wide()
    fraction, half_turns = x.like(phase), x.like(0)
    for piece in _INVERSE_PI_PIECES:
        product = x * piece
        fraction = fraction + (product * 0.5).nearest().mad(-2, product)
        whole = fraction.nearest()
        fraction, half_turns = fraction - whole, half_turns + whole
    result = fraction * (fraction * fraction).polynomial(_SIN_PI)
    turns = half_turns * 0.5
    return turns.equals(turns.floor()).choose(result, -result).single()


FUNCTIONS: dict[str, Callable[..., Lanes]] = {
    "max": _max,
    "min": _min,
    "exp2": _exp2,
    "log2": lambda x: _wide_log2(x).single(),
    "log": lambda x: (_wide_log2(x) * math.log(2)).single(),
    "log1p": _log1p,
    "expm1": _expm1,
    "pow": _pow,
    "rsqrt": lambda x: x.like(1) / x.apply("math.sqrt"),
    "tanh": _tanh,
    "erf": _erf,
    "sin": lambda x: x.equals(0).choose(x, _sine(x, 0)),
    "cos": lambda x: _sine(x, 0.5),
}
