"""Takes a grid dim's tiles in the order of a BlockMask's table, which has the lines with most live tiles first."""

from __future__ import annotations

from collections.abc import Mapping

from wavegen.ir import Graph, Node, Tile, Value, i32
from wavegen.ir.analysis import backward_slice, derive
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.simplify.access import ACCESS


def find_ranking(graph: Graph, job: Job, varying: Mapping[str, set[Value]]) -> Node | None:
    """A read of a table whose line is the tile of the one tiled grid dim. `varying` has what moves with each dim."""
    (dim,) = (dim for dim in job.traced.grid if dim not in job.traced.units)
    reads = (node for node in graph.walk() if node.op == "read" and node[ACCESS].tensor in job.summaries)
    for read in reads if job.allows("balance") and not job.target.serial else ():
        summary, (*leading, line, _) = job.summaries[read[ACCESS].tensor], read.inputs
        *_, rows, columns = None, *job.traced.tensors[summary.mask].dims
        is_own = (rows if summary.along == -1 else columns) == dim and all(x.node for x in backward_slice([line]))
        is_computed = all(not x.node or x.node.op in PURE for x in backward_slice(leading))
        if is_own and is_computed and line in varying[dim] and varying[dim].isdisjoint(leading):
            return read
    return None


def ranked_tile(orderer: Rewriter, read: Node, rank: Value, job: Job) -> Value:
    """Each matrix of the mask gives a whole order. So where a loop picks the matrix, that of its step 0 will do."""
    builder, access = orderer.builder, read[ACCESS]

    def anew(value: Value, inputs: list[Value]) -> Value:
        if value.node is None:
            return builder.constant(0, value.type)
        orderer.bind(value.node.inputs, inputs)
        orderer.visit(value.node)
        return orderer[value]

    leading = [derive(value, lambda value: value.node.inputs if value.node else [], anew) for value in read.inputs[:-2]]
    walked = access.axes[-1].dim
    size = builder.emit("size", [], Tile(job.index_dtype), dim=job.traced.root(walked))
    tiles = builder.ceil_div(size, job.extents[walked])
    place = [*leading, builder.cast(rank, read.inputs[-2].dtype), builder.mad(tiles, 2, 1)]
    return builder.add(rank, builder.emit("read", place, Tile(i32), access=access))
