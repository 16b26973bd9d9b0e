"""Adding to a kernel's tensors."""

from __future__ import annotations

from wavegen.ir import Value, boolean
from wavegen.ir.attributes import DIM

from .context import current, refuse
from .expression import ValueLike, operand
from .memory import At, Memory, coordinates_of
from .promotion import convert, working_dtype


def atomic_add(x: ValueLike, memory: Memory, at: At = None) -> None:
    """Add `x` to a tensor, in no fixed order. It is summed over the dims that the destination lacks."""
    trace, coordinates, value = current(), coordinates_of(memory, at), operand(x).value
    name, builder = memory._parameter.name, trace.builder
    if memory.dtype == boolean:
        raise refuse(f"{name} holds bools, which cannot be added to; count in an i32 tensor")
    kept = {dim for coordinate in coordinates for dim in coordinate.dims}
    summed = _summed_dims(value, kept)
    value = convert(builder, value, working_dtype(memory.dtype) if summed else memory.dtype)
    value = builder.broadcast(value, trace.tile(value.dtype, {*value.dims, *summed}))
    builder.node("write", [value, *coordinates], tensor=name, add=True)


def _summed_dims(value: Value, kept: set[str]) -> set[str]:
    """The value's and the conditions' dims that the destination lacks. A term that was reduced away counts no more."""
    terms, present = current().terms, {*value.dims, *kept}
    reduced = _reduced_terms(value) if any(term.dims for term in terms) else []
    spent = {term: dim for term, dim in reduced if dim not in present and term in terms}
    summed = {dim for source in (value, *terms) if source not in spent for dim in source.dims} - kept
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
