"""Rows that lie anywhere are no box for TMA, so the producer's lanes copy them into the ring, 16 bytes each.

The producer works out the rows' places for itself, in the layout of its copies.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.opcodes import POINTWISE
from wavegen.ir.rewrite import Rewriter, has_effect, remove_dead_code
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER, RING, Buffer, Ring, buffers_of
from wavegen.layout.coalesced import coalesced_layout
from wavegen.simplify.access import ACCESS

from .prefetch import takes_copies
from .pressure import producer_waves


def sources_of(coordinates: Iterable[Value]) -> list[Value]:
    """The tiles that coordinates are computed from, and the scalars that those take."""
    return list(backward_slice(coordinates, lambda node: any(value.dims for value in node.results)))


def find_gathers(graph: Graph, buffers: Mapping[Value, Buffer], job: Job) -> Iterator[Value]:
    """Those of some reads that a producer should copy, if it knows the scalars that their rows' places follow from."""
    for block in (node.blocks[0] for node in graph.walk() if node.op == "for" and job.target.tma):
        inside = set(block.nodes)
        for read in (node for node in block.nodes if node.op == "read" and node.result in buffers):
            buffer, tiles = buffers[read.result], [value for value in sources_of(read.inputs) if value.dims]
            if not (tiles and takes_copies(buffer, read, job)) or buffer.packed:
                continue
            # A single wave keeps up if the rows stay the same, but not if it has to look them up in each step.
            keeps_up = producer_waves(job) > 1 or inside.isdisjoint(value.node for value in tiles)
            if keeps_up and all(len(value.dims) == 1 and _can_be_repeated(value, job) for value in tiles):
                yield read.result


def _can_be_repeated(value: Value, job: Job) -> bool:
    if read := value.made_by("read"):
        return read[ACCESS].tensor not in job.written
    return value.made_by(*POINTWISE, "rename") is not None


def copy_gathers(graph: Graph, job: Job) -> Graph:
    """Each `fill` whose coordinates are tiles becomes a `copy`."""
    gathers = [node for node in graph.walk() if node.op == "fill" and any(value.dims for value in node.inputs)]
    return _without_unread_stages(_Copier(graph, gathers, job).run(graph)) if gathers else graph


def _without_unread_stages(graph: Graph) -> Graph:
    """Positions that served only the copies need not reach the consumers."""
    read = {buffer for node in graph.walk() if RING not in node for buffer in buffers_of(node)}
    rings = {node[RING] for node in graph.walk() if RING in node and node.get(BUFFER) in read}

    def is_needed(node: Node) -> bool:
        if RING not in node:
            return has_effect(node)
        return node[BUFFER] in read if BUFFER in node else node[RING] in rings

    remove_dead_code(graph.body, is_needed)
    return graph


class _Copier(Rewriter):
    def __init__(self, graph: Graph, gathers: list[Node], job: Job) -> None:
        super().__init__()
        self.job, self.gathers = job, set(gathers)
        self.fills = {node[BUFFER]: node for node in graph.walk() if node.op == "fill"}
        self.sources = {value.node for value in sources_of(v for node in gathers for v in node.inputs) if value.dims}
        self.for_producer: dict[Value, Value] = {}
        self.copying: dict[Ring, Value] = {}  # the stage of each ring whose copies have yet to arrive

    def _as_producer_has(self, values: Iterable[Value]) -> list[Value]:
        return [self.for_producer.get(value) or self[value] for value in values]

    def visit(self, node: Node) -> None:
        super().visit(node)
        if node not in self.sources:
            return
        op, inputs, attrs = node.op, node.inputs, node.attrs
        if op == "load":  # only consumers wait for a stage, so the producer reads the tensor
            fill = self.fills[node[BUFFER]]
            op, inputs, attrs = "read", fill.inputs[1:], {"access": fill[ACCESS]}
        self.for_producer[node.result] = self.builder.emit(op, self._as_producer_has(inputs), node.result.type, **attrs)

    def on_fill(self, node: Node) -> list[Value]:
        if node not in self.gathers:
            return self.default(node)
        access, buffer, ring, job = node[ACCESS], node[BUFFER], node[RING], self.job
        assert access.along
        layout = coalesced_layout(buffer.shape, access.along, access.width, job.target.lanes, producer_waves(job))
        self.copying[ring] = self[node.inputs[0]]
        inputs = self._as_producer_has(node.inputs)
        return self.builder.node("copy", inputs, ring=ring, access=access, buffer=buffer, layout=layout).results

    def on_wait(self, node: Node) -> list[Value]:
        if stage := self.copying.pop(node[RING], None):
            self.builder.node("copy_arrive", [stage], ring=node[RING])
        return self.default(node)
