"""Which accesses the tensor memory accelerator can make, and which reads a producer can issue."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from wavegen.ir import Block, Graph, Value, i32
from wavegen.ir.analysis import tainted
from wavegen.job import Job
from wavegen.layout.buffer import memory_of
from wavegen.simplify.access import ACCESS, Access

from .gathers import sources_of
from .runs import Boxes

FAR = 1 << 30  # outside every tensor that has a map
_MOST_AXES = 5  # of a tensor map


def mapped_axes(access: Access, job: Job) -> tuple[int, ...] | None:
    """The axes of a tensor map for this access, the contiguous one first, or None if no map can describe it."""
    signature = job.tensors[access.tensor]
    unit = signature.unit_axis
    if not (job.target.tma and signature.aligned and job.index_dtype == i32) or unit is None:
        return None
    # A box must start at a multiple of 16 bytes, as a tile's own origin does.
    dtype = job.traced.tensors[access.tensor].dtype
    is_aligned = dtype and access.whole_vectors and access.width * dtype.bytes == job.target.vector_bytes
    if access.along is None or not (access.axes[unit].plain or is_aligned):
        return None
    if any(access.axes[axis].walk or access.axes[axis].checked for axis in signature.broadcast):
        return None
    walks = [axis.walk for axis in access.axes if axis.walk]
    if len(set(walks)) < len(walks):  # a diagonal is no box
        return None
    others = [axis for axis in reversed(range(len(access.axes))) if axis != unit and axis not in signature.broadcast]
    return (unit, *others) if len(others) < _MOST_AXES else None


def find_tma_reads(
    graph: Graph, candidates: Iterable[Value], boxes: Mapping[Value, Boxes], gathers: Collection[Value], job: Job
) -> set[Value]:
    """The reads that a producer can issue, knowing only scalars that no consumer computes."""
    if not job.allows("producer") or job.waves >= job.target.max_waves:
        return set()

    def needs_consumers(value: Value) -> bool:
        read = value.made_by("read")
        return bool(value.dims or value.made_by("write")) or (read is not None and read[ACCESS].tensor in job.written)

    unknown, wanted, found = tainted(graph.body, needs_consumers, ["share"], memory_of), set(candidates), set()

    def search(block: Block) -> None:
        for node in block.nodes:
            if node.blocks and unknown.isdisjoint(node.inputs[:3]):
                for child in node.blocks:
                    search(child)
            elif node.op == "read" and node.result in gathers:
                scalars = (value for value in sources_of(node.inputs) if not value.dims)
                if unknown.isdisjoint(scalars) and node[ACCESS].tensor not in job.written:
                    found.add(node.result)
            elif node.op == "read" and node.result in wanted:
                runs = boxes.get(node.result)
                access, inputs = (runs.access, runs.scalars) if runs else (node[ACCESS], node.inputs)
                if unknown.isdisjoint(inputs) and access.tensor not in job.written and mapped_axes(access, job):
                    found.add(node.result)

    search(graph.body)
    return found
