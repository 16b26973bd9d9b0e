"""Ops that are plain compositions of others. Spelling one out gives the same graph."""

from __future__ import annotations

import math

import sympy

from wavegen.ir import f32

from . import reduce
from .context import current, refuse
from .elementwise import abs, exp, log, where
from .expression import Expression, ValueLike, operand
from .promotion import Operand
from .shape import size


def _in_f32(name: str, x: ValueLike, dim: sympy.Symbol | None) -> Expression:
    if dim is None:
        raise refuse(f"name the dim, as in wg.{name}(x, dim=N)")
    trace = current()
    for tiled in dim.free_symbols if isinstance(dim, sympy.Expr) else ():
        if dim == tiled and tiled.name in (*trace.grid, *trace.loops):
            raise refuse(
                f"wg.{name} needs all of {dim}, but this kernel splits {dim} into tiles; leave it out of grid= and"
                " loop=, or write a @wg.function"
            )
    return Expression(operand(x)).to(f32)


def softmax(x: ValueLike, *, dim: sympy.Symbol | None = None) -> Expression:
    """In f32. A row of only -inf gives NaN."""
    scores = _in_f32("softmax", x, dim)
    weights = exp(scores - reduce.max(scores, dim=dim))
    return weights / reduce.sum(weights, dim=dim)


def logsumexp(x: ValueLike, *, dim: sympy.Symbol | None = None) -> Expression:
    """In f32. It is infinite where the greatest element is."""
    scores = _in_f32("logsumexp", x, dim)
    peak = reduce.max(scores, dim=dim)
    shift = where(abs(peak) == math.inf, 0.0, peak)
    return log(reduce.sum(exp(scores - shift), dim=dim)) + shift


def mean(x: ValueLike, *, dim: sympy.Symbol | None = None) -> Expression:
    """In f32."""
    total = reduce.sum(_in_f32("mean", x, dim), dim=dim)
    if isinstance(dim, sympy.Symbol) and not current().terms_along(dim.name):
        return total / size(dim)
    return total / reduce.sum(1.0, dim=dim)  # of a group, or of the valid positions


def detach(x: ValueLike) -> Expression:
    """The same value, with no gradient."""
    trace, given = current(), operand(x)
    if not (trace.is_formula and given.value.dtype.is_float) or given.value.constant is not None:
        return Expression(given)
    return Expression(Operand(trace.builder.emit("detach", [given.value], given.value.type), given.weak))
