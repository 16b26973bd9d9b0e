"""How values and conditions along `K`, `K / 2`, `K / 4` and so on meet, while a kernel is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import sympy

from wavegen.ir import ScheduleError, Value
from wavegen.ir.divided import Divided, divisor_of, finest, grouped, relative_among, undivided

from .context import axis_name, current, dim_name, listed, refuse, user_location


def reduced_axis(dim: object, *operands: Value) -> tuple[str, int]:
    """What `dim=` names: the dim to fold along, and how many of its positions make a group, or 0 for all of them."""
    dims = finest(name for value in operands for name in value.dims)
    if not isinstance(dim, sympy.Mod):
        along = axis_name(dim)
        if (own := relative_among(dims, along)) and divisor_of(own) < divisor_of(along):
            raise refuse(
                f"cannot reduce along {along}: the value lies along {own}. Reduce within its groups first, with"
                f" dim={undivided(along)} % {divisor_of(along)}, or all of it with dim={own}"
            )
        return along, 0
    full, length = dim.args
    if not (length.is_Integer and length > 1 and int(length).bit_count() == 1):
        raise refuse(f"the length of a group is a power of two, as in K % 32, not {length}")
    if isinstance(full, sympy.Mul):
        root, span = undivided(name := axis_name(full)), length * divisor_of(name)
        raise refuse(f"a group's length counts positions of {root}, and not of {name}; write dim={root} % {span}")
    own = relative_among(dims, along := dim_name(full))
    along = own if own and divisor_of(own) < length else along
    return along, int(length) // divisor_of(along)


def check_uncut(dim: str) -> None:
    """For groups that are reduced or written."""
    if (full := undivided(dim)) != dim and full in current().units:
        raise ScheduleError(f"{full} tile size 1 cannot be divided into tiles of {dim}", user_location())


def check_counts_once(value: Value, what: str, along: str, group: int) -> None:
    """An `init` or `acc` may differ between groups, but not within what is folded."""
    own = relative_among(value.dims, along)
    if own and not (group and divisor_of(own) >= divisor_of(along) * group):
        raise refuse(f"{what} dim {own}")


def repeated(value: Value, dims: Iterable[str]) -> Value:
    """The value, repeated along each of these dims whose groups it lies along."""
    trace, related = current(), [dim for dim in dims if relative_among(value.dims, dim)]
    return trace.builder.repeat(value, trace.tile(value.dtype, [*value.dims, *related]))


def aligned(values: Sequence[Value]) -> list[Value]:
    dims = finest(dim for value in values for dim in value.dims)
    return [repeated(value, dims) for value in values]


def carried_over(dims: Iterable[str]) -> list[Value]:
    """What the terms along other groups of these dims say about the dims themselves.

    A coarser term repeats. Finer ones leave a group valid if they all hold at one of its positions.
    """
    trace, dims = current(), list(dims)
    builder, found, finer = trace.builder, [], []
    for term in trace.terms:
        pairs = [(own, dim) for dim in dims if (own := relative_among(term.dims, dim)) and own != dim]
        if any(divisor_of(own) < divisor_of(dim) for own, dim in pairs):
            finer.append(repeated(term, dims))
        elif pairs:
            found.append(repeated(term, dims))
    if finer:
        some = builder.all(finer)
        for dim in dims:
            if (own := relative_among(some.dims, dim)) and own != dim:
                tile = trace.tile(some.dtype, {*some.dims, dim} - {own})
                group = divisor_of(dim) // divisor_of(own)
                some = builder.emit("reduce", [some], tile, kind="or", dim=own, group=group)
        found.append(some)
    return found


@contextlib.contextmanager
def under_terms(dims: Iterable[str]) -> Iterator[None]:
    """For an effect along these dims. Terms apply by name, so those along other groups are stated again."""
    trace = current()
    if not (terms := carried_over(dims)):
        yield
        return
    with trace.scope() as block:
        yield
    trace.builder.node("when", terms, [], [block])


def terms_on(dim: str) -> list[Value]:
    """Those that mention the dim or a relative."""
    return [term for term in current().terms if relative_among(term.dims, dim)]


def folded_dims(dims: Iterable[str], along: str, group: int) -> set[str]:
    """Those of a reduction's result."""
    kept = {dim for dim in dims if undivided(dim) != undivided(along)}
    return {*kept, grouped(along, group)} if group else kept


def check_not_finer(value: Value, dims: Sequence[str], tensor: str) -> None:
    for dim in dims:
        if isinstance(dim, Divided) and (own := relative_among(value.dims, dim)) and divisor_of(own) < dim.divisor:
            raise refuse(
                f"the value lies along {own}, but {tensor} is written along {listed(dims)}; reduce each group first,"
                f" with dim={dim.undivided} % {dim.divisor}"
            )
