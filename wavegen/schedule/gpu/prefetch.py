"""Copies that the waves which compute issue a few steps ahead: asynchronous ones, where a tensor allows them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import MutableMapping

from wavegen.ir import Node, Value, i32
from wavegen.ir.analysis import backward_slice, carried_values
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer
from wavegen.layout.coalesced import coalesced_layout
from wavegen.simplify.access import ACCESS


def _is_asynchronous(read: Node, job: Job) -> bool:
    return job.target.copy_async and read[ACCESS].whole_vectors


def takes_copies(buffer: Buffer, read: Node, job: Job) -> bool:
    """Copies do not transpose, and all lanes of a wave make one."""
    access = read[ACCESS]
    if not _is_asynchronous(read, job) or buffer.inner != access.along or buffer.panel % access.width:
        return False
    if buffer.packed == buffer.inner:  # its vectors are single bytes
        return False
    layout = coalesced_layout(buffer.shape, access.along, access.width, job.target.lanes, job.waves)
    return layout.owners("lane") == job.target.lanes


def predictable_reads(loop: Node, job: Job) -> list[Node]:
    """Those in a loop's own block whose places are known some steps ahead."""
    late, reads = set(carried_values(loop)), []
    for node in loop.blocks[0].nodes if job.stages > 1 else ():
        is_read = node.op == "read" and node[ACCESS].tensor not in job.written
        if not (is_read or node.op in PURE) or not late.isdisjoint(node.inputs):
            late.update(node.results)
        elif is_read:
            reads.append(node)
    return reads


def prefetchable_reads(loop: Node, job: Job) -> list[Node]:
    return [read for read in predictable_reads(loop, job) if _is_asynchronous(read, job) or job.schedule.stages]


class Prefetcher:
    def __init__(self, rewriter: Rewriter, loop: Node, buffers: dict[Node, Buffer], job: Job) -> None:
        self.rewriter, self.builder, self.loop, self.buffers, self.job = rewriter, rewriter.builder, loop, buffers, job
        self.asynchronous = {read for read, buffer in buffers.items() if takes_copies(buffer, read, job)}
        self.first, self.stop = rewriter.all(loop.inputs[:2])

    def start(self) -> None:
        self.builder.node("barrier")  # an earlier run of this loop may still be reading
        for ahead in range(self.job.stages - 1):
            self._issue(self.builder.add(self.first, ahead))

    def advance(self, index: Value, fenced: bool) -> Value:
        """Wait for this step's stage, and refill the last step's, which the barrier shows to be free."""
        if self.asynchronous:
            self.builder.node("copy_wait", pending=self.job.stages - 2)
        if fenced:
            self.builder.node("proxy_fence")
        self.builder.node("barrier")
        self._issue(self.builder.add(index, self.job.stages - 1))
        return self._stage(index)

    def _stage(self, index: Value) -> Value:
        return self.builder.cast(self.builder.apply("urem", self.builder.sub(index, self.first), self.job.stages), i32)

    def _issue(self, index: Value) -> None:
        self.builder.branch(self.builder.apply("lt", index, self.stop), lambda: self._copy(index))
        if self.asynchronous:
            self.builder.node("copy_commit")

    def _copy(self, index: Value) -> None:
        body, builder = self.loop.blocks[0], self.builder
        images: MutableMapping[Value, Value] = ChainMap({body.arguments[0]: index}, self.rewriter.images)
        addresses = (value for read in self.buffers for value in read.inputs)
        needed = set(backward_slice(addresses, set(body.nodes).__contains__))
        for node in body.nodes:
            builder.location = node.location
            plain = node in self.buffers and node not in self.asynchronous
            if plain or needed.intersection(node.results):
                inputs = [images[value] for value in node.inputs]
                images[node.result] = builder.emit(node.op, inputs, node.result.type, **node.attrs)
            if plain:
                builder.node("store", [images[node.result], self._stage(index)], buffer=self.buffers[node])
            elif node in self.buffers:
                access, shape = node[ACCESS], self.buffers[node].shape
                assert access.along
                layout = coalesced_layout(shape, access.along, access.width, self.job.target.lanes, self.job.waves)
                inputs = [self._stage(index), *(images[value] for value in node.inputs)]
                builder.node("copy", inputs, access=access, buffer=self.buffers[node], layout=layout)
