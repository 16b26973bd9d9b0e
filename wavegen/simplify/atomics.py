"""What one workgroup contributes to an atomic."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import ATOMIC, DIM, TENSOR
from wavegen.ir.folding import identity

from .positions import Positions, Term


def _partial_dims(value: Value, of_inputs: list[set[str]]) -> set[str]:
    """Those of the partial sums behind a value."""
    return set().union(*of_inputs, [node[DIM]] if (node := value.made_by("partial")) else [])


def goes_singly(write: Node) -> bool:
    """Whether it is an atomic that takes one element at a time: any but an addition with no result."""
    return ATOMIC in write and (write[ATOMIC] != "add" or bool(write.results))


def addend(
    positions: Positions, write: Node, terms: Sequence[Term], partial_dims: dict[Value, set[str]]
) -> tuple[Value, list[Value]]:
    """A traced write's value, reduced over the dims that its destination lacks, and scalars that say if it counts."""
    builder, traced, (value, *coordinates) = positions.builder, positions.job.traced, write.inputs
    kept = {dim for coordinate in coordinates for dim in coordinate.dims}
    summed, present = [dim for dim in value.dims if dim not in kept], {*value.dims, *kept}
    # A term with any other dim has masked the reduction that made the value.
    terms = [term for term in terms if not kept.issuperset(term.dims) and present.issuperset(term.dims)]
    kind, dtype = write[ATOMIC], traced.tensors[write[TENSOR]].dtype
    assert dtype is not None
    tails = [term for dim in summed for term in positions.tail(dim)]
    total = positions.masked(positions[value], [*terms, *tails], identity(kind, dtype))
    for dim in summed:
        total = positions.reduce(kind, total, dim, [])

    partial = derive(value, lambda value: value.node.inputs if value.node else [], _partial_dims, partial_dims)
    conditions = []
    for dim in traced.grid:
        if dim in traced.units or dim in map(traced.leader, kept):
            continue
        if dim in partial or dim in map(traced.leader, summed):  # a cluster may have a whole tile past the end
            conditions.append(builder.apply("lt", positions.origin(dim), positions.size(dim)))
        else:  # all tiles along the dim hold the same value
            conditions.append(builder.apply("eq", positions.origin(dim), 0))
    return builder.cast(total, dtype), conditions
