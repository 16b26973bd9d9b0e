"""Brings each MMA's operands to where its instruction wants them.

An operand that is read straight from a tensor goes to shared memory by the best means that can take it: TMA into a
ring, asynchronous copies a few steps ahead, or a plain read and store. A computed left operand stays in registers,
unless it is transposed. An auxiliary read may use the first two means, and is then loaded from its stage in each layout
that is wanted.

`operands.py` makes those choices, and this pass builds the rings, copies and stores.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wavegen.ir import Block, Graph, Node, Tile, Value, boolean, i32
from wavegen.ir.attributes import DIM
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import Buffer, Ring
from wavegen.schedule.fma import contract_on_gpu
from wavegen.simplify.access import ACCESS

from .gathers import copy_gathers
from .operands import Operands, must_lie_along_depth, operands_of
from .prefetch import Prefetcher, prefetchable_reads, takes_copies
from .transposed import order_around_transposed


def stage_operands(graph: Graph, job: Job) -> Graph:
    return copy_gathers(_Stager(graph, job).run(graph), job)


@dataclass
class _RingGroup:
    """Reads that share a ring, and the places in their block of the first and the last node that uses one."""

    reads: list[Value]
    first: int
    last: int


def _scalars_first(nodes: list[Node]) -> list[Node]:
    """So that the places of a step's later tiles are known at its first."""
    early: list[Node] = []
    late: list[Node] = []
    unknown: set[Value] = set()
    for node in nodes:
        if node.op in PURE and not any(value.dims for value in node.results) and unknown.isdisjoint(node.inputs):
            early.append(node)
        else:
            late.append(node)
            unknown.update(node.results)
    return early + late


class _Stager(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job = job
        self.operands = Operands(graph, job)
        order_around_transposed(graph, self.operands.transposed, job)
        if any(node in self.operands.leading for node in self.operands.plans):
            self.decisions.leader = True
        self.buffers: dict[Value, Buffer] = {}
        self.numbers = itertools.count()
        self.stages: dict[Value, Value] = {}
        self.transposed: dict[Value, tuple[Value, Buffer]] = {}
        self.prefetched: set[Value] = set()
        self.loop_depth = 0
        self.ring_count = 0

    def _numbered(self, buffer: Buffer, stages: int = 1) -> Buffer:
        return replace(buffer, name=f"{buffer.name}{next(self.numbers)}", stages=stages)

    def _buffer(self, value: Value, stages: int = 1) -> Buffer:
        readers = self.operands.readers.get(value, [])
        self.buffers[value] = self._numbered(self.operands.arrangement(value, readers), stages)
        return self.buffers[value]

    def _staged_for(self, value: Value, node: Node) -> tuple[Value, Buffer]:
        """An MMA's operand as a stage of a buffer: of its own, if an earlier MMA needs the operand the other way."""
        buffer = self.operands.arrangement(value, [node])
        if buffer.inner == self.buffers[value].inner or not (
            must_lie_along_depth(value) and self.operands.plans[node].atom.reads_shared and buffer.swizzle
        ):
            return self.stages[value], self.buffers[value]
        return self._stored_anew(value, buffer)

    def _stored_anew(self, value: Value, buffer: Buffer) -> tuple[Value, Buffer]:
        stage, buffer = self.builder.constant(0), self._numbered(buffer)
        self.builder.node("store", [self[value], stage], buffer=buffer)
        self.builder.node("proxy_fence")
        return stage, buffer

    def _store(self, values: Sequence[Value]) -> None:
        for value in values:
            if value in self.operands.readers and value not in self.operands.by_tma and value not in self.prefetched:
                self.stages[value] = self.builder.constant(0)
                self.builder.node("store", [self[value], self.stages[value]], buffer=self._buffer(value))
                if self.operands.is_read_in_place(value):
                    self.builder.node("proxy_fence")

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.bind(block.arguments, arguments)
        self._store(block.arguments)
        opening: dict[int, list[tuple[int, _RingGroup]]] = defaultdict(list)
        closing: dict[int, dict[int, Ring]] = defaultdict(dict)
        together = self._takes_one_ring(block)
        nodes = _scalars_first(block.nodes) if together else block.nodes
        for number, group in enumerate(self._ring_groups(nodes, together)):
            opening[group.first].append((number, group))
        for place, node in enumerate(nodes):
            for number, group in opening.get(place, ()):
                closing[group.last][number] = self._open_ring(group.reads)
            self.visit(node)
            self._store(node.results)
            for _, ring in sorted(closing[place].items()) if place in closing else ():
                self.builder.node("release", [self.builder.constant(True, boolean)], ring=ring)
        return self.all(block.results)

    def _takes_one_ring(self, block: Block) -> bool:
        """Whether a step only unpacks, multiplies and scales. Such a step is short, and each ring would add a wait."""
        mmas = [node for node in block.nodes if node.op == "mma"]
        reads = (node.result for node in block.nodes if node.op == "read")
        auxiliaries = [read for read in reads if read in self.operands.auxiliaries and read in self.operands.by_tma]
        if not (self.loop_depth and mmas and auxiliaries) or self.job.auxiliary_stages:
            return False
        factors = {factor for mma in mmas for factor in mma.inputs[:2]}  # and all that they are computed from
        for node in reversed(block.nodes):
            if not factors.isdisjoint(node.results):
                factors.update(node.uses())
        is_one_product = len({mma.result.dims for mma in mmas}) == 1 and factors.isdisjoint(mma.result for mma in mmas)
        return is_one_product and all(read in factors or len(read.dims) == 1 for read in auxiliaries)

    def _ring_groups(self, nodes: list[Node], together: bool) -> list[_RingGroup]:
        """Reads that are first and last used at the same MMAs, or between the same two, share a ring."""
        reads = [node for node in nodes if node.op == "read" and node.result in self.operands.by_tma]
        if not reads:
            return []
        places = {inner: place for place, node in enumerate(nodes) for inner in node.walk()}
        multiplying = {place for node, place in places.items() if node.op == "mma" and not together}
        phases, phase = [], 0
        for place in range(len(nodes)):
            phases.append(phase + (place in multiplying))
            phase += 2 * (place in multiplying)
        groups: list[_RingGroup] = []
        by_phases: dict[tuple[int, int], list[_RingGroup]] = defaultdict(list)
        for read in reads:
            users = [places[node] for node in self.operands.readers.get(read.result, ())]
            users += [places[read]] * (read.result in self.operands.loaded)
            first, last = min(users), max(users)
            # All of a ring's tiles are asked for at its first use, so their coordinates must be known by then.
            known = max((places.get(value.node, -1) for value in read.inputs if value.node), default=-1)
            alike = by_phases[phases[first], phases[last]]
            if group := next((group for group in alike if known < group.first), None):
                group.reads.append(read.result)
                group.first, group.last = min(group.first, first), max(group.last, last)
            else:
                alike.append(group := _RingGroup([read.result], first, last))
                groups.append(group)
        return groups

    def on_read(self, node: Node) -> Value | list[Value]:
        if node.result not in self.operands.loaded or node.result not in self.stages:
            return self.default(node)
        return self.builder.emit("load", [self.stages[node.result]], node.result.type, buffer=self.buffers[node.result])

    def _fills(self, read: Value, buffer: Buffer) -> Iterator[tuple[Node, list[Value], dict[str, Any]]]:
        """The read's node, and the coordinates and attributes of a fill: one for the tile, or one for each run."""
        assert read.node is not None
        if (boxes := self.operands.boxes.get(read)) is None:
            yield read.node, self.all(read.node.inputs), {"buffer": buffer, "access": read.node[ACCESS]}
            return
        for row in range(0, buffer.rows, length := boxes.run.length):
            part = {"row": row, "rows": length} if length < buffer.rows else {}
            yield read.node, boxes.corner(self, row), {"buffer": buffer, "access": boxes.access, **part}

    def _open_ring(self, reads: list[Value]) -> Ring:
        builder = self.builder
        stages = self.job.stages if self.loop_depth else self.job.outer_stages
        auxiliary = all(read in self.operands.auxiliaries and len(read.dims) > 1 for read in reads)
        if self.job.auxiliary_stages and auxiliary:
            stages = self.job.auxiliary_stages
        ring = Ring(f"ring{self.ring_count}", stages)
        self.ring_count += 1
        # Places come first, so that what they read is on its way while the producer waits for a stage.
        fills = [fill for read in reads for fill in self._fills(read, self._buffer(read, stages))]
        fills.sort(key=lambda fill: any(value.dims for value in fill[1]))  # boxes need not wait for gathered rows
        limits = {
            self.buffers[read]: self.operands.boxes[read].valid_rows(self, self.buffers[read].rows)
            for read in reads
            if read in self.operands.boxes and self.operands.boxes[read].bounds
        }
        whole = [builder.apply("eq", builder.sub(stop, first), buffer.rows) for buffer, (first, stop) in limits.items()]
        edge = [builder.negate(builder.all(whole))] if limits else []
        free = builder.emit("acquire", edge, Tile(i32), ring=ring)
        for read, corner, attrs in fills:
            builder.location = read.location
            builder.node("fill", [free, *corner], ring=ring, **attrs, shared_by=1)
        if limits:
            builder.node("clear", [free, *edge, *itertools.chain(*limits.values())], ring=ring, buffers=tuple(limits))
        self.stages.update(dict.fromkeys(reads, builder.emit("wait", [], Tile(i32), ring=ring)))
        return ring

    def _joins_copies(self, read: Node) -> bool:
        if read.result not in self.operands.auxiliaries:
            return False
        if (buffer := self.operands.arrangement(read.result, [])).packed and not takes_copies(buffer, read, self.job):
            return False  # no store packs bits
        return len(read.result.dims) == 2

    def on_for(self, node: Node) -> list[Value]:
        early = [read for read in prefetchable_reads(node, self.job) if read.result not in self.operands.by_tma]
        reads = [read for read in early if self.operands.is_read_for_plans(read.result)]
        reads += filter(self._joins_copies, early)
        self.prefetched.update(read.result for read in reads)
        prefetcher = Prefetcher(
            self, node, {read: self._buffer(read.result, self.job.stages) for read in reads}, self.job
        )
        fenced = any(self.operands.is_read_in_place(read.result) for read in reads)

        def step(index: Value, *carried: Value) -> list[Value]:
            if reads:
                self.stages.update(dict.fromkeys((read.result for read in reads), prefetcher.advance(index, fenced)))
            return self.inline(node.blocks[0], [index, *carried])

        if reads:
            prefetcher.start()
        start, stop, stride, *initial = self.all(node.inputs)
        self.loop_depth += 1
        results = self.builder.loop(start, stop, stride, initial, step, **node.attrs)
        self.loop_depth -= 1
        return results

    def on_mma(self, node: Node) -> Value:
        builder, accumulator = self.builder, self.all(node.inputs[2:])
        if plan := self.operands.plans.get(node):
            left, *others = operands_of(node, plan)
            first = self._staged_for(left, node) if left.made_by("read") else (self[left], None)
            if node in self.operands.transposed:
                if left not in self.transposed:
                    self.transposed[left] = self._stored_anew(left, self.operands.arrangement(left, [node]))
                first = self.transposed[left]
            stages, buffers = zip(first, *(self._staged_for(value, node) for value in others))
            if plan.metadata and not accumulator:
                accumulator = [builder.constant(0, node.result.type)]
            inputs = [*stages[:2], *accumulator, *stages[2:]]
            return builder.emit("mma_chain", inputs, node.result.type, plan=plan, buffers=buffers)

        operands = [(self.stages[factor], self.buffers[factor]) for factor in node.inputs[:2]]
        total = accumulator[0] if accumulator else builder.constant(0, node.result.type)
        return contract_on_gpu(builder, operands, node[DIM], total, self.operands.fma_plans.get(node))
