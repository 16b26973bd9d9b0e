"""Matrix products."""

from __future__ import annotations

import sympy

from wavegen.ir import DType, Value, boolean, f32

from . import arithmetic
from .context import current, dim_name, listed, refuse
from .expression import Expression, ValueLike, operand
from .promotion import Operand, convert, promote, working_dtype
from .reduce import check_reducible, marked_if_partial, reduce_value


def _contracted_dim(a: Value, b: Value) -> str:
    trace = current()
    shared = [dim for dim in a.dims if dim in b.dims]
    candidates = [dim for dim in shared if dim not in trace.grid]
    if not candidates and trace.open_loops and trace.open_loops[-1] in trace.units:
        return trace.open_loops[-1]
    if len(candidates or shared) == 1:
        return (candidates or shared)[0]
    operands = f"the operands have dims {listed(a.dims)} and {listed(b.dims)}"
    if shared:
        raise refuse(f"{operands}, which share several; name the one to contract with dim=")
    raise refuse(f"{operands}, which share none; if one is a loop's carried value, start it with wg.full")


def _operand_dtype(a: DType, b: DType) -> DType:
    if boolean in (a, b) or (a != b and (a.is_float or b.is_float)):
        raise refuse(f"wg.mma cannot multiply {a} by {b}; cast them to one numeric dtype with .to()")
    return promote(a, b)


def mma(a: ValueLike, b: ValueLike, acc: ValueLike | None = None, dim: sympy.Symbol | None = None) -> Expression:
    """`acc` plus the sum along `dim` of `a * b`, in f32 for floats. `dim` is by default the one shared dim."""
    trace = current()
    builder, factors = trace.builder, [operand(a).value, operand(b).value]
    along = _contracted_dim(*factors) if dim is None else dim_name(dim)
    check_reducible(along, "wg.mma with `acc`", may_be_partial=acc is None)
    dtype = _operand_dtype(factors[0].dtype, factors[1].dtype)
    left, right = (convert(builder, factor, dtype) for factor in factors)
    addend = None if acc is None else operand(acc).value
    if addend is not None and along in addend.dims:
        raise refuse(f"`acc` counts once, so it cannot have the contracted dim {along}")

    result_dtype = f32 if dtype.is_float else dtype
    if along in trace.units:
        product = builder.mul(*(builder.cast(factor, working_dtype(dtype)) for factor in (left, right)))
        result = reduce_value("add", product, None, along)
    else:
        _check_operands(left, right, along)
        tile, inside = trace.tile(result_dtype, {*left.dims, *right.dims} - {along}), []
        if addend and set(addend.dims) <= set(tile.dims) and promote(addend.dtype, result_dtype) == result_dtype:
            inside, addend = [convert(builder, addend, tile.dtype)], None
        result = builder.emit("mma", [left, right, *inside], tile, dim=along)
        trace.masked_reductions[result] = trace.terms_along(along)
    result = marked_if_partial(result, along, "wg.mma")
    return Expression(result if addend is None else arithmetic.binary("add", Operand(addend), Operand(result)))


def _check_operands(left: Value, right: Value, dim: str) -> None:
    for factor in (left, right):
        if dim not in factor.dims:
            raise refuse(f"cannot contract {dim}: an operand has dims {listed(factor.dims)} only")
    for term in current().terms_along(dim):
        if not any(set(term.dims) <= set(factor.dims) for factor in (left, right)):
            raise refuse(
                f"an enclosing condition varies along {listed(term.dims)}, and neither operand has all those dims"
                f" ({listed(left.dims)} and {listed(right.dims)}), so neither can be zeroed where it is false"
            )
