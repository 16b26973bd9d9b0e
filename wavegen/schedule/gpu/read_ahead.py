"""The reads of a loop that no stage holds are made one step ahead, and the loop carries them in registers.

That serves what TMA and asynchronous copies cannot take, such as a column of scales, and loops with no MMA at all.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence

from wavegen.ir import Graph, Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import OVER
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import layout_of
from wavegen.layout.mma_plan import PLAN
from wavegen.simplify.access import ACCESS

from .prefetch import predictable_reads
from .pressure import REGISTERS_FOR_SCALARS, register_budget, register_pressure

_MOST_REGISTERS = 32  # a thread's; eight 16-byte loads in flight, and more would only crowd out other workgroups
_LONGEST_CHAIN = 2  # a read, and the one that gives its position, which so runs two steps ahead
# Operands' fragments and their addresses take the rest, which `register_pressure` leaves out. With more, ptxas spills.
_SHARE_BESIDE_FRAGMENTS = 5 / 8


def read_ahead(graph: Graph, job: Job) -> Graph:
    if job.target.serial or not any(predictable_reads(loop, job) for loop in _loops(graph)):
        return graph
    spare = min(_registers_for_tiles(graph, job) - register_pressure(graph), _MOST_REGISTERS)
    for _ in range(_LONGEST_CHAIN):
        users, cached = graph.users(), _read_by_producer(graph)
        chosen = {loop: reads for loop in _loops(graph) if (reads := _choose(loop, users, cached, spare, job))}
        if not chosen:
            break
        spare -= max(sum(map(_registers, reads)) for reads in chosen.values())
        graph = _Reader(chosen).run(graph)
    return graph


def _registers_for_tiles(graph: Graph, job: Job) -> int:
    budget = register_budget(graph, job)
    loads_fragments = any(PLAN in node and not node[PLAN].atom.reads_shared for node in graph.walk())
    return int(budget * _SHARE_BESIDE_FRAGMENTS) if loads_fragments else budget - REGISTERS_FOR_SCALARS


def _loops(graph: Graph) -> Iterator[Node]:
    """Those of the waves that compute. A producer runs ahead as it is."""
    roles = next((node for node in graph.body.nodes if node.op == "roles"), None)
    return (node for node in (roles.blocks[1] if roles else graph).walk() if node.op == "for" and OVER not in node)


def _read_by_producer(graph: Graph) -> set[str]:
    """The tables whose entries a producer has brought into the cache, some steps before the consumers want them."""
    producers = (node.blocks[0] for node in graph.body.nodes if node.op == "roles")
    return {node[ACCESS].tensor for block in producers for node in block.walk() if node.op == "read"}


def _registers(read: Node) -> int:
    """Each access fills whole registers."""
    access, layout = read[ACCESS], layout_of(read.result.tile)
    length = math.gcd(layout.run(access.along), access.width) if access.along in layout.dims else 1
    return layout.registers // length * -(-length * read.result.dtype.bytes // 4)


def _choose(loop: Node, users: dict[Value, list[Node]], cached: set[str], spare: int, job: Job) -> list[Node]:
    """The smallest reads that fit, of those that the step itself uses and that give no other its position."""
    reads = [read for read in predictable_reads(loop, job) if users[read.result] != [loop]]
    reads = [read for read in reads if read[ACCESS].tensor not in cached]
    inside = set(loop.blocks[0].nodes).__contains__
    positions = set(backward_slice((value for read in reads for value in read.inputs), inside))
    chosen = []
    for read in sorted(reads, key=_registers):
        if read.result not in positions and _registers(read) <= spare:
            chosen.append(read)
            spare -= _registers(read)
    return chosen


class _Reader(Rewriter):
    def __init__(self, chosen: dict[Node, list[Node]]) -> None:
        super().__init__()
        self.chosen = chosen

    def _reads_at(self, loop: Node, reads: Sequence[Node], index: Value) -> list[Value]:
        body, builder = loop.blocks[0], self.builder
        images: MutableMapping[Value, Value] = ChainMap({body.arguments[0]: index}, self.images)
        needed = set(backward_slice((read.result for read in reads), set(body.nodes).__contains__))
        for node in (node for node in body.nodes if needed.intersection(node.results)):
            builder.location = node.location
            inputs = [images[value] for value in node.inputs]
            images[node.result] = builder.emit(node.op, inputs, node.result.type, **node.attrs)
        return [images[read.result] for read in reads]

    def on_for(self, loop: Node) -> list[Value]:
        if loop not in self.chosen:
            return self.default(loop)
        builder, body, reads, count = self.builder, loop.blocks[0], self.chosen[loop], len(loop.results)
        start, stop, stride, *initial = self.all(loop.inputs)
        leading = min(reads, key=body.nodes.index)

        def step(index: Value, *carried: Value) -> list[Value]:
            self.bind([*body.arguments, *(read.result for read in reads)], [index, *carried])
            for node in body.nodes:
                if node is leading:  # the last step reads its own again, since only steps that run have valid positions
                    following = builder.add(index, stride)
                    following = builder.select(builder.apply("lt", following, stop), following, index)
                    ahead = self._reads_at(loop, reads, following)
                if node not in reads:
                    self.visit(node)
            return [*self.all(body.results), *ahead]

        first = builder.branch(
            builder.apply("lt", start, stop),
            lambda: self._reads_at(loop, reads, start),
            lambda: [builder.constant(0, read.result.type) for read in reads],
        )
        builder.location = loop.location
        return builder.loop(start, stop, stride, [*initial, *first], step, **loop.attrs)[:count]
