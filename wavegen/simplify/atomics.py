"""What one workgroup contributes to an atomic."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import ATOMIC, DIM, TENSOR
from wavegen.ir.folding import identity
from wavegen.ir.source import Traced

from .positions import Positions, Term


def _partial_dims(value: Value, of_inputs: list[set[str]]) -> set[str]:
    """Those of the partial sums behind a value."""
    return set().union(*of_inputs, [node[DIM]] if (node := value.made_by("partial")) else [])


def added_once_along(traced: Traced, write: Node, partial_dims: dict[Value, set[str]]) -> set[str]:
    """The tiled grid dims along which all workgroups hold the same addend, so that only the first may add it."""
    value = write.inputs[0]
    partial = derive(value, lambda value: value.node.inputs if value.node else [], _partial_dims, partial_dims)
    own = {traced.leader(dim) for each in write.inputs for dim in each.dims}
    return set(traced.grid) - traced.units - partial - own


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

    once, conditions = added_once_along(traced, write, partial_dims), []
    for dim in traced.grid:
        if dim in once:
            conditions.append(builder.apply("eq", positions.origin(dim), 0))
        elif dim not in traced.units and dim not in map(traced.leader, kept):
            # A cluster may have a whole tile past the end.
            conditions.append(builder.apply("lt", positions.origin(dim), positions.size(dim)))
    return builder.cast(total, dtype), conditions
