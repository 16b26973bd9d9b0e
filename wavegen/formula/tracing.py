"""Runs a function's Python once, and records its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wavegen.ir import Block, Error, Graph, Location, Node, Value
from wavegen.ir.attributes import DIM
from wavegen.ir.divided import undivided
from wavegen.ir.source import Parameter
from wavegen.ir.verifier import verify
from wavegen.language.dim_rules import find_twins
from wavegen.language.tracing import stand_in
from wavegen.ops.context import current, listed
from wavegen.ops.expression import Expression, operand
from wavegen.ops.memory import MemoryType
from wavegen.ops.promotion import convert, working_dtype

from .builder import FormulaBuilder, needed_nodes
from .formula import Formula
from .settling import settle_compared


def trace_formula(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    constants: Mapping[str, object],
    returns: MemoryType | tuple[MemoryType, ...],
) -> Formula:
    """`parameters` are the positional ones, with this call's dtypes. `returns` is the return annotation."""
    builder, location = FormulaBuilder(), Location(function.__code__.co_filename, function.__code__.co_firstlineno)
    builder.location = location
    with builder.tracing(is_users=True) as trace:
        returned = function(*[stand_in(trace, parameter) for parameter in parameters], **constants)
        trace.locates = False
        values = checked_results(returned, returns, location)
    types = returns if isinstance(returns, tuple) else (returns,)
    names = unused_names("result", parameters)
    results = tuple(Parameter(next(names), "memory", type.dims, value.dtype) for type, value in zip(types, values))
    graph = Graph(function.__name__, "formula", Block([], needed_nodes(values, builder.block.nodes), values))
    sized = {dim for each in parameters if each.kind == "size" or each.dtype for dim in each.dims}
    twins = find_twins(replace(graph, body=Block([], builder.renames)), sized, set())
    _check_sized(graph, sized, twins)
    formula = Formula(verify(settle_compared(graph)), tuple(parameters), results, tuple(twins.items()))
    return replace(formula, prints=tuple((_shown(formula, node, builder), node.location) for node in builder.prints))


def _shown(formula: Formula, node: Node, builder: FormulaBuilder) -> Formula:
    value = node.inputs[0]
    value = value if value.dtype.torch_name else convert(builder, value, working_dtype(value.dtype))
    graph = replace(formula.graph, body=Block([], needed_nodes([value], builder.block.nodes), [value]))
    _check_sized(graph, {dim for each in formula.parameters for dim in each.dims}, dict(formula.twins))
    return replace(formula, graph=settle_compared(graph), results=(formula.tensor_for(formula.results[0].name, value),))


def unused_names(stem: str, parameters: Sequence[Parameter]) -> Any:
    taken = {each.name for each in parameters}
    return (name for number in range(1 << 30) if (name := f"{stem}{number}") not in taken)


def checked_results(returned: object, returns: MemoryType | tuple[MemoryType, ...], location: Location) -> list[Value]:
    """What a body returned, cast as its annotation says."""
    types = returns if isinstance(returns, tuple) else (returns,)
    given = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(given) != len(types) or isinstance(returned, tuple | list) != isinstance(returns, tuple):
        expected = f"a tuple of {len(types)}" if isinstance(returns, tuple) else "one value"
        found = f"a tuple of {len(given)}" if isinstance(returned, tuple | list) else "one value"
        raise Error(f"the return annotation says {expected}, but the function returns {found}", location)
    values = []
    for result, type in zip(given, types):
        if not isinstance(result, Expression | int | float):
            hint = "; read it with wg.read" if result.__class__.__name__ == "Memory" else ""
            raise Error(f"a function returns traced values, not {result.__class__.__name__}{hint}", location)
        value = operand(result).value
        made_at = value.node.location if value.node and value.node.inputs else location
        if set(value.dims) != set(type.dims):
            extra, missing = set(value.dims) - set(type.dims), set(type.dims) - set(value.dims)
            advice = f"reduce {min(extra)}" if extra else f"broadcast it to {min(missing)} with wg.full"
            raise Error(
                f"the result has dims {listed(value.dims)}, but its annotation says {listed(type.dims)}; {advice}, or"
                " change the annotation",
                made_at,
            )
        builder = current().builder
        builder.location = made_at
        values.append(convert(builder, value, type.dtype or value.dtype))
    return values


def _check_sized(graph: Graph, sized: set[str], twins: Mapping[str, str]) -> None:
    for node in graph.walk():
        for dim in (*([node[DIM]] if DIM in node else []), *(dim for value in node.results for dim in value.dims)):
            if twins.get(undivided(dim), undivided(dim)) not in sized:
                raise Error(f"nothing gives {dim} a size: no wg.Memory or wg.Size parameter has it", node.location)
