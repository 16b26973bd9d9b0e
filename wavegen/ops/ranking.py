"""The best elements along a dim, and where they are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy

from wavegen.ir import DType, Value, boolean, i32, i64
from wavegen.ir.combiner import NOWHERE, best_of, chosen
from wavegen.ir.divided import relative_among
from wavegen.ir.folding import identity

from .context import current, listed, refuse
from .expression import Expression, ValueLike, operand
from .groups import check_counts_once, folded_dims, reduced_axis, repeated
from .promotion import common_dtype, convert, working_dtype
from .reduce import check_reducible
from .scan import dims_along, node_along, whole_dim
from .shape import position

Best = tuple[ValueLike, ValueLike]  # a value and its position


def _comparable(value: Value, dtype: DType) -> Value:
    builder = current().builder
    return convert(builder, convert(builder, value, dtype), i32 if dtype == boolean else working_dtype(dtype))


def best_along_unit(op: str, value: Value, init: Sequence[Value], dim: str) -> Sequence[Value]:
    """The dim has one position at a time."""
    trace = current()
    builder = trace.builder
    nothing = (
        builder.constant(identity(op.removeprefix("arg"), value.dtype), value.dtype),
        builder.constant(NOWHERE, i64),
    )
    found = chosen(builder, builder.all(trace.terms_along(dim)), (value, position(dim)), nothing)
    return best_of(op, value.dtype, i64)(builder, init, found) if init else found


def _best(op: str, x: ValueLike, init: Best | None, dim: sympy.Expr | None) -> Any:
    trace = current()
    builder = trace.builder
    if dim is None:
        raise refuse(f"name the dim to reduce, as in wg.{op}(x, dim=N)")
    if init is not None and not (isinstance(init, tuple | list) and len(init) == 2):
        raise refuse(f"the `init` of wg.{op} is a pair, as in init=(value, position)")
    operands = [operand(each) for each in (x, *(init or ()))]
    along, group = reduced_axis(dim, operands[0].value)
    check_reducible(along, f"wg.{op}", may_be_partial=False, group=group)
    for each in operands[1:]:
        check_counts_once(each.value, "`init` counts once, so it cannot have the reduced", along, group)
    dtype = common_dtype(operands[:2])
    value, *first = (_comparable(each.value, dtype) for each in operands[:2])
    for each in operands[2:]:
        if each.value.dtype.kind != "int":
            raise refuse(f"the position in `init` must be an integer, not {each.value.dtype}")
        first.append(convert(builder, each.value, i64))
    if along in trace.units:
        best, place = best_along_unit(op, value, first, along)
    else:
        kept = folded_dims(dims := dims_along(along, [value, *first]), along, group)
        inputs = repeated(value, dims), *(repeated(each, kept) for each in first)
        types = trace.tile(value.dtype, kept), trace.tile(i64, kept)
        best, place = node_along(op, inputs, types, along, **({"group": group} if group else {}))
    return (Expression(convert(builder, best, dtype)), Expression(place)) if first else Expression(place)


def argmax(x: ValueLike, init: Best | None = None, *, dim: sympy.Expr | None = None) -> Any:
    """The global position of the first NaN, or else of the first greatest valid element; -1 if none is valid.

    With `init=(value, position)`, which competes as one more element, it gives such a pair.
    """
    return _best("argmax", x, init, dim)


def argmin(x: ValueLike, init: Best | None = None, *, dim: sympy.Expr | None = None) -> Any:
    """As `argmax`, for the least element."""
    return _best("argmin", x, init, dim)


def topk(
    x: ValueLike, *, dim: sympy.Expr | None = None, into: sympy.Expr | None = None
) -> tuple[Expression, Expression]:
    """The greatest valid elements along a whole dim and their positions, descending along the whole dim `into`.

    NaN is the greatest, and the earlier of equals comes first.
    """
    trace = current()
    builder = trace.builder
    if dim is None or into is None:
        raise refuse("name the dim to rank and that of the results, as in wg.topk(x, dim=N, into=K)")
    dtype, advice = (given := operand(x).value).dtype, "rank chunks of a whole dim and merge them"
    along, ranks = whole_dim(dim, "wg.topk", advice, given), whole_dim(into, "wg.topk", advice)
    value = _comparable(given, dtype)
    others = dims_along(along, [value]) - {along}
    if relative_among(others, ranks):
        raise refuse(f"the results lie along {ranks}, but the value or a condition has it: {listed(sorted(others))}")
    types = [trace.tile(each, {*others, ranks}) for each in (value.dtype, i64)]
    values, positions = node_along("topk", [repeated(value, others)], types, along, into=ranks)
    if not dtype.is_float and dtype != value.dtype:  # the limit of the working dtype would wrap
        values = builder.apply("max", values, dtype.limits[0])
    return Expression(convert(builder, values, dtype)), Expression(positions)
