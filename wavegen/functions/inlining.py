"""A function that is called inside another is traced into it, with its dims renamed to those of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from wavegen.formula import Formula, trace_formula
from wavegen.formula.tracing import checked_results, unused_names
from wavegen.ir import DType, Location, boolean, f32, i32, i64
from wavegen.ir.attributes import DIM
from wavegen.ir.divided import divisor_of, grouped, undivided
from wavegen.ir.source import Parameter
from wavegen.ops.context import current, listed, refuse, user_location
from wavegen.ops.expression import Expression, operand
from wavegen.ops.memory import Memory, MemoryType
from wavegen.ops.promotion import Operand, convert

Returns = MemoryType | tuple[MemoryType, ...]

_DEEPEST_CALL = 32


@dataclass
class _Caller:
    """An *alias* is an argument that the formula takes again under other dims.

    One is needed where two dims of an inlined function are one dim of its caller, as queries and keys may be.
    """

    own: tuple[Parameter, ...]
    aliases: dict[Parameter, int] = field(default_factory=dict)  # each with the place of its argument
    calls: int = 0
    depth: int = 0


class _NewAlias(BaseException):
    """The trace starts again, with one more parameter. A body's own `except` must not catch it."""


_CALLER: ContextVar[_Caller] = ContextVar("caller")


@dataclass
class _Body:
    """A function that is traced under autocast."""

    function: Callable[..., Any]
    count: int
    autocast: DType | None

    def __post_init__(self) -> None:
        self.__code__, self.__name__ = self.function.__code__, self.function.__name__

    def __call__(self, /, *args: Any, **constants: Any) -> Any:
        current().autocast = self.autocast
        return self.function(*args[: self.count], **constants)


def trace_with_aliases(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    constants: Mapping[str, Any],
    returns: Returns,
    autocast: DType | None,
) -> tuple[Formula, tuple[int, ...]]:
    """The formula, and the place of the argument for each parameter that it has beyond these."""
    token = _CALLER.set(caller := _Caller(tuple(parameters)))
    try:
        while True:
            try:
                body = _Body(function, len(parameters), autocast)
                formula = trace_formula(body, (*parameters, *caller.aliases), constants, returns)
                return _without_the_call(formula, function), tuple(caller.aliases.values())
            except _NewAlias:
                caller.calls = 0
    finally:
        _CALLER.reset(token)


def _without_the_call(formula: Formula, function: Callable[..., Any]) -> Formula:
    """The nodes of scalar parameters have the line of whichever call came first, and a formula's text has its lines."""
    call = user_location()
    for node in formula.graph.walk():
        node.location = _location_of(function) if node.location == call else node.location
    return formula


def _location_of(function: Callable[..., Any]) -> Location:
    return Location(function.__code__.co_filename, function.__code__.co_firstlineno)


def inline(
    function: Callable[..., Any],
    parameters: Sequence[Parameter],
    args: Sequence[Any],
    constants: Mapping[str, Any],
    returns: Returns,
) -> Expression | tuple[Expression, ...]:
    trace, name = current(), function.__name__
    if not trace.is_formula:
        raise refuse(f"a kernel cannot call the function {name}; put what they share in a plain Python function")
    caller, types = _CALLER.get(), returns if isinstance(returns, tuple) else (returns,)
    if caller.depth == _DEEPEST_CALL:
        raise refuse(f"functions may call each other at most {_DEEPEST_CALL} deep")
    caller.calls += 1
    shown = list(dict.fromkeys(undivided(dim) for type in types for dim in type.dims))
    renaming = _Renaming(name, _matched_dims(name, parameters, args), shown, caller, trace.renaming)
    given = [_passed(each, x, renaming, caller) for each, x in zip(parameters, args)]
    renamed = tuple(replace(type, dims=tuple(map(renaming, type.dims))) for type in types)
    location = _location_of(function)
    outer, trace.renaming = trace.renaming, renaming
    caller.depth += 1
    try:
        returned = function(*given, **constants)
    finally:
        trace.renaming = outer
        caller.depth -= 1
    is_tuple = isinstance(returns, tuple)
    results = tuple(map(Expression, checked_results(returned, renamed if is_tuple else renamed[0], location)))
    return results if is_tuple else results[0]


class _Renaming:
    """From an inlined function's dims to its caller's. Those of its results come first, so they need no new name."""

    def __init__(
        self, function: str, matched: dict[str, str], shown: list[str], caller: _Caller, outer: Callable[[str], str]
    ) -> None:
        self._names: dict[str, str] = {}
        self._suffix, self._taken = caller.calls, {dim for each in caller.own for dim in each.dims}
        for dim in (*shown, *matched):
            name = matched.get(dim) or outer(dim)
            if dim in shown and dim not in self._names and name in self._names.values():
                raise refuse(f"a result of {function} would have two dims that are both {name}; give each its own dim")
            if name not in self._names.values():
                self._names.setdefault(dim, name)

    def __call__(self, dim: str) -> str:
        full = undivided(dim)
        if full not in self._names:
            names = (f"{full}{'_' * length}{self._suffix}" for length in count(1))
            self._names[full] = next(name for name in names if name not in self._taken)
        return grouped(self._names[full], divisor_of(dim))


def _matched_dims(function: str, parameters: Sequence[Parameter], args: Sequence[Any]) -> dict[str, str]:
    matched: dict[str, tuple[str, str]] = {}
    for parameter, x in zip(parameters, args):
        for own, dim in zip(parameter.dims, _dims_given(parameter, x)):
            if divisor_of(own) != divisor_of(dim):
                raise refuse(f"{function}'s {parameter.name} has the axis {own}, so it cannot take one along {dim}")
            known, source = matched.setdefault(undivided(own), (undivided(dim), parameter.name))
            if known != undivided(dim):
                raise refuse(f"{function}'s dim {own} is {known} in {source}, but {dim} in {parameter.name}")
    return {own: dim for own, (dim, _) in matched.items()}


def _dims_given(parameter: Parameter, x: Any) -> Sequence[str]:
    name = parameter.name
    if parameter.kind == "size":
        if not isinstance(x, Expression) or not (size := operand(x).value.made_by("size")):
            raise refuse(f"inside another function, {name} takes a wg.Size parameter, or wg.size of a dim")
        return [size[DIM]]
    if parameter.kind == "scalar" or x is None:
        return ()
    if not isinstance(x, Memory):
        raise refuse(
            f"inside another function, {name} takes one of its wg.Memory parameters, not {x!r:.40}; to pass a value,"
            " put the lines that use it in a plain Python function"
        )
    if len(dims := x._parameter.dims) != len(parameter.dims):
        raise refuse(f"{name} must have rank {len(parameter.dims)}, {listed(parameter.dims)}, but has {listed(dims)}")
    if parameter.dtype not in (None, x.dtype):
        raise refuse(f"{name} must be {parameter.dtype}, not {x.dtype}")
    return dims


def _passed(parameter: Parameter, x: Any, renaming: _Renaming, caller: _Caller) -> Any:
    if parameter.kind == "scalar":
        return _scalar(parameter, x)
    dims = tuple(map(renaming, parameter.dims))
    if x is None or dims == tuple(_dims_given(parameter, x)):
        return x
    if parameter.kind == "size":
        raise refuse(f"{parameter.name} gives its size to a second dim; pass a tensor that has that dim instead")
    place = caller.aliases[x._parameter] if x._parameter in caller.aliases else caller.own.index(x._parameter)
    for alias, source in caller.aliases.items():
        if (source, alias.dims) == (place, dims):
            return Memory(alias)
    name = next(unused_names(f"{caller.own[place].name}_", [*caller.own, *caller.aliases]))
    caller.aliases[replace(x._parameter, name=name, dims=dims)] = place
    raise _NewAlias


def _scalar(parameter: Parameter, x: Any) -> Expression:
    """As it would be in a call of its own."""
    value = operand(x).value
    kinds = ("bool",) if parameter.dtype is boolean else ("int", "bool") if parameter.dtype is i32 else None
    if value.dims or (kinds and value.dtype.kind not in kinds):
        kind = {f32: "a float", i32: "an int", boolean: "a bool"}[parameter.dtype or f32]
        raise refuse(f"{parameter.name} must be {kind}, not {value.type}")
    dtype = i64 if parameter.dtype is i32 and value.dtype.limits[1] > i32.limits[1] else parameter.dtype or f32
    return Expression(Operand(convert(current().builder, value, dtype), weak=True))
