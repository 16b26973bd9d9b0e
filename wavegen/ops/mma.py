"""Matrix products."""

from __future__ import annotations

from typing import Literal

import sympy

from wavegen.ir import DType, Value, bf16, boolean, f8e4m3, f8e5m2, f8e8m0, f16, f32, i8, i32, u8
from wavegen.ir.divided import COLUMNS_PER_VALUE, COLUMNS_PER_WORD, Divided, undivided

from . import arithmetic
from .context import current, listed, refuse
from .expression import Expression, ValueLike, operand
from .groups import aligned, carried_over, check_counts_once, folded_dims, reduced_axis, repeated, terms_on
from .promotion import Operand, convert, promote, working_dtype
from .reduce import check_reducible, marked_if_partial, reduce_value

_SPARSE_DTYPES = (f16, bf16, i8, u8, f8e4m3, f8e5m2)


def _contracted_dim(a: Value, b: Value) -> str:
    trace = current()
    shared = [dim for dim in a.dims if dim in b.dims]
    candidates = [dim for dim in shared if undivided(dim) not in trace.grid]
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
    return f32 if a == f8e8m0 else promote(a, b)  # an operand's invalid positions need a zero


def mma(
    a: ValueLike,
    b: ValueLike,
    acc: ValueLike | None = None,
    dim: sympy.Expr | None = None,
    *,
    precision: Literal["tf32"] | None = None,
) -> Expression:
    """`acc` plus the sum along `dim` of `a * b`, in f32 for floats. `dim` is by default the one shared dim.

    With `precision="tf32"`, a target may ignore the last 13 bits of f32 operands.
    """
    trace = current()
    builder, factors = trace.builder, aligned([operand(a).value, operand(b).value])
    along, group = (_contracted_dim(*factors), 0) if dim is None else reduced_axis(dim, *factors)
    check_reducible(along, "wg.mma with `acc`", may_be_partial=acc is None, group=group)
    autocast = precision is None and {factor.dtype for factor in factors} <= {f16, bf16, f32} and trace.autocast
    dtype = autocast or _operand_dtype(factors[0].dtype, factors[1].dtype)
    left, right = (repeated(convert(builder, factor, dtype), [along]) for factor in factors)
    if precision not in (None, "tf32") or (precision and dtype != f32):
        raise refuse(f'precision is None, or "tf32" for f32 operands; here it is {precision!r} for {dtype}')
    return product(left, right, acc, along, group, **({"tf32": True} if precision else {}))


def sparse_mma(values: ValueLike, metadata: ValueLike, b: ValueLike, acc: ValueLike | None = None) -> Expression:
    """`wg.mma(a, b, acc)` for a 2:4 matrix `a[M, K]`, given as `values[M, K / 2]` and `metadata[M, K / 32]`."""
    trace = current()
    kept, words, right = (operand(x).value for x in (values, metadata, b))
    along = next((dim for dim in right.dims if Divided(dim, COLUMNS_PER_VALUE) in kept.dims), "")
    rows = set(kept.dims) - {Divided(along, COLUMNS_PER_VALUE)}
    if not along or len(rows) != 1 or len(right.dims) != 2 or not rows.isdisjoint(right.dims):
        raise refuse(
            f"wg.sparse_mma takes values with dims like [M, K/2] and b with dims like [N, K], not {listed(kept.dims)}"
            f" and {listed(right.dims)}; give batch dims a tile of 1"
        )
    if words.type != (expected := trace.tile(i32, {*rows, Divided(along, COLUMNS_PER_WORD)})):
        raise refuse(f"the metadata of wg.sparse_mma must be {expected}, not {words.type}")
    if kept.dtype != right.dtype or kept.dtype not in _SPARSE_DTYPES:
        raise refuse(
            f"wg.sparse_mma cannot multiply {kept.dtype} by {right.dtype}; cast both to one of"
            f" {', '.join(map(str, _SPARSE_DTYPES))}"
        )
    check_reducible(along, "wg.sparse_mma with `acc`", may_be_partial=acc is None)
    for term in trace.terms_along(along):
        if not set(term.dims) <= set(right.dims):
            raise refuse(f"an enclosing condition varies along {listed(term.dims)}, but only b can be zeroed by one")
    left = trace.builder.emit("decompress", [kept, words], trace.tile(kept.dtype, {*rows, along}), dim=along)
    return product(left, right, acc, along)


def product(left: Value, right: Value, acc: ValueLike | None, along: str, group: int = 0, **attrs: int) -> Expression:
    trace, dtype = current(), left.dtype
    builder, addend = trace.builder, None if acc is None else operand(acc).value
    if addend is not None:
        check_counts_once(addend, "`acc` counts once, so it cannot have the contracted", along, group)

    result_dtype = working_dtype(dtype)
    if along in trace.units:
        product = builder.mul(*(builder.cast(factor, result_dtype) for factor in (left, right)))
        result = reduce_value("add", product, None, along)
    else:
        left, right = _zeroed_operands(left, right, along)
        tile, inside = trace.tile(result_dtype, folded_dims([*left.dims, *right.dims], along, group)), []
        attrs |= {"group": group} if group else {}
        if addend and set(addend.dims) <= set(tile.dims) and promote(addend.dtype, result_dtype) == result_dtype:
            inside, addend = [convert(builder, addend, tile.dtype)], None
        result = builder.emit("mma", [left, right, *inside], tile, dim=along, **attrs)
        trace.masked_reductions[result] = terms_on(along)
    result = marked_if_partial(result, along, "wg.mma", group)
    return Expression(result if addend is None else arithmetic.binary("add", Operand(addend), Operand(result)))


def _zeroed_operands(left: Value, right: Value, dim: str) -> list[Value]:
    """Terms apply by the names of their dims. So only those along other groups than an operand's are applied here."""
    trace, factors = current(), [left, right]
    for factor in (left, right):
        if dim not in factor.dims:
            raise refuse(f"cannot contract {dim}: an operand has dims {listed(factor.dims)} only")
    for term in (*trace.terms_along(dim), *carried_over([dim])):
        valid = [repeated(term, factor.dims) for factor in factors]
        takers = [place for place, factor in enumerate(factors) if set(valid[place].dims) <= set(factor.dims)]
        takers = [place for place in takers if not factors[place].made_by("decompress")]
        for place in takers:
            if valid[place] not in trace.terms:
                factors[place] = trace.builder.select(valid[place], factors[place], 0)
        if not takers:
            raise refuse(
                f"an enclosing condition varies along {listed(term.dims)}, and neither operand has all those dims"
                f" ({listed(left.dims)} and {listed(right.dims)}), so neither can be zeroed where it is false"
            )
    return factors
