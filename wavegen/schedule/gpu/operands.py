"""Decides how each MMA's operands, and the other reads beside them, reach shared memory and lie there.

A read in a loop with MMAs that is no operand is *auxiliary*: a bias, a mask, or what an operand is computed from.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from wavegen.ir import Block, Graph, Node, Value, i32
from wavegen.ir.analysis import backward_slice, summed_both_ways
from wavegen.ir.attributes import DIM
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job
from wavegen.layout.buffer import TALLEST_BOX, Buffer
from wavegen.layout.fma_plan import FmaPlan, has_register_tile, plan_fmas
from wavegen.layout.mma_plan import THIN, MmaPlan, is_matrix_product, orient, plan_mma, unrenamed
from wavegen.simplify.access import ACCESS
from wavegen.simplify.packed import is_packed, packed_dim

from .gathers import find_gathers
from .leader import leading_products
from .runs import Boxes, find_boxes
from .tma import find_tma_reads
from .transposed import find_transposed


def _count_uses(value: Value, users: dict[Value, list[Node]]) -> int:
    """Under its own names and others."""
    return sum(len(users[user.result]) if user.op == "rename" else 1 for user in users[value])


def _factors(node: Node, plan: MmaPlan) -> list[Value]:
    """The left one, the right one, and the metadata if there is any."""
    a, b = node.inputs[:2]
    if sparse := a.made_by("decompress"):
        return [sparse.inputs[0], b, sparse.inputs[1]]
    return [a, b] if plan.rows in a.dims else [b, a]


def operands_of(node: Node, plan: MmaPlan) -> list[Value]:
    factors = _factors(node, plan)
    return factors if plan.metadata else [unrenamed(factor, plan.atom)[0] for factor in factors]


def _depth(value: Value, plan: MmaPlan) -> str:
    """Any dim will do for a read under other names, since it may lie either way."""
    return min(value.dims, key=(plan.rows, plan.columns).__contains__)


def must_lie_along_depth(value: Value) -> bool:
    """Matrix instructions and their loads transpose only 16-bit operands."""
    return value.dtype.bytes != 2


def _unpacks_columns(node: Node, plan: MmaPlan) -> bool:
    """Whether a thin MMA's left operand is computed from bytes whose neighbours lie in the next rows."""
    left = operands_of(node, plan)[0]
    if plan.metadata or left.made_by("read") or left.dtype.bytes != 2 or plan.result.extent(plan.columns) > THIN:
        return False
    sources = backward_slice([left], lambda source: source.op in (*POINTWISE, "repeat"))
    reads = (read for value in sources if len(value.dims) == 2 and (read := value.made_by("read")))
    return any(read.result.dtype.bytes == 1 and read[ACCESS].along == plan.rows for read in reads)


def _own_nodes(block: Block) -> Iterator[Node]:
    """Those of a block and of its branches, but not of its loops."""
    for node in block.nodes:
        yield node
        for child in node.blocks if node.op == "if" else ():
            yield from _own_nodes(child)


def _loops(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.walk() if node.op == "for")


class Operands:
    """The plan of each MMA, and what goes to shared memory for it: by which means, and in which arrangement."""

    def __init__(self, graph: Graph, job: Job) -> None:
        self.job = job
        self.leading = leading_products(graph, job)
        self.plans: dict[Node, MmaPlan] = {}
        self.fma_plans: dict[Node, FmaPlan] = {}
        self.readers: dict[Value, list[Node]] = defaultdict(list)  # of each value that goes to shared memory
        for node in graph.walk():
            if node.op == "mma":
                self._plan(node)
        self.transposed = {} if self.leading else find_transposed(graph, self.plans)
        if summed_both_ways(self.plans):  # an unchanging operand is then read both ways too, and each takes registers
            self.plans = {node: replace(plan, keeps_descriptors=False) for node, plan in self.plans.items()}
        if job.target.load_matrix:
            self._pair_rows()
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

    def _plan(self, node: Node) -> None:
        job, staged = self.job, node.inputs[:2]
        if is_matrix_product(node, job.target):
            orientation = orient(node, job.traced, job.tensors, job.extents, job.target)
            waves = orientation.atoms[0].waves if node in self.leading else job.waves
            plan = plan_mma(orientation, job.extents, waves, job.target, job.traced.grid)
            if not plan.metadata:
                plan = replace(plan, aliases=tuple(unrenamed(each, plan.atom)[1] for each in _factors(node, plan)))
            self.plans[node] = plan
            left, *others = operands_of(node, plan)
            staged = [left, *others] if left.made_by("read") else others
        elif has_register_tile(node, job.extents):
            self.fma_plans[node] = plan_fmas(node, job)
        for value in staged:
            self.readers[value].append(node)

    def _pair_rows(self) -> None:
        """Such bytes then load in pairs. MMAs with the same rows must all agree, since their results may meet."""
        plain = {plan.rows for node, plan in self.plans.items() if not _unpacks_columns(node, plan)}
        for node, plan in self.plans.items():
            if plan.rows not in plain:
                self.plans[node] = plan.with_neighbouring_rows()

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

    def is_read_in_place(self, value: Value) -> bool:
        """Whether a matrix instruction takes it from shared memory, with no load."""
        return any(self.plans[node].atom.reads_shared for node in self.readers.get(value, ()) if node in self.plans)

    def is_read_for_plans(self, value: Value) -> bool:
        if value not in self.readers:
            return False
        planned = all(node in self.plans or node in self.fma_plans for node in self.readers[value])
        return planned and value.made_by("read") is not None

    def _fits_boxes(self, value: Value) -> bool:
        if not (self.is_read_for_plans(value) and value.node):
            return False
        buffer = self.arrangement(value, self.readers[value])
        return buffer.inner == value.node[ACCESS].along and buffer.box_rows() > 0

    def _find_boxes(self, value: Value) -> Boxes | None:
        assert value.node is not None
        return find_boxes(value.node, self.arrangement(value, self.readers[value]), self.job)

    def _find_gathers(self, graph: Graph, reads: list[Value]) -> set[Value]:
        """Only wgmma leaves the waves nothing to do but wait. Beside other MMAs, they may as well copy."""
        if not any(plan.atom.asynchronous for plan in self.plans.values()):
            return set()
        scattered = (read for read in reads if read not in self.boxes)
        buffers = {read: self.arrangement(read, self.readers.get(read, [])) for read in scattered}
        return set(find_gathers(graph, buffers, self.job))

    def arrangement(self, value: Value, readers: list[Node]) -> Buffer:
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
        inner = _depth(value, plans[0]) if must_lie_along_depth(value) or not along else along
        # An instruction that reads a transposed operand must start at the edge of a panel.
        across = (plan for plan in plans if plan.columns == plan.name_of(inner, "right") and plan.atom.reads_shared)
        granule = math.gcd(*(plan.width for plan in across))
        return Buffer.swizzled(name, value.tile, inner, granule)
