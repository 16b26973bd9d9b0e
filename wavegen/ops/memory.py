"""Reading and writing a kernel's tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import sympy

from wavegen.ir import DType, Value, boolean
from wavegen.ir.attributes import DIM
from wavegen.ir.divided import relative_among
from wavegen.ir.source import Parameter

from .context import as_wavegen_dtype, axis_name, current, listed, refuse, user_location
from .expression import Expression, NoAttribute, ValueLike, operand
from .groups import aligned, check_not_finer, check_uncut, repeated, under_terms
from .promotion import convert, working_dtype
from .shape import position

At = Mapping[sympy.Expr, ValueLike] | None


@dataclass(frozen=True)
class MemoryType:
    """What `wg.Memory[...]` gives. `| None` may follow it, and changes nothing: any tensor may be None."""

    dims: tuple[str, ...]
    dtype: DType | None

    def __or__(self, other: None) -> MemoryType:
        return self

    __ror__ = __or__

    def __call__(self) -> NoReturn:  # typing.Optional takes only what is callable
        raise refuse("wg.Memory[...] is an annotation; pass the kernel a torch tensor")


class Memory:
    """`wg.Memory[M, K]` or `wg.Memory[M, K, wg.bf16]` annotates a tensor argument, with any strides."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter

    def __class_getitem__(cls, items: Any) -> MemoryType:
        items = list(items) if isinstance(items, tuple) else [items]
        has_dtype = bool(items) and not isinstance(items[-1], sympy.Basic | int | str)
        dtype = as_wavegen_dtype(items.pop()) if has_dtype else None
        dims = tuple(map(axis_name, items))
        if len(set(dims)) < len(dims):
            raise refuse(f"wg.Memory{listed(dims)} names a dim twice; give each axis a dim of its own")
        return MemoryType(dims, dtype)

    @property
    def dtype(self) -> DType:
        assert self._parameter.dtype is not None
        return self._parameter.dtype

    def __repr__(self) -> str:
        return f"<memory {self._parameter.name}: {self.dtype}{listed(self._parameter.dims)}>"

    def _not_a_value(self, *_: object) -> NoReturn:
        name = self._parameter.name
        raise refuse(f"{name} is a tensor in memory, not a value; use wg.read({name}) and wg.write(value, {name})")

    __getitem__ = __setitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _not_a_value
    __truediv__ = __rtruediv__ = __neg__ = __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = _not_a_value

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> NoReturn:
            advice = "take a length with wg.size(dim), and the elements with wg.read"
            raise NoAttribute(f"a wg.Memory has .dtype, but no .{name}; {advice}", user_location())

    @classmethod
    def __torch_function__(cls, function: object, *_: object, **__: object) -> NoReturn:
        raise refuse(
            "torch's functions cannot be traced; read a wg.Memory with wg.read, and use wg's functions on that"
        )


def integer_position(dim: str, x: ValueLike) -> Value:
    value = operand(x).value
    if value.dtype.kind != "int":
        raise refuse(f"the position along {dim} must be an integer, not {value.dtype}; use // or .to(wg.i32)")
    return convert(current().builder, value, working_dtype(value.dtype))


def coordinates_of(memory: object, at: At) -> list[Value]:
    """One integer value for each axis of the tensor."""
    if not isinstance(memory, Memory):
        hint = "; this argument was passed as None, so test it with `is None`" if memory is None else ""
        raise refuse(f"expected one of the kernel's wg.Memory parameters, not {type(memory).__name__}{hint}")
    if not isinstance(at, Mapping | None):
        raise refuse("`at` takes a dict from a tensor's dims to integer values")
    name, dims = memory._parameter.name, memory._parameter.dims
    given = {axis_name(dim): integer_position(axis_name(dim), value) for dim, value in (at or {}).items()}
    for dim in given:
        if dim not in dims:
            raise refuse(f"`at` names {dim}, but {name} has dims {listed(dims)}")
    return aligned([given[dim] if dim in given else position(dim) for dim in dims])


def destination_of(memory: object, at: At) -> list[Value]:
    """The coordinates of a write."""
    coordinates = coordinates_of(memory, at)
    for index in filter(None, (coordinate.made_by("index") for coordinate in coordinates)):
        check_uncut(index[DIM])
    return coordinates


def read(memory: Memory, at: At = None) -> Expression:
    """A tensor's elements. `at` puts integer values in the place of its dims; out of range they read as 0."""
    trace, coordinates = current(), coordinates_of(memory, at)
    tile = trace.tile(memory.dtype, {dim for coordinate in coordinates for dim in coordinate.dims})
    return Expression(trace.builder.emit("read", coordinates, tile, tensor=memory._parameter.name))


def write(x: ValueLike, memory: Memory, at: At = None) -> None:
    """Store `x`, cast to the tensor's dtype. Positions that are invalid or out of range are dropped."""
    trace, coordinates, value = current(), destination_of(memory, at), operand(x).value
    name = memory._parameter.name
    dims = sorted({dim for coordinate in coordinates for dim in coordinate.dims})
    check_not_finer(value, dims, name)
    for dim in value.dims:
        if not relative_among(dims, dim):
            raise refuse(f"the value has dim {dim}, but {name} is written along {listed(dims)}; reduce {dim} first")
    for dim in (dim for term in trace.terms for dim in term.dims if not relative_among(dims, dim)):
        raise refuse(f"an enclosing condition varies along {dim}, but {name} is written along {listed(dims)} only")
    value = repeated(convert(trace.builder, value, memory.dtype), dims)
    with under_terms(dims):
        trace.builder.node("write", [value, *coordinates], tensor=name)


def print(x: ValueLike) -> None:
    """Show a value's tile, with its dims and position. This works under `wg.simulate` only."""
    trace, value = current(), operand(x).value
    places = [position(dim) for dim in (*trace.grid, *trace.open_loops) if dim in trace.units]
    valid = trace.builder.all([term for term in trace.terms if set(term.dims) <= set(value.dims)])
    assert valid.dtype == boolean
    trace.builder.node("print", [value, valid, *places, *map(position, value.dims)])
