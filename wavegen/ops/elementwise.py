"""Elementwise functions. Operands broadcast by the names of their dims."""

from __future__ import annotations

from collections.abc import Callable

from . import arithmetic
from .expression import Expression, ValueLike, operand


def where(condition: ValueLike, a: ValueLike, b: ValueLike) -> Expression:
    """`a` where the condition holds, else `b`."""
    return Expression(arithmetic.select(operand(condition), operand(a), operand(b)))


def maximum(a: ValueLike, b: ValueLike) -> Expression:
    """The greater of the two, or NaN if either is."""
    return Expression(arithmetic.binary("max", operand(a), operand(b)))


def minimum(a: ValueLike, b: ValueLike) -> Expression:
    """The lesser of the two, or NaN if either is."""
    return Expression(arithmetic.binary("min", operand(a), operand(b)))


def abs(x: ValueLike) -> Expression:
    """The magnitude, in the same dtype."""
    return Expression(arithmetic.signed("abs", operand(x)))


def round(x: ValueLike) -> Expression:
    """The nearest whole number, and of two the even one, in the same dtype."""
    return Expression(arithmetic.rounded("round", operand(x)))


def floor(x: ValueLike) -> Expression:
    """The greatest whole number that is not above `x`, in the same dtype."""
    return Expression(arithmetic.rounded("floor", operand(x)))


def ceil(x: ValueLike) -> Expression:
    """The least whole number that is not below `x`, in the same dtype."""
    return Expression(arithmetic.rounded("ceil", operand(x)))


def _function(name: str) -> Callable[[ValueLike], Expression]:
    def function(x: ValueLike) -> Expression:
        return Expression(arithmetic.function(name, operand(x)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Elementwise {name}. Integers become f32."
    return function


exp, exp2, log, log2 = _function("exp"), _function("exp2"), _function("log"), _function("log2")
sqrt, rsqrt, tanh, sigmoid = _function("sqrt"), _function("rsqrt"), _function("tanh"), _function("sigmoid")
erf, sin, cos = _function("erf"), _function("sin"), _function("cos")
log1p, expm1 = _function("log1p"), _function("expm1")
