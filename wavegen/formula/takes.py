"""`take(x - total)` as `take(x) - total`, where the total is reduced along the dim that is taken from.

The take then need not wait for a pass, and its gradient need not be summed over the row. So `take(log_softmax(x))`
costs what `take(x) - logsumexp(x)` does.
"""

from __future__ import annotations

from wavegen.ir import Graph, Node, Value, i64
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM, DIMS
from wavegen.ir.divided import undivided

from .builder import FormulaRewriter


def take_before_shifting(graph: Graph) -> Graph:
    return _Taker().rewritten(graph) if any(map(_shifts_of, graph.body.nodes)) else graph


def _shifts_of(take: Node) -> list[tuple[Node, int]]:
    """The additions and subtractions before a take, the last first, each with the place of the row in its inputs."""
    if take.op != "lookup" or len(take[DIMS]) > 1 or undivided(dim := take[DIMS][0]) != dim:
        return []
    row, shifts, is_late = take.inputs[0], [], False
    while row.dtype.is_float and (node := row.made_by("add", "sub")):
        along = [at for at, each in enumerate(node.inputs) if dim in map(undivided, each.dims)]
        if len(along) != 1:
            break
        row, shift = node.inputs[along[0]], node.inputs[1 - along[0]]
        shifts.append((node, along[0]))
        is_late |= any((fold := each.made_by("reduce")) and fold[DIM] == dim for each in backward_slice([shift]))
    return shifts if is_late and dim in row.dims else []


class _Taker(FormulaRewriter):
    def on_lookup(self, node: Node) -> Value | list[Value]:
        if not (shifts := _shifts_of(node)):
            return self.default(node)
        builder, (dim,), position = self.builder, node[DIMS], self[node.inputs[1]]
        first, place = shifts[-1]
        taken = builder.lookup(self[first.inputs[place]], {dim: position})
        for shift, place in reversed(shifts):
            taken = builder.pointwise(shift, [taken if at == place else self[x] for at, x in enumerate(shift.inputs)])
        wide = builder.cast(position, i64)
        inside = builder.all([builder.apply("le", 0, wide), builder.apply("lt", wide, builder.size(dim))])
        return builder.spread(builder.select(inside, taken, 0), node.result.dims)
