"""Reductions along a dim."""

from __future__ import annotations

import sympy

from wavegen.ir import DType, Value, boolean, f32, i64
from wavegen.ir.divided import grouped, undivided
from wavegen.ir.folding import identity

from .context import current, refuse
from .expression import Expression, ValueLike, operand
from .groups import carried_over, check_counts_once, check_uncut, folded_dims, reduced_axis, repeated, terms_on
from .promotion import Operand, common_dtype, convert, working_dtype
from .shape import position


def check_reducible(dim: str, what: str, *, may_be_partial: bool, group: int = 0) -> None:
    check_uncut(grouped(dim, group))
    if undivided(dim) in current().grid and not (may_be_partial or group):
        raise refuse(
            f"{what} along {dim} would cover only one workgroup's part, since {dim} is a grid dim;"
            f" move {undivided(dim)} to loop= and walk it with @wg.iterate({undivided(dim)}), or leave it out of"
            " the grid"
        )
    position(dim)


def marked_if_partial(result: Value, dim: str, what: str, group: int = 0) -> Value:
    trace, dim = current(), undivided(dim)
    if group or dim not in trace.grid:
        return result
    return trace.builder.emit("partial", [result], result.type, dim=dim, of=what)


def reduce_value(kind: str, value: Value, init: Value | None, dim: str, group: int = 0) -> Value:
    """`value` and `init` already have the dtype of the result."""
    trace = current()
    builder, terms = trace.builder, trace.terms_along(dim)
    if dim in trace.units:
        result = builder.select(builder.all(terms), value, identity(kind, value.dtype))
    else:
        if others := carried_over([dim]):
            value = builder.select(builder.all(others), value, identity(kind, value.dtype))
        dims = {dim, *(name for source in (value, *terms) for name in source.dims)}
        value, tile = repeated(value, dims), trace.tile(value.dtype, folded_dims(dims, dim, group))
        inside = [init] if init is not None and set(init.dims) <= set(tile.dims) else []
        attrs = {"group": group} if group else {}
        result = builder.emit("reduce", [value, *inside], tile, kind=kind, dim=dim, **attrs)
        init, trace.masked_reductions[result] = None if inside else init, terms_on(dim)
    return result if init is None else builder.apply(kind, init, result)


def sum_dtype(operands: list[Operand]) -> DType:
    return f32 if any(operand.value.dtype.is_float for operand in operands) else i64


def _reduce(name: str, kind: str, x: ValueLike, init: ValueLike | None, dim: sympy.Expr | None) -> Expression:
    builder = current().builder
    if dim is None:
        raise refuse(f"name the dim to reduce, as in wg.{name}(x, dim=N)")
    operands = [operand(x)] if init is None else [operand(x), operand(init)]
    along, group = reduced_axis(dim, operands[0].value)
    what = "wg.sum with `init`" if kind == "add" and init is not None else f"wg.{name}"
    check_reducible(along, what, may_be_partial=kind == "add" and init is None, group=group)
    if init is not None:
        check_counts_once(operands[1].value, "`init` counts once, so it cannot have the reduced", along, group)
    dtype = sum_dtype(operands) if kind == "add" else common_dtype(operands)
    if dtype == boolean:
        kind = "or" if kind == "max" else "and"
    value, *first = (convert(builder, each.value, working_dtype(dtype)) for each in operands)
    if not first and dtype.kind == "int" and dtype.is_narrow:  # the limit of the working dtype would wrap
        first = [builder.constant(identity(kind, dtype), value.dtype)]
    result = reduce_value(kind, value, first[0] if first else None, along, group)
    return Expression(convert(builder, marked_if_partial(result, along, what, group), dtype))


def sum(x: ValueLike, init: ValueLike | None = None, *, dim: sympy.Expr | None = None) -> Expression:
    """`init` plus the valid elements along a dim: f32 for floats, else i64."""
    return _reduce("sum", "add", x, init, dim)


def max(x: ValueLike, init: ValueLike | None = None, *, dim: sympy.Expr | None = None) -> Expression:
    """The greatest of `init` and the valid elements along a dim, or NaN if one is."""
    return _reduce("max", "max", x, init, dim)


def min(x: ValueLike, init: ValueLike | None = None, *, dim: sympy.Expr | None = None) -> Expression:
    """The least of `init` and the valid elements along a dim, or NaN if one is."""
    return _reduce("min", "min", x, init, dim)
