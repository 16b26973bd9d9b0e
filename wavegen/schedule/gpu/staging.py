"""Brings each MMA's operands to where its instruction wants them.

An operand that is read straight from a tensor goes to shared memory by the best means that can take it: TMA into a
ring, asynchronous copies a few steps ahead, or a plain read and store. A computed left operand stays in registers.
Any other read in a loop with MMAs is *auxiliary*: a bias, a mask, or what an operand is computed from. It may use the
first two means, and is then loaded from its stage in each layout that is wanted.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wavegen.ir import Block, Graph, Node, Tile, Value, boolean, i32
from wavegen.ir.attributes import DIM
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.buffer import TALLEST_BOX, Buffer, Ring
from wavegen.layout.fma_plan import FmaPlan, has_register_tile, plan_fmas
from wavegen.layout.mma_plan import MmaPlan, is_matrix_product, orient, plan_mma, unrenamed
from wavegen.schedule.fma import contract_on_gpu
from wavegen.simplify.access import ACCESS
from wavegen.simplify.packed import is_packed, packed_dim

from .gathers import copy_gathers, find_gathers
from .leader import leading_products
from .prefetch import Prefetcher, prefetchable_reads, takes_copies
from .runs import Boxes, find_boxes
from .tma import find_tma_reads


def stage_operands(graph: Graph, job: Job) -> Graph:
    return copy_gathers(_Stager(graph, job).run(graph), job)


def _factors(node: Node, plan: MmaPlan) -> list[Value]:
    """The left one, the right one, and the metadata if there is any."""
    a, b = node.inputs[:2]
    if sparse := a.made_by("decompress"):
        return [sparse.inputs[0], b, sparse.inputs[1]]
    return [a, b] if plan.rows in a.dims else [b, a]


def _operands(node: Node, plan: MmaPlan) -> list[Value]:
    factors = _factors(node, plan)
    return factors if plan.metadata else [unrenamed(factor, plan.atom)[0] for factor in factors]


def _depth(value: Value, plan: MmaPlan) -> str:
    """Any dim will do for a read under other names, since it may lie either way."""
    return min(value.dims, key=(plan.rows, plan.columns).__contains__)


def _count_uses(value: Value, users: dict[Value, list[Node]]) -> int:
    """Under its own names and others."""
    return sum(len(users[user.result]) if user.op == "rename" else 1 for user in users[value])


def _must_lie_along_depth(value: Value) -> bool:
    """Matrix instructions and their loads transpose only 16-bit operands."""
    return value.dtype.bytes != 2


def _own_nodes(block: Block) -> Iterator[Node]:
    """Those of a block and of its branches, but not of its loops."""
    for node in block.nodes:
        yield node
        for child in node.blocks if node.op == "if" else ():
            yield from _own_nodes(child)


def _loops(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.walk() if node.op == "for")


@dataclass
class _RingGroup:
    """Reads that share a ring, and the places in their block of the first and the last node that uses one."""

    reads: list[Value]
    first: int
    last: int


class _Stager(Rewriter):
    def __init__(self, graph: Graph, job: Job) -> None:
        super().__init__()
        self.job = job
        self.leading = leading_products(graph, job)
        self.plans: dict[Node, MmaPlan] = {}
        self.fma_plans: dict[Node, FmaPlan] = {}
        self.readers: dict[Value, list[Node]] = defaultdict(list)  # of each value that goes to shared memory
        for node in graph.walk():
            if node.op == "mma":
                self._plan(node)
        self.auxiliaries = set(self._find_auxiliaries(graph))
        operands = [value for value in self.readers if self._fits_boxes(value)]
        self.boxes = {value: boxes for value in operands if (boxes := self._find_boxes(value))}
        candidates = [*operands, *self.auxiliaries]
        self.by_tma = find_tma_reads(graph, candidates, self.boxes, self._find_gathers(graph, candidates), job)
        repeated = {node.result for loop in _loops(graph) for node in loop.walk() if node.op == "read"}
        # Vectors are not worth a producer by themselves, and tiles may as well join the copies of operands.
        has_tiles = any(len(value.dims) > 1 for value in self.by_tma) and repeated.isdisjoint(self.readers)
        if self.by_tma <= self.auxiliaries and not has_tiles:
            self.by_tma = set()
        users = graph.users()
        shared = {each for each in repeated & self.readers.keys() if _count_uses(each, users) > len(self.readers[each])}
        self.loaded = self.auxiliaries | shared  # from their stages, for users other than MMAs
        self.buffers: dict[Value, Buffer] = {}
        self.numbers = itertools.count()
        self.stages: dict[Value, Value] = {}
        self.prefetched: set[Value] = set()
        self.loop_depth = 0
        self.ring_count = 0

    def _plan(self, node: Node) -> None:
        job, staged = self.job, node.inputs[:2]
        if is_matrix_product(node, job.target):
            orientation = orient(node, job.traced, job.tensors, job.extents, job.target)
            if node in self.leading:
                self.decisions.leader = True
            waves = orientation.atoms[0].waves if node in self.leading else job.waves
            plan = plan_mma(orientation, job.extents, waves, job.target, job.traced.grid)
            if not plan.metadata:
                plan = replace(plan, aliases=tuple(unrenamed(each, plan.atom)[1] for each in _factors(node, plan)))
            self.plans[node] = plan
            left, *others = _operands(node, plan)
            staged = [left, *others] if left.made_by("read") else others
        elif has_register_tile(node, job.extents):
            self.fma_plans[node] = plan_fmas(node, job)
        for value in staged:
            self.readers[value].append(node)

    def _find_auxiliaries(self, graph: Graph) -> Iterator[Value]:
        """Outside loops only vectors are staged: a whole tile there would take the stages' room, for one use."""
        for block in (graph.body, *(loop.blocks[0] for loop in _loops(graph))):
            results = {node.result.tile for node in block.walk() if node in self.plans}
            for read in _own_nodes(block):
                if read.op == "read" and read.result not in self.readers and read[ACCESS].along:
                    tile = read.result.tile
                    if block is graph.body:
                        wanted = len(tile.dims) == 1 and any(result.covers(tile) for result in results)
                    else:
                        wanted = len(tile.dims) <= 2 and bool(results)
                    if wanted and max(tile.extents) <= TALLEST_BOX and self._has_whole_rows(read):
                        yield read.result

    def _has_whole_rows(self, read: Node) -> bool:
        """Whether a tile is rows of whole vectors."""
        access = read[ACCESS]
        assert access.along
        if not is_packed(access, self.job):
            return Buffer.swizzled("", read.result.tile, access.along).box_rows() > 0
        packed = packed_dim(read, self.job)
        return packed is not None and Buffer.of_bits("", read.result.tile, access.along, packed).box_rows() > 0

    def _is_read_for_plans(self, value: Value) -> bool:
        planned = all(node in self.plans or node in self.fma_plans for node in self.readers[value])
        return planned and value.made_by("read") is not None

    def _fits_boxes(self, value: Value) -> bool:
        if not (self._is_read_for_plans(value) and value.node):
            return False
        buffer = self._arrangement(value, self.readers[value])
        return buffer.inner == value.node[ACCESS].along and buffer.box_rows() > 0

    def _find_boxes(self, value: Value) -> Boxes | None:
        assert value.node is not None
        return find_boxes(value.node, self._arrangement(value, self.readers[value]), self.job)

    def _find_gathers(self, graph: Graph, reads: list[Value]) -> set[Value]:
        """Only wgmma leaves the waves nothing to do but wait. Beside other MMAs, they may as well copy."""
        if not any(plan.atom.asynchronous for plan in self.plans.values()):
            return set()
        scattered = (read for read in reads if read not in self.boxes)
        buffers = {read: self._arrangement(read, self.readers.get(read, [])) for read in scattered}
        return set(find_gathers(graph, buffers, self.job))

    def _arrangement(self, value: Value, readers: list[Node]) -> Buffer:
        read, plans = value.made_by("read"), [self.plans[node] for node in readers if node in self.plans]
        name, along = (read[ACCESS].tensor, read[ACCESS].along) if read else ("operand", None)
        if read and along and value in self.auxiliaries:
            if packed := packed_dim(read, self.job):
                return Buffer.of_bits(name, value.tile, along, packed)
            return Buffer.swizzled(name, value.tile, along)
        if not plans and (fmas := self.fma_plans.get(readers[0])):
            return fmas.buffer(name, value.tile, fmas.inners[readers[0].inputs.index(value)])
        if not plans:
            depth = readers[0][DIM]
            return Buffer.holding(name, value.tile, next((dim for dim in value.dims if dim != depth), depth))
        if value.dtype == i32:  # metadata, which has too few rows for a swizzle
            inner = along or plans[0].rows
            extent = value.tile.shape[inner]
            panel = extent if extent <= TALLEST_BOX else math.gcd(extent, TALLEST_BOX)
            return Buffer.holding(name, value.tile, inner, panel)
        inner = _depth(value, plans[0]) if _must_lie_along_depth(value) or not along else along
        # An instruction that reads a transposed operand must start at the edge of a panel.
        across = (plan for plan in plans if plan.columns == plan.name_of(inner, "right") and plan.atom.reads_shared)
        granule = math.gcd(*(plan.width for plan in across))
        return Buffer.swizzled(name, value.tile, inner, granule)

    def _numbered(self, buffer: Buffer, stages: int = 1) -> Buffer:
        return replace(buffer, name=f"{buffer.name}{next(self.numbers)}", stages=stages)

    def _buffer(self, value: Value, stages: int = 1) -> Buffer:
        self.buffers[value] = self._numbered(self._arrangement(value, self.readers.get(value, [])), stages)
        return self.buffers[value]

    def _staged_for(self, value: Value, node: Node) -> tuple[Value, Buffer]:
        """An MMA's operand as a stage of a buffer: of its own, if an earlier MMA needs the operand the other way."""
        buffer = self._arrangement(value, [node])
        if buffer.inner == self.buffers[value].inner or not (
            _must_lie_along_depth(value) and self.plans[node].atom.reads_shared and buffer.swizzle
        ):
            return self.stages[value], self.buffers[value]
        stage, buffer = self.builder.constant(0), self._numbered(buffer)
        self.builder.node("store", [self[value], stage], buffer=buffer)
        self.builder.node("proxy_fence")
        return stage, buffer

    def _store(self, values: Sequence[Value]) -> None:
        for value in values:
            if value in self.readers and value not in self.by_tma and value not in self.prefetched:
                self.stages[value] = self.builder.constant(0)
                self.builder.node("store", [self[value], self.stages[value]], buffer=self._buffer(value))
                if any(self.plans[node].atom.reads_shared for node in self.readers[value] if node in self.plans):
                    self.builder.node("proxy_fence")

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        self.bind(block.arguments, arguments)
        self._store(block.arguments)
        opening: dict[int, list[tuple[int, _RingGroup]]] = defaultdict(list)
        closing: dict[int, dict[int, Ring]] = defaultdict(dict)
        for number, group in enumerate(self._ring_groups(block)):
            opening[group.first].append((number, group))
        for place, node in enumerate(block.nodes):
            for number, group in opening.get(place, ()):
                closing[group.last][number] = self._open_ring(group.reads)
            self.visit(node)
            self._store(node.results)
            for _, ring in sorted(closing[place].items()) if place in closing else ():
                self.builder.node("release", [self.builder.constant(True, boolean)], ring=ring)
        return self.all(block.results)

    def _ring_groups(self, block: Block) -> list[_RingGroup]:
        """Reads that are first and last used at the same MMAs, or between the same two, share a ring."""
        reads = [node for node in block.nodes if node.op == "read" and node.result in self.by_tma]
        if not reads:
            return []
        places = {inner: place for place, node in enumerate(block.nodes) for inner in node.walk()}
        multiplying, phases, phase = {place for node, place in places.items() if node.op == "mma"}, [], 0
        for place in range(len(block.nodes)):
            phases.append(phase + (place in multiplying))
            phase += 2 * (place in multiplying)
        groups: list[_RingGroup] = []
        by_phases: dict[tuple[int, int], list[_RingGroup]] = defaultdict(list)
        for read in reads:
            users = [places[node] for node in self.readers.get(read.result, ())]
            users += [places[read]] * (read.result in self.loaded)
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
        if node.result not in self.loaded or node.result not in self.stages:
            return self.default(node)
        return self.builder.emit("load", [self.stages[node.result]], node.result.type, buffer=self.buffers[node.result])

    def _fills(self, read: Value, buffer: Buffer) -> Iterator[tuple[Node, list[Value], dict[str, Any]]]:
        """The read's node, and the coordinates and attributes of a fill: one for the tile, or one for each run."""
        assert read.node is not None
        if (boxes := self.boxes.get(read)) is None:
            yield read.node, self.all(read.node.inputs), {"buffer": buffer, "access": read.node[ACCESS]}
            return
        for row in range(0, buffer.rows, length := boxes.run.length):
            part = {"row": row, "rows": length} if length < buffer.rows else {}
            yield read.node, boxes.corner(self, row), {"buffer": buffer, "access": boxes.access, **part}

    def _open_ring(self, reads: list[Value]) -> Ring:
        builder = self.builder
        stages = self.job.stages if self.loop_depth else self.job.outer_stages
        if self.job.auxiliary_stages and all(read in self.auxiliaries and len(read.dims) > 1 for read in reads):
            stages = self.job.auxiliary_stages
        ring = Ring(f"ring{self.ring_count}", stages)
        self.ring_count += 1
        # Places come first, so that what they read is on its way while the producer waits for a stage.
        fills = [fill for read in reads for fill in self._fills(read, self._buffer(read, stages))]
        limits = {
            self.buffers[read]: self.boxes[read].valid_rows(self, self.buffers[read].rows)
            for read in reads
            if read in self.boxes and self.boxes[read].bounds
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
        if read.result not in self.auxiliaries:
            return False
        if (buffer := self._arrangement(read.result, [])).packed and not takes_copies(buffer, read, self.job):
            return False  # no store packs bits
        return len(read.result.dims) == 2

    def on_for(self, node: Node) -> list[Value]:
        early = [read for read in prefetchable_reads(node, self.job) if read.result not in self.by_tma]
        reads = [read for read in early if read.result in self.readers and self._is_read_for_plans(read.result)]
        reads += filter(self._joins_copies, early)
        self.prefetched.update(read.result for read in reads)
        prefetcher = Prefetcher(
            self, node, {read: self._buffer(read.result, self.job.stages) for read in reads}, self.job
        )
        mmas = (mma for read in reads for mma in self.readers.get(read.result, ()) if mma in self.plans)
        fenced = any(self.plans[mma].atom.reads_shared for mma in mmas)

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
        if plan := self.plans.get(node):
            left, *others = _operands(node, plan)
            first = self._staged_for(left, node) if left.made_by("read") else (self[left], None)
            stages, buffers = zip(first, *(self._staged_for(value, node) for value in others))
            if plan.metadata and not accumulator:
                accumulator = [builder.constant(0, node.result.type)]
            inputs = [*stages[:2], *accumulator, *stages[2:]]
            return builder.emit("mma_chain", inputs, node.result.type, plan=plan, buffers=buffers)

        operands = [(self.stages[factor], self.buffers[factor]) for factor in node.inputs[:2]]
        total = accumulator[0] if accumulator else builder.constant(0, node.result.type)
        return contract_on_gpu(builder, operands, node[DIM], total, self.fma_plans.get(node))
