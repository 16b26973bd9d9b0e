"""Writes an MMA's result through shared memory, since a lane holds only two neighbours of it.

Each wave stages its own rows, a panel at a time, so no wave waits for another. TMA takes the panels from there while
the waves go on, and can add them to the tensor too. Rows that are no box, or of which only some are valid, are
*regrouped*: the wave loads them again, with 16 bytes of neighbours in each lane, and writes those.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from wavegen.ir import Graph, Node, Tile, Value, boolean, i16, i64
from wavegen.ir.analysis import defined_in, derive
from wavegen.ir.attributes import ATOMIC
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER, Buffer, buffers_of
from wavegen.layout.layout import Digit, Layout, layout_of
from wavegen.simplify.access import ACCESS
from wavegen.simplify.atomics import goes_singly

from .tma import FAR, mapped_axes

STAGED_ROWS = 16  # those of an MMA's result that one wave holds
_LANES_IN_ROW = 4  # of an MMA's result
_STEEPEST = 1 << 16  # a coordinate that grows by more in a step might wrap around to where a store is still under way


def stage_writes(graph: Graph, job: Job) -> Graph:
    return _WriteStager(graph, job).run(graph) if job.write_stages else graph


def write_over_stages(graph: Graph) -> bool:
    """Lets last writes go through the rings' memory, behind a barrier. Returns whether there are such.

    Only a leader's tiles are so wide that even two stages leave no other room.
    """
    roles = next((node for node in graph.body.nodes if node.op == "roles"), None)
    if not (roles and graph.decisions.leader):
        return False
    nodes, filled = roles.blocks[1].nodes, {node[BUFFER] for node in roles.blocks[0].walk() if node.op == "fill"}

    def writes(node: Node) -> bool:
        return node.op in ("write", "staged_write") and BUFFER in node

    def needs_stages(node: Node) -> bool:
        return node.op in ("wait", "mma_start", "mma_wait") or not filled.isdisjoint(buffers_of(node))

    first = next((place for place, node in enumerate(nodes) if any(map(writes, node.walk()))), None)
    if first is None or any(needs_stages(inner) for node in nodes[first:] for inner in node.walk()):
        return False
    nodes.insert(first, Node("barrier", [], {"ends_rings": True}, location=nodes[first].location))
    return True


def drop_regrouping(graph: Graph, job: Job) -> bool:
    """Where memory is short, since wider stores are not worth a stage. Returns whether that frees any.

    They are worth a third stage where they hold up a persistent workgroup's next tile.
    """
    if graph.decisions.persistent and job.stages == 3 and not job.schedule.stages:
        return False
    writes = [node for node in graph.walk() if node.op == "write" and BUFFER in node]
    if not writes or job.schedule.staged_writes:
        return False
    for node in writes:
        del node.attrs[BUFFER.name]
    graph.decisions.staged_writes = any(node.op == "staged_write" for node in graph.walk())
    return True


def _rows_and_columns(layout: Layout, job: Job) -> tuple[str, str] | None:
    """Of an MMA's result, or None for any other layout."""
    if len(layout.dims) != 2 or layout.owners("wave") != job.waves:
        return None
    rows, columns = sorted(layout.dims, key=layout.run)
    down, across = layout[rows], layout[columns]
    is_mma_result = (
        len(down) > 1
        and len(across) > 2
        and down[-1] == Digit(8, "lane", 4)
        and across[-2:] == (Digit(_LANES_IN_ROW, "lane", 1), Digit(2))
        and all(digit.owner == "register" and digit.size % 2 == 0 for digit in (down[-2], across[-3]))
    )
    return (rows, columns) if is_mma_result else None


def _unclamped(coordinate: Value) -> Value:
    """Without the limits that bring it into 32 bits. They only move a place that is outside the tensor."""
    while node := coordinate.made_by("cast", "min", "max"):
        inner, limit = node.inputs[0], node.inputs[-1].constant or 0
        if (
            not {"cast": inner.dtype == i64, "min": limit == FAR, "max": limit == -FAR}[node.op]
            or node.result.dtype.bytes < 4
        ):
            break
        coordinate = inner
    return coordinate


def _growth(scalar: Value, loop: Node) -> int | None:
    """By how much a scalar grows from each step of a loop to the next, if that is a constant."""
    inside = defined_in(loop)

    def sources(value: Value) -> list[Value]:
        return value.node.inputs if value in inside and value.node and value.node.op in PURE else []

    def rule(value: Value, parts: list[int | None]) -> int | None:
        if value not in inside:
            return 0
        if value is loop.blocks[0].arguments[0]:
            return loop.inputs[2].constant
        known = [part for part in parts if part is not None]
        if not (node := value.made_by(*PURE)) or len(known) < len(parts):
            return None
        if not any(known):
            return 0
        if node.op == "add" or (node.op == "cast" and value.dtype.kind == "int" and not value.dtype.is_narrow):
            return sum(known)
        if node.op == "sub":
            return known[0] - known[1]
        factors = [factor.constant for factor in node.inputs if factor.constant is not None]
        return sum(known) * factors[0] if node.op == "mul" and factors else None

    return derive(scalar, sources, rule)


class _WriteStager(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job, self.numbers = job, itertools.count()
        self.accesses: dict[str, list[Node]] = defaultdict(list)
        self.loops: list[Node] = []
        for node in graph.walk():
            if ACCESS in node:
                self.accesses[node[ACCESS].tensor].append(node)

    def on_for(self, loop: Node) -> list[Value]:
        self.loops.append(loop)
        results = self.default(loop)
        self.loops.pop()
        return results

    def _moves_on(self, write: Node, loop: Node) -> bool:
        """Whether each step writes other elements than all before it."""
        shape = write.inputs[0].tile.shape
        return any(
            (shape[axis.walk] if axis.walk else 1) <= abs(_growth(_unclamped(base), loop) or 0) <= _STEEPEST
            for axis, base in zip(write[ACCESS].axes, write.inputs[2:])
            if not base.dims
        )

    def _needs_no_order(self, write: Node) -> bool:
        """TMA keeps none, with other accesses or among its own."""
        accesses = self.accesses[write[ACCESS].tensor]
        if write.get(ATOMIC):
            return all(ATOMIC in node and not goes_singly(node) for node in accesses)
        return len(accesses) == 1 and all(self._moves_on(write, loop) for loop in self.loops)

    def _suits_tma(self, write: Node) -> bool:
        (value, *others), access = write.inputs, write[ACCESS]
        is_box = not any(other.dims for other in others) and mapped_axes(access, self.job) is not None
        can_add = value.dtype != i16 or ATOMIC not in write
        return value.dtype.bytes in (2, 4) and can_add and is_box and self._needs_no_order(write)

    def _buffer(self, write: Node, shape: dict[str, int], inner: str, stages: int) -> Buffer:
        self.decisions.staged_writes = True
        name, tile = f"{write[ACCESS].tensor}_out{next(self.numbers) or ''}", Tile.shaped(write.inputs[0].dtype, shape)
        return Buffer.swizzled(name, tile, inner, stages=self.job.waves * stages)

    def _by_tma(self, write: Node, buffer: Buffer) -> None:
        builder, (value, valid, *bases) = self.builder, self.all(write.inputs)
        # TMA clips a box at the tensor's end, but refuses to store one that starts before its beginning.
        starts = [builder.apply("ult", base, FAR) for axis, base in zip(write[ACCESS].axes, bases) if not axis.plain]

        def as_boxes() -> list[Value]:
            return builder.node("staged_write", [value, *bases], buffer=buffer, **write.attrs).results

        def from_registers() -> list[Value]:
            return builder.node("write", [value, builder.all([]), *bases], **write.attrs, apart=True).results

        builder.branch(valid, lambda: builder.branch(builder.all(starts), as_boxes, from_registers))

    def on_write(self, node: Node) -> list[Value]:
        value, access = node.inputs[0], node[ACCESS]
        layout = layout_of(value.tile)
        is_wide = access.whole_vectors and access.width * value.dtype.bytes == self.job.target.vector_bytes
        if not (is_wide and access.along and (sides := _rows_and_columns(layout, self.job))):
            return self.default(node)
        rows, columns = sides
        stretch = 8 * layout[columns][-3].size  # of neighbouring columns that a wave holds
        if self._suits_tma(node):
            block = Tile.shaped(value.dtype, {rows: STAGED_ROWS, columns: stretch})
            shape = {rows: STAGED_ROWS, columns: Buffer.swizzled("", block, columns).panel}
            self._by_tma(node, self._buffer(node, shape, access.along, self.job.write_stages))
            return []
        # The four lanes of a row fill a whole sector of memory with 32-bit pairs already.
        panel = _LANES_IN_ROW * access.width
        if value.dtype.bytes > 2 or value.dtype == boolean or access.along != columns or stretch % panel:
            return self.default(node)
        buffer = self._buffer(node, {rows: STAGED_ROWS, columns: panel}, columns, 1)
        apart = {"apart": True} if self.loops and self._needs_no_order(node) else {}
        return self.builder.node("write", self.all(node.inputs), **node.attrs, **apart, buffer=buffer).results
