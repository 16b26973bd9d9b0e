"""Ops that give values their dims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import sympy

from wavegen.ir import Tile, Value, i64
from wavegen.ir.divided import divisor_of, undivided

from .context import as_wavegen_dtype, axis_name, current, dim_name, listed, refuse
from .expression import Expression, ValueLike, operand
from .promotion import Operand, convert


def position(dim: str) -> Value:
    trace, full = current(), undivided(dim)
    if full in trace.loops and full not in trace.open_loops:
        raise refuse(
            f"{full} is a loop dim, so it has positions only inside @wg.iterate({full}) and its `where` lambda"
        )
    return trace.builder.emit("index", [], trace.tile(i64, [dim]), dim=dim)


def index(dim: sympy.Expr) -> Expression:
    """The global position along a dim, as an i64."""
    return Expression(position(axis_name(dim)))


def size(dim: sympy.Expr) -> Expression:
    """The whole length of a dim, as an i64. Like a Python number, it never widens a float."""
    builder, name = current().builder, axis_name(dim)
    length = builder.emit("size", [], Tile(i64), dim=undivided(name))
    if (divisor := divisor_of(name)) > 1:
        length = builder.apply("floordiv", builder.add(length, divisor - 1), divisor)
    return Expression(Operand(length, weak=True))


def full(dims: Sequence[sympy.Expr] | sympy.Expr, value: ValueLike, dtype: object = None) -> Expression:
    """`value` broadcast to these dims."""
    trace, filler = current(), operand(value).value
    names = [axis_name(dim) for dim in (dims if isinstance(dims, list | tuple | set | frozenset) else [dims])]
    if dtype is not None:
        filler = convert(trace.builder, filler, as_wavegen_dtype(dtype))
    return Expression(trace.builder.broadcast(filler, trace.tile(filler.dtype, [*names, *filler.dims])))


def rename(x: ValueLike, names: Mapping[sympy.Symbol, sympy.Symbol]) -> Expression:
    """The same elements under other dims: whole dims of equal size, or a new dim that becomes the old one's twin."""
    value = operand(x).value
    if not isinstance(names, Mapping):
        raise refuse("wg.rename takes a dict, as in wg.rename(x, {I: J})")
    return Expression(renamed(value, {dim_name(old): dim_name(name) for old, name in names.items()}))


def renamed(value: Value, new: Mapping[str, str]) -> Value:
    trace = current()
    for old, name in new.items():
        if {old, name} & trace.units:
            raise refuse(f"cannot rename {old} to {name}: a dim with a tile of 1 is in no value")
        if old not in value.dims:
            raise refuse(f"cannot rename {old}: the value has dims {listed(value.dims)}")
    dims = [new.get(dim, dim) for dim in value.dims]
    if len(set(map(undivided, dims))) < len(dims):
        raise refuse(f"the renamed value would have a dim twice: {listed(dims)}")
    return trace.builder.emit("rename", [value], trace.tile(value.dtype, dims), names=tuple(sorted(new.items())))
