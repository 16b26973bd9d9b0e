"""A scan along a dim that a loop walks: one step, from the state that the loop carries."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node, Tile, Value, i64
from wavegen.ir.attributes import DIM
from wavegen.ir.combiner import COMBINER, chosen
from wavegen.ops.context import current
from wavegen.ops.shape import position
from wavegen.ops.take import take_along

from .costs import Walk


def scan_step(
    node: Node, inputs: Sequence[Value], state: Sequence[Value], is_first: Value, walk: Walk
) -> tuple[list[Value], list[Value]]:
    """The step's results, and the next state. A wide step takes the state into its first element, and scans."""
    trace, count, dim = current(), len(node.results), node[DIM]
    builder, own, others = trace.builder, inputs[:count], inputs[count:]
    types: list[Tile] = [trace.tile(result.dtype, result.dims) for result in node.results]
    if node.op == "scan":
        joined = chosen(builder, is_first, own, node[COMBINER](builder, state, own, others))
    else:
        decayed = builder.mul(state[0], builder.select(is_first, 0, others[0])) if others else state[0]
        joined = [builder.add(decayed, own[0])]
    if walk.width == 1:
        results = list(map(builder.broadcast, joined, types))
        return results, results
    first, last = (walk.width - 1, 0) if walk.reverse else (0, walk.width - 1)
    seeded = map(builder.broadcast, chosen(builder, builder.apply("eq", position(dim), first), joined, own), types)
    results = builder.node(node.op, [*seeded, *others], types, **node.attrs).results
    return results, [take_along(result, dim, builder.constant(last, i64)) for result in results]
