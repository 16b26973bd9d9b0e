"""Loops and conditions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from wavegen.ir import Block, Tile, Value, boolean, f32
from wavegen.ir.analysis import joined_by

from .atomic import is_nothing
from .context import LoopMemory, current, dim_name, refuse
from .expression import Expression, ValueLike, operand
from .promotion import convert, promote


def _terms(condition: Value) -> list[Value]:
    if condition.dtype != boolean:
        raise refuse(f"a condition must be a bool, not {condition.dtype}; compare it with 0")
    return joined_by("and", condition)


def check_arity(function: Callable[..., Any], count: int, expectation: str) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        raise refuse(expectation) from None
    except ValueError:  # a builtin such as `max` has no signature, and its call tells what is wrong
        pass


def iterate(
    dim: sympy.Symbol, init: ValueLike | Sequence[ValueLike] = (), where: Callable[[], Any] | ValueLike | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Walk a loop dim tile by tile. The decorated function's name becomes the last carried value, or their tuple.

    The function is traced again whenever what it returns has more dims or a wider dtype than what it was given.
    An inner loop then starts from the types that it had reached, or each level would double the traces.
    """
    trace, along = current(), dim_name(dim)
    location = trace.builder.location
    if trace.is_formula:
        raise refuse(f"a function has no loops, and so no wg.iterate; reduce or scan {along}, or write a @wg.kernel")
    if along not in trace.loops:
        raise refuse(f"{along} is not a loop dim; add it to the kernel's loop=, as in loop={{{along}: 64}}")
    if along in trace.open_loops:
        raise refuse(f"this is already inside a loop over {along}; an inner loop needs a dim of its own")
    several = isinstance(init, tuple | list)
    initial = [operand(value).value for value in (init if isinstance(init, tuple | list) else [init])]

    def trace_step(body: Callable[..., Any], types: Sequence[Tile]) -> tuple[Block, list[Tile]]:
        trace.nest.begun = 0
        with trace.scope(types, along) as block:
            if where is not None:
                terms = _terms(operand(where() if callable(where) else where).value)
                trace.builder.node("where", terms)
                trace.terms += terms
            returned = body(*map(Expression, block.arguments))
            returned = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
            returned = returned if types else [value for value in returned if not is_nothing(value)]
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
        check_arity(body, len(initial), f"the loop's function must take one parameter per `init`: {len(initial)}")
        outer, first = trace.nest, [value.tile for value in initial]
        outer.begun += 1
        identity = outer.begun, location, along, getattr(body, "__code__", None), *first
        trace.nest = memory = outer.inner.setdefault(identity, LoopMemory(first, first))
        try:
            block, types = trace_step(body, memory.types)
            while types != memory.types:
                if any(new.dtype.is_narrow and new.dtype != old.dtype for old, new in zip(memory.types, types)):
                    _forget_f32(memory)
                memory.types = types
                block, types = trace_step(body, types)
        finally:
            trace.nest = outer
        inputs = _conformed(initial, types)
        trace.builder.location = location
        results = tuple(map(Expression, trace.builder.node("iterate", inputs, types, [block], dim=along).results))
        return (results or None) if several else results[0]

    return decorate


def _forget_f32(memory: LoopMemory) -> None:
    """Wider operands give wider results, except that `i32 / 2` is an f32 and `f16 / 2` an f16."""
    for inner in memory.inner.values():
        _forget_f32(inner)
        inner.types = [
            type.of(first.dtype) if type.dtype == f32 else type for first, type in zip(inner.first, inner.types)
        ]


def _conformed(values: Sequence[Value], types: Sequence[Tile]) -> list[Value]:
    builder = current().builder
    return [builder.broadcast(convert(builder, value, type.dtype), type) for value, type in zip(values, types)]


def when(condition: ValueLike) -> Callable[[Callable[[], None]], None]:
    """Run the decorated function where the condition holds. It may write, and returns nothing."""
    trace = current()
    if trace.is_formula:
        raise refuse("wg.when guards writes, and a function has none; choose with wg.where, or write a @wg.kernel")
    location, terms = trace.builder.location, _terms(operand(condition).value)

    def decorate(body: Callable[[], Any]) -> None:
        check_arity(body, 0, "a function under @wg.when takes no parameters")
        with trace.scope() as block:
            trace.terms += terms
            if not is_nothing(body()):
                raise refuse("a function under @wg.when returns nothing; choose between values with wg.where")
        trace.builder.location = location
        trace.builder.node("when", terms, [], [block])

    return decorate
