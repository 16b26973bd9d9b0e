"""The fast paths that a kernel misses on a GPU, each with its line of Python and its cause.

They are read off the finished graphs, so they tell what the passes did, and no pass has to report anything.
"""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from .ir import Block, Graph, Location, Node, Value
from .ir.analysis import backward_slice, carried_values
from .ir.attributes import ATOMIC, DIM, IN_FLIGHT, PENDING
from .ir.opcodes import ELEMENTWISE, POINTWISE
from .job import Job
from .layout.buffer import BUFFER
from .layout.layout import layout_of
from .layout.mma_plan import PLAN
from .schedule.gpu.column_reads import STEPS
from .schedule.gpu.pressure import REGISTERS_FOR_SCALARS, SLACK_FOR_THE_MODEL, register_budget, register_pressure
from .schedule.gpu.step import against_rotation
from .schedule.obstacles import against_best_atom, against_tensor_cores, against_vectors
from .simplify.access import ACCESS, Access
from .simplify.atomics import goes_singly
from .simplify.random import STRETCH
from .simplify.takes import TABLE

_MINOR_SHARE = 8  # a tensor whose tiles are this many times smaller than another's does not decide the speed
_WIDE_ENOUGH = 8  # bytes; the four lanes that hold a row of an MMA's result then fill a 32-byte sector


@dataclass(frozen=True)
class Remark:
    location: Location | None
    kind: str
    text: str

    def __str__(self) -> str:
        place = f"{os.path.basename(self.location.file)}:{self.location.line}: " if self.location else ""
        return f"{place}{self.kind}: {self.text}"


def find_remarks(job: Job, scheduled: Graph, expanded: Graph) -> list[Remark]:
    """In the order of their lines."""
    if job.target.serial:
        return []
    found = (
        *_narrow_accesses(job, scheduled, expanded),
        *_exposed_loads(job, scheduled),
        *_exposed_products(job, scheduled),
        *_slow_products(job, scheduled),
        *_takes_through_memory(job, scheduled),
        *_unshared_blocks(scheduled),
        *_spills(job, scheduled),
    )
    return sorted(dict.fromkeys(found), key=lambda remark: remark.location.line if remark.location else 0)


def _computing(graph: Graph) -> Block:
    """What the waves that compute run. A producer is ahead of them whatever it does."""
    return next((node.blocks[1] for node in graph.body.nodes if node.op == "roles"), graph.body)


def _moved(node: Node) -> Value:
    return node.inputs[0] if node.op == "write" else node.result


def _accesses(block: Block) -> Iterator[Node]:
    return (node for node in block.walk() if node.op in ("read", "write") and not goes_singly(node))


def _narrow_accesses(job: Job, scheduled: Graph, expanded: Graph) -> Iterator[Remark]:
    def elements(node: Node) -> int:
        return math.prod(job.extents[dim] for dim in _moved(node).dims)

    least = max(max(map(elements, _accesses(job.traced.graph.body)), default=0) // _MINOR_SHARE, 1)
    major = {node[ACCESS].tensor for node in _accesses(scheduled.body) if math.prod(_moved(node).tile.extents) > least}
    pieces: dict[tuple[Location | None, str, Access], list[Node]] = defaultdict(list)
    for node in _accesses(_computing(expanded)):
        if node[ACCESS].tensor in major & job.traced.tensors.keys():
            pieces[node.location, node.op, node[ACCESS]].append(node)
    for (location, op, access), nodes in pieces.items():
        vector = max(map(_moved, nodes), key=lambda vector: vector.length)
        size, cause = vector.length * vector.dtype.bytes, against_vectors(access, job)
        limited = cause and vector.length >= access.width
        if len(nodes) == 1 or size >= (job.target.vector_bytes if limited else _WIDE_ENOUGH):
            continue
        if not limited:  # unaligned rows are told too: they keep a tile out of shared memory, where any layout will do
            fault = _layouts_fault(access, vector.length, [each for *_, each in pieces], job)
            cause = fault if job.signature(access.tensor).aligned else f"{fault}, and {cause}"
        verb = "read" if op == "read" else "added to" if ATOMIC in nodes[0] else "written"
        text = f"{access.tensor} is {verb} {size} byte{'s' * (size > 1)} at a time, since {cause}"
        yield Remark(location, "narrow access", text)


def _layouts_fault(access: Access, length: int, others: list[Access], job: Job) -> str:
    for other in others:
        if (other.along, other.width) == (access.along, length) and against_vectors(other, job):
            article = "another" if other.tensor == access.tensor else "a"
            return f"it shares its layout with {article} narrow access to {other.tensor}"
    held = f"only {length} neighbours" if length > 1 else "no neighbours"
    return f"in the layout that the value needs, a thread holds {held} along {access.along}"


def _exposed_loads(job: Job, scheduled: Graph) -> Iterator[Remark]:
    """The reads of innermost loops that the same step waits for."""
    users = scheduled.users()
    for loop in _computing(scheduled).walk():
        body = list(loop.blocks[0].walk()) if _is_the_authors(loop) else []
        for read in () if any(map(_is_the_authors, body)) else body:
            if read.op != "read" or read[ACCESS].tensor not in job.traced.tensors:
                continue
            if any(axis.walk == STEPS for axis in read[ACCESS].axes):
                continue
            if not all(_is_for_a_later_step(read, user, loop) for user in users[read.result]):
                text = f"each step along {loop[DIM]} waits for {read[ACCESS].tensor}, since {_delay(read, loop, job)}"
                yield Remark(read.location, "load not overlapped", text)


def _is_for_a_later_step(read: Node, user: Node, loop: Node) -> bool:
    if user is not loop:
        return user.op == "store" and user[BUFFER].stages > 1
    becomes = carried_values(loop)[loop.blocks[0].results.index(read.result)]
    return becomes not in backward_slice(read.inputs)  # or the next step's read waits for this one


def _is_the_authors(node: Node) -> bool:
    return node.op == "for" and DIM in node


def _delay(read: Node, loop: Node, job: Job) -> str:
    """Why a read is not made ahead of its step."""
    if read[ACCESS].tensor in job.written:
        return "the kernel also writes it"
    if job.stages == 1:
        return "stages is 1"
    if read not in loop.blocks[0].nodes:
        return "it is read under a condition"
    inside = set(loop.walk())
    sources = list(backward_slice(read.inputs, inside.__contains__))
    if any(value.node in inside and value.made_by("read", "load", "reduce", "if") for value in sources):
        return "its position is found in the same step"
    if not set(carried_values(loop)).isdisjoint(sources):
        return "its position depends on what the loop carries, which includes the index if it skips or overlaps steps"
    return f"{against_vectors(read[ACCESS], job) or 'no stage takes it'}, and registers are short for a second tile"


def _exposed_products(job: Job, scheduled: Graph) -> Iterator[Remark]:
    """The loops whose other work runs under no MMA of theirs."""
    for loop in filter(_is_the_authors, _computing(scheduled).walk()):
        nodes = loop.blocks[0].nodes
        started = (node for node in nodes if node.op == "mma_start" and not node.get(IN_FLIGHT))
        if not job.rotates and (product := next(started, None)):
            cause: str | None = "a second step in flight would spill registers"
        else:
            product = next((node for node in loop.walk() if node.op == "mma_start"), None)
            cause = against_rotation(loop, job) if product and job.allows("pipeline") and _works_alone(nodes) else None
        if product and cause:
            text = f"each step along {loop[DIM]} waits for it, since {cause}"
            yield Remark(product.location, "product not overlapped", text)


def _works_alone(nodes: list[Node]) -> bool:
    """Whether a step has arithmetic on whole tiles, and none of it between an MMA's start and its wait."""
    running, found = 0, False
    for node in nodes:
        running = node[PENDING] if node.op == "mma_wait" else running + (node.op == "mma_start")
        if node.op in ELEMENTWISE and node.inputs and len(node.result.dims) > 1:
            if running:
                return False
            found = True
    return found


def _slow_products(job: Job, scheduled: Graph) -> Iterator[Remark]:
    for node in job.traced.graph.walk():
        if node.op == "mma" and (cause := against_tensor_cores(node, job)):
            yield Remark(node.location, "no tensor cores", f"the product runs as FMAs: {cause}")
    for node in scheduled.walk():
        if PLAN in node and (cause := against_best_atom(node[PLAN], job)):
            yield Remark(node.location, "no wgmma", f"the product runs on mma.sync: {cause}")


def _takes_through_memory(job: Job, scheduled: Graph) -> Iterator[Remark]:
    """Only the author's, since a sort makes takes too."""
    written = {node.location for node in job.traced.graph.walk() if node.op == "take"}
    for node in scheduled.walk():
        if node.op == "load_at" and node.location in written:
            cause = "no layout keeps them within a wave" if TABLE in node else "their positions are run-time values"
            text = f"elements along {node[DIM]} go through shared memory, since {cause}"
            yield Remark(node.location, "take through memory", text)


def _unshared_blocks(scheduled: Graph) -> Iterator[Remark]:
    for node in scheduled.walk():
        if node.op == "random" and STRETCH not in node and layout_of(node.result.tile).registers > 1:
            cause = "the last counter does not count up along a dim that the seed and the others lack"
            yield Remark(node.location, "random bits wasted", f"each element takes a whole block, since {cause}")


def _spills(job: Job, scheduled: Graph) -> Iterator[Remark]:
    """By the count that the search for tiles goes by. The line is that of the largest value."""
    needed, budget = register_pressure(scheduled) + REGISTERS_FOR_SCALARS, register_budget(scheduled, job)
    if needed <= budget:
        return

    def registers(value: Value) -> int:
        return layout_of(value.tile).registers * value.dtype.bytes // 4

    held = (
        value for node in scheduled.walk() if node.op not in POINTWISE and not node.blocks for value in node.results
    )
    largest = max(held, key=registers)
    tiles = " x ".join(f"{dim}={extent}" for dim, extent in largest.tile.shape.items())
    fixed = [dim for dim in map(job.traced.leader, largest.dims) if dim in job.sizes or dim in job.schedule.bound]
    if (job.lean or not fixed) and needed <= budget + SLACK_FOR_THE_MODEL:  # no smaller tile need have been tried
        return
    whole = {*job.sizes, job.traced.spread}
    causes = [f"{dim} is {'held whole' if dim in whole else 'configured'}" for dim in dict.fromkeys(fixed)]
    text = f"a thread needs about {needed} registers and has {budget}; this tile of {tiles} takes {registers(largest)}"
    assert largest.node
    yield Remark(largest.node.location, "spill", f"{text}, since {' and '.join(causes) or 'smaller tiles spill too'}")
