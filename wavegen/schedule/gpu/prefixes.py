"""An operand that is the start of another read's tile comes from that one's stage, and is not loaded again.

In latent attention the values are the first 512 of each key's 576 channels. Such a read becomes a `rename` of the other
one to a shorter dim, which only an MMA that reads shared memory can take.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from wavegen.ir import Graph, Node, Value
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.mma_plan import choose_atom, is_matrix_product, orient
from wavegen.simplify.access import ACCESS


def share_prefixes(graph: Graph, job: Job) -> Graph:
    wholes: dict[tuple[Node, Value], Value] = {}
    for block in (graph.body, *(block for node in graph.walk() for block in node.blocks)):
        alike: dict[object, list[Value]] = defaultdict(list)
        for node in block.nodes:
            if node.op == "read" and (key := _rows_of(node, job)):
                alike[key].append(node.result)
            elif node.op == "mma":
                for part in node.inputs[:2]:
                    others = alike.get(_rows_of(read, job), []) if (read := part.made_by("read")) else []
                    whole = max(others, key=lambda value: sum(value.tile.extents), default=part)
                    if sum(whole.tile.extents) > sum(part.tile.extents) and _reads_shared(node, job):
                        wholes[node, part] = whole
    return _Sharer(wholes).run(graph) if wholes else graph


def _rows_of(read: Node, job: Job) -> object:
    """Equal for reads of 16-bit tiles that differ only in how far they go along the contiguous dim."""
    access, tile = read[ACCESS], read.result.tile
    if not access.whole_vectors or len(tile.dims) != 2 or tile.dtype.bytes != 2 or access.tensor in job.written:
        return None
    axes = tuple(None if axis.walk == access.along else replace(axis, plain=False) for axis in access.axes)
    return access.tensor, axes, frozenset(tile.dims) - {access.along}, tuple(map(_number_or_value, read.inputs))


def _number_or_value(base: Value) -> object:
    return base if base.constant is None else base.constant


def _reads_shared(mma: Node, job: Job) -> bool:
    if not is_matrix_product(mma, job.target):
        return False
    atom = choose_atom(orient(mma, job.traced, job.tensors, job.extents, job.target), job.extents, job.waves)
    return atom.reads_shared and not atom.metadata


class _Sharer(Rewriter):
    def __init__(self, wholes: dict[tuple[Node, Value], Value]) -> None:
        super().__init__()
        self.wholes = wholes

    def _operand(self, mma: Node, part: Value) -> Value:
        if (whole := self.wholes.get((mma, part))) is None:
            return self[part]
        names = tuple(zip(set(whole.dims) - set(part.dims), set(part.dims) - set(whole.dims)))
        return self.builder.emit("rename", [self[whole]], part.type, names=names)

    def on_mma(self, node: Node) -> Value:
        operands = [self._operand(node, part) for part in node.inputs[:2]]
        return self.builder.emit("mma", [*operands, *self.all(node.inputs[2:])], node.result.type, **node.attrs)
