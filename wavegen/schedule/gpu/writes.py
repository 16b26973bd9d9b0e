"""Writes an MMA's result through shared memory and TMA, while the waves go on to their next tile.

Each wave stages its own rows, a panel at a time, so no wave waits for another. The tensor may be stored along
either dim.
"""

from __future__ import annotations

from collections import Counter

from wavegen.ir import Graph, Node, Tile, Value
from wavegen.ir.attributes import ADD
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.layout.layout import Digit, layout_of
from wavegen.simplify.access import ACCESS

from .tma import mapped_axes

STAGED_ROWS = 16  # those of an MMA's result that one wave holds


def stage_writes(graph: Graph, job: Job) -> Graph:
    return _WriteStager(graph, job).run(graph) if job.write_stages else graph


class _WriteStager(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job = job
        # TMA keeps no order with other accesses, so the write must be its tensor's only one.
        self.accesses = Counter(node[ACCESS].tensor for node in graph.walk() if ACCESS in node)
        self.repeated = {inner for node in graph.walk() if node.op == "for" for inner in node.walk()}

    def _buffer(self, node: Node) -> Buffer | None:
        value, valid, *bases = node.inputs
        access, layout, job = node[ACCESS], layout_of(value.tile), self.job
        if node in self.repeated or self.accesses[access.tensor] > 1 or not valid.constant or node.get(ADD):
            return None
        if value.dtype.bytes not in (2, 4) or len(value.dims) != 2:
            return None
        if not (access.along and access.whole_vectors and mapped_axes(access, job)):
            return None
        if any(base.dims for base in bases) or not all(axis.plain for axis in access.axes):
            return None
        rows, columns = sorted(value.dims, key=layout.run)
        down, across = layout[rows], layout[columns]
        is_mma_result = (
            down[-1:] == (Digit(8, "lane", 4),)
            and across[-2:] == (Digit(4, "lane", 1), Digit(2))
            and len(across) > 2
            and all(digit.owner == "register" and digit.size % 2 == 0 for digit in (*down[-2:-1], across[-3]))
        )
        if not is_mma_result or len(down) < 2 or layout.owners("wave") != job.waves:
            return None
        block = Tile.shaped(value.dtype, {rows: STAGED_ROWS, columns: 8 * across[-3].size})
        panel = Buffer.swizzled("", block, columns).panel
        block = Tile.shaped(value.dtype, {rows: STAGED_ROWS, columns: panel})
        return Buffer.swizzled(f"{access.tensor}_out", block, access.along, stages=job.waves * job.write_stages)

    def on_write(self, node: Node) -> list[Value]:
        buffer = self._buffer(node)
        if buffer is None:
            return self.default(node)
        self.decisions.staged_writes = True
        value, _, *bases = self.all(node.inputs)
        return self.builder.node("staged_write", [value, *bases], buffer=buffer, **node.attrs).results
