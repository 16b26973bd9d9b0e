"""Atomic changes to a kernel's tensors."""

from __future__ import annotations

from wavegen.ir import Node, Value, boolean, f8e8m0
from wavegen.ir.attributes import ATOMIC, DIM
from wavegen.ir.divided import divisor_of, finest, relative_among
from wavegen.ir.folding import identity

from .context import current, refuse
from .expression import Expression, ValueLike, operand
from .groups import carried_over, repeated
from .memory import At, Memory, destination_of
from .promotion import Operand, convert, working_dtype
from .reduce import reduce_value


class Found(Expression):
    """What an atomic found in the tensor. Its node gets a result on first use, since one without is much cheaper."""

    def __init__(self, write: Node, kept: set[str], summed: set[str]) -> None:
        trace = current()
        self._write, self._summed, self._block = write, summed, trace.open_blocks[-1]
        self._tile = trace.tile(write.inputs[0].dtype, kept)

    def __repr__(self) -> str:
        return f"<what wg.atomic_{self._write[ATOMIC]} found>"

    @property
    def _operand(self) -> Operand:  # type: ignore[override]
        for dim in sorted(self._summed):
            raise refuse(
                f"this wg.atomic_{self._write[ATOMIC]} gives no value, since it first reduces along {dim}, which its"
                f" destination lacks; for a value at each position, give `at` a position that has {dim}"
            )
        self._write.results = self._write.results or [Value(self._tile, self._write)]
        return Operand(self._write.result)


def atomic_add(x: ValueLike, memory: Memory, at: At = None) -> Expression:
    """Add `x` to a tensor, in no fixed order. It is summed over the dims that the destination lacks.

    Where there are none, the result is what each addition found.
    """
    return _atomic("add", x, memory, at)


def atomic_max(x: ValueLike, memory: Memory, at: At = None) -> Expression:
    """As `atomic_add`, but the tensor keeps the greater of each pair, or NaN if either is."""
    return _atomic("max", x, memory, at)


def atomic_min(x: ValueLike, memory: Memory, at: At = None) -> Expression:
    """As `atomic_add`, but the tensor keeps the lesser of each pair, or NaN if either is."""
    return _atomic("min", x, memory, at)


def _atomic(kind: str, x: ValueLike, memory: Memory, at: At) -> Found:
    trace, coordinates, value = current(), destination_of(memory, at), operand(x).value
    name, builder = memory._parameter.name, trace.builder
    if memory.dtype == boolean:
        raise refuse(f"{name} holds bools, which wg.atomic_{kind} does not take; use an i32 tensor")
    if memory.dtype == f8e8m0:
        raise refuse(f"{name} holds f8e8m0, which wg.atomic_{kind} does not take; use an f32 tensor, and cast that")
    kept = {dim for coordinate in coordinates for dim in coordinate.dims}
    summed = _summed_dims(value, kept)
    if kind != "add":  # a cast that wraps changes which is the greatest
        value = convert(builder, value, memory.dtype)
    value = convert(builder, value, working_dtype(memory.dtype) if summed else memory.dtype)
    value = builder.broadcast(value, trace.tile(value.dtype, {*value.dims, *summed}))
    for dim in sorted(kept):
        if (own := relative_among(summed, dim)) is not None:
            value = reduce_value(kind, value, None, own, divisor_of(dim) // divisor_of(own))
    value = repeated(value, kept)
    if terms := [term for term in carried_over({*value.dims, *kept}) if set(term.dims) <= {*value.dims, *kept}]:
        if summed:
            value = builder.select(builder.all(terms), value, identity(kind, memory.dtype))
        else:  # out of range, it is dropped and finds 0
            coordinates[0] = builder.select(builder.all(terms), coordinates[0], -1)
    return Found(builder.node("write", [value, *coordinates], tensor=name, atomic=kind), kept, summed)


def _summed_dims(value: Value, kept: set[str]) -> set[str]:
    """The value's and the conditions' dims that the destination lacks. A term that was reduced away counts no more."""
    terms, present = current().terms, {*value.dims, *kept}
    reduced = _reduced_terms(value) if any(term.dims for term in terms) else []
    spent = {term: dim for term, dim in reduced if dim not in present and term in terms}
    dims = {dim for source in (value, *terms) if source not in spent for dim in source.dims}
    summed = set(finest(dims | kept)) - kept
    for dim in sorted(summed & set(spent.values())):
        raise refuse(
            f"the value was reduced along {dim}, but outside an enclosing condition that varies along {dim};"
            " reduce it inside that one too"
        )
    return summed


def _reduced_terms(value: Value) -> list[tuple[Value, str]]:
    """The terms that masked the reductions behind a value, each with the reduced dim."""
    masked, seen, pending, found = current().masked_reductions, set(), [value], []
    while pending:
        value = pending.pop()
        if value not in seen and (node := value.node):
            seen.add(value)
            found += [(term, node[DIM]) for term in masked.get(value, ())]
            pending += [*node.inputs, *(result for block in node.blocks for result in block.results)]
    return found


def is_nothing(returned: object) -> bool:
    """Whether a function returns nothing. A lambda that only makes an atomic cannot help returning what that found."""
    return returned is None or isinstance(returned, Found)
