"""How many registers a schedule needs, and how many it has."""

from __future__ import annotations

from wavegen.ir import Block, Graph, Value
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job
from wavegen.layout.layout import layout_of

WARPGROUP = 4  # waves
_LEAST_FOR_PRODUCER = 24
_LEAST_FOR_RUNS = 32  # the producer then holds the places of a tile's runs all at once


def registers_at_launch(job: Job, waves: int) -> int:
    """For each thread. The register file is split four ways, so waves count in fours."""
    threads = -(-waves // WARPGROUP) * WARPGROUP * job.target.lanes
    return min(256, job.target.registers // threads // 8 * 8)


def producer_waves(job: Job) -> int:
    """One would do, but only a whole warpgroup can hand its registers over."""
    return WARPGROUP if job.waves in (8, 12, 16) else 1


def register_split(graph: Graph, job: Job) -> tuple[int, int]:
    """Registers for each thread of a producer warpgroup, and for each consumer."""
    has_runs = any(node.op == "fill" and "rows" in node.attrs for node in graph.walk())
    spare = _LEAST_FOR_RUNS if has_runs else _LEAST_FOR_PRODUCER
    groups = job.waves // WARPGROUP
    pool = registers_at_launch(job, job.waves + WARPGROUP) * (groups + 1)
    consumer = (pool - spare) // groups // 8 * 8
    return pool - consumer * groups, consumer


def register_budget(graph: Graph, job: Job) -> int:
    if not graph.attrs.get("producer"):
        return registers_at_launch(job, job.waves)
    if producer_waves(job) == WARPGROUP:
        return register_split(graph, job)[1]
    return registers_at_launch(job, job.waves + 1)


def register_pressure(graph: Graph) -> int:
    """The most registers that tiles hold at once. Addresses and other scalars come on top.

    A run of elementwise ops is worked off a few elements at a time, so only what enters and leaves it counts.
    """
    return _pressure(graph.body, set())


def _registers(value: Value) -> int:
    if not value.dims or value.made_by("constant", "iota", "broadcast"):
        return 0
    if value.dtype.kind == "bool":  # one is used as soon as it is made, unless it comes out of a branch
        return layout_of(value.tile).registers if value.made_by("if") else 0
    return -(-layout_of(value.tile).registers * value.dtype.bytes // 4)


def _pressure(block: Block, after: set[Value]) -> int:
    live, peak = after | set(block.results), 0
    for node in reversed(block.nodes):
        if node.op in POINTWISE:
            live -= set(node.results)
            live |= set(node.inputs)
            continue
        peak = max(peak, sum(map(_registers, live)))
        live -= set(node.results)
        inside = {value for inner in node.walk() if inner is not node for value in inner.results}
        inside |= {value for inner in node.walk() for child in inner.blocks for value in child.arguments}
        captured = {value for child in node.blocks for inner in child.nodes for value in inner.uses()} - inside
        for child in node.blocks:
            peak = max(peak, _pressure(child, live | captured if node.op == "for" else live))
        live |= set(node.uses()) - inside
        peak = max(peak, sum(map(_registers, live)))
    return peak
