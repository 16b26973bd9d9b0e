"""Loops and conditions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from wavegen.ir import Block, Tile, Value, boolean
from wavegen.ir.analysis import backward_slice

from .context import current, dim_name, refuse
from .expression import Expression, ValueLike, operand
from .promotion import convert, promote


def _terms(condition: Value) -> list[Value]:
    if condition.dtype != boolean:
        raise refuse(f"a condition must be a bool, not {condition.dtype}; compare it with 0")
    return [part for part in backward_slice([condition], lambda node: node.op == "and") if not part.made_by("and")]


def _check_arity(function: Callable[..., Any], count: int, expectation: str) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise refuse(expectation) from None


def iterate(
    dim: sympy.Symbol, init: ValueLike | Sequence[ValueLike] = (), where: Callable[[], Any] | ValueLike | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Walk a loop dim tile by tile. The decorated function's name becomes the last carried value, or their tuple.

    The function is traced again whenever what it returns has more dims or a wider dtype than what it was given.
    """
    trace, along = current(), dim_name(dim)
    location = trace.builder.location
    if along not in trace.loops:
        raise refuse(f"{along} is not a loop dim; add it to the kernel's loop=, as in loop={{{along}: 64}}")
    if along in trace.open_loops:
        raise refuse(f"this is already inside a loop over {along}; an inner loop needs a dim of its own")
    several = isinstance(init, tuple | list)
    initial = [operand(value).value for value in (init if isinstance(init, tuple | list) else [init])]

    def trace_step(body: Callable[..., Any], types: list[Tile]) -> tuple[Block, list[Tile]]:
        with trace.scope(types) as block:
            trace.open_loops.append(along)
            if where is not None:
                terms = _terms(operand(where() if callable(where) else where).value)
                trace.builder.node("where", terms)
                trace.terms += terms
            returned = body(*map(Expression, block.arguments))
            returned = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
            if len(returned) != len(types):
                raise refuse(f"`init` has {len(types)} values, but the loop's function returns {len(returned)}")
            results = [operand(value).value for value in returned]
            types = [
                trace.tile(promote(type.dtype, result.dtype), [*type.dims, *result.dims])
                for type, result in zip(types, results)
            ]
            block.results = _conformed(results, types)
        return block, types

    def decorate(body: Callable[..., Any]) -> Any:
        _check_arity(body, len(initial), f"the loop's function must take one parameter per `init`: {len(initial)}")
        block, types = trace_step(body, [value.tile for value in initial])
        while types != [value.type for value in block.arguments]:
            block, types = trace_step(body, types)
        inputs = _conformed(initial, types)
        trace.builder.location = location
        results = tuple(map(Expression, trace.builder.node("iterate", inputs, types, [block], dim=along).results))
        return (results or None) if several else results[0]

    return decorate


def _conformed(values: Sequence[Value], types: Sequence[Tile]) -> list[Value]:
    builder = current().builder
    return [builder.broadcast(convert(builder, value, type.dtype), type) for value, type in zip(values, types)]


def when(condition: ValueLike) -> Callable[[Callable[[], None]], None]:
    """Run the decorated function where the condition holds. It may write, and returns nothing."""
    trace = current()
    location, terms = trace.builder.location, _terms(operand(condition).value)

    def decorate(body: Callable[[], Any]) -> None:
        _check_arity(body, 0, "a function under @wg.when takes no parameters")
        with trace.scope() as block:
            trace.terms += terms
            if body() is not None:
                raise refuse("a function under @wg.when returns nothing; choose between values with wg.where")
        trace.builder.location = location
        trace.builder.node("when", terms, [], [block])

    return decorate
