"""A persistent workgroup writes a tile's result during the first steps of its next tile, one block in each.

Regrouped rows leave through the lanes, at half a sector a cycle, and the tensor cores would stand still meanwhile. The
result waits in the registers that a loop of MMAs leaves free.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import defined_in
from wavegen.ir.attributes import IN_FLIGHT, OVER
from wavegen.ir.builder import Operand
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER
from wavegen.layout.layout import layout_of
from wavegen.simplify.access import ACCESS

from .pressure import spilled


def write_late(graph: Graph, job: Job) -> Graph:
    for tiles in (node for node in graph.walk() if node.op == "for" and OVER in node and not node.results):
        steps = [node for node in tiles.blocks[0].nodes if node.op == "for" and _only_multiplies(node)]
        writes = [node for node in tiles.blocks[0].nodes if node.op == "write" and BUFFER in node]
        if len(steps) == len(writes) == 1 and _stands_alone(writes[0], graph, job):
            late = _Delayer(tiles, steps[0], writes[0], job).run(graph)
            return graph if spilled(late, job) else late
    return graph


def _only_multiplies(loop: Node) -> bool:
    """Whether its MMAs run on from one step into the next, while the waves have nothing to do."""
    starts = [node for node in loop.blocks[0].nodes if node.op == "mma_start"]
    return bool(starts) and all(IN_FLIGHT in node for node in starts) and loop.inputs[2].constant == 1


def _stands_alone(write: Node, graph: Graph, job: Job) -> bool:
    """Whether nothing else in the kernel can tell when it happens."""
    accesses = (node for node in graph.walk() if ACCESS in node and node is not write)
    return job.storage(write[ACCESS].tensor) not in {job.storage(node[ACCESS].tensor) for node in accesses}


class _Delayer(Rewriter):
    def __init__(self, tiles: Node, steps: Node, write: Node, job: Job) -> None:
        super().__init__()
        self.tiles, self.steps, self.write = tiles, steps, write
        self.blocks = (
            layout_of(write.inputs[0].tile).registers * job.target.lanes // write[BUFFER].rows // write[BUFFER].panel
        )
        self.kept = [value for value in dict.fromkeys(write.inputs) if value in defined_in(tiles)]
        self.held: dict[Value, Value] = {}  # the last tile's
        self.is_due = self.builder.all([])

    def _write_blocks(self, first: Operand, stop: Operand) -> None:
        builder, write = self.builder, self.write
        inputs = [self.held.get(value) or self[value] for value in write.inputs]

        def write_block(number: int) -> None:
            builder.location = write.location
            builder.node("write", inputs, **write.attrs | {"apart": True, "number": number})

        def write_each() -> None:
            for number in range(self.blocks):
                is_in = builder.all([builder.apply("le", first, number), builder.apply("lt", number, stop)])
                builder.branch(is_in, partial(write_block, number))

        builder.branch(builder.all([self.is_due, builder.apply("lt", first, self.blocks)]), write_each)

    def on_write(self, node: Node) -> list[Value]:
        return [] if node is self.write else self.default(node)

    def on_for(self, loop: Node) -> list[Value]:
        if loop is self.tiles:
            return self._run_tiles()
        return self._run_steps() if loop is self.steps else self.default(loop)

    def _run_tiles(self) -> list[Value]:
        builder, (start, stop, stride) = self.builder, self.all(self.tiles.inputs)

        def hold(values: Sequence[Value], end: Value) -> None:
            self.held, self.is_due = dict(zip(self.kept, values)), builder.apply("lt", start, end)

        def run_tile(index: Value, *held: Value) -> list[Value]:
            hold(held, index)
            self.inline(self.tiles.blocks[0], [index])
            return self.all(self.kept)

        nothing = [builder.constant(0, value.type) for value in self.kept]
        hold(builder.loop(start, stop, stride, nothing, run_tile, **self.tiles.attrs), stop)
        self._write_blocks(builder.constant(0), self.blocks)
        return []

    def _run_steps(self) -> list[Value]:
        builder, (start, stop, stride, *initial) = self.builder, self.all(self.steps.inputs)

        def run_step(index: Value, *carried: Value) -> list[Value]:
            results, done = self.inline(self.steps.blocks[0], [index, *carried]), builder.sub(index, start)
            self._write_blocks(done, builder.add(done, 1))
            return results

        results = builder.loop(start, stop, stride, initial, run_step, **self.steps.attrs)
        self._write_blocks(builder.sub(stop, start), self.blocks)
        return results
