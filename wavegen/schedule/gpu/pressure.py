"""How many registers a schedule needs, and how many it has."""

from __future__ import annotations

from collections.abc import Iterable

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import defined_in
from wavegen.ir.attributes import ROWS
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job
from wavegen.layout.buffer import BUFFER, RING
from wavegen.layout.layout import layout_of
from wavegen.simplify.access import ACCESS

WARPGROUP = 4  # waves
REGISTERS_FOR_SCALARS = 16  # addresses, counters and predicates, which `register_pressure` leaves out
SLACK_FOR_THE_MODEL = 8  # registers. It has left room by its own count, and ptxas fitted its tiles at this excess
_MOST_PER_THREAD = 256
_REGISTER_STEP = 8  # a thread's registers are handed out in multiples of this
# Whole warpgroups. One has all that a thread can use anyway, and five would have under 100 registers.
_WAVES_SHORT_OF_REGISTERS = (2 * WARPGROUP, 3 * WARPGROUP, 4 * WARPGROUP)
_LEAST_FOR_PRODUCER = 24  # the least that setmaxnreg takes
_LEAST_FOR_RUNS = 32  # the producer then holds the places of a tile's runs all at once
_LEAST_FOR_COPIES = 56  # a thread then holds the places of its 8 or 16 rows
_MANY_RUNS = 8  # in a tile, whose places take as much
_LEAST_FOR_LONG_PLACES = 72  # of more than a word each; with fewer, a convolution spills


def registers_at_launch(job: Job, waves: int) -> int:
    """For each thread. The register file is split four ways, so waves count in fours."""
    threads = -(-waves // WARPGROUP) * WARPGROUP * job.target.lanes
    return min(_MOST_PER_THREAD, job.target.registers // threads // _REGISTER_STEP * _REGISTER_STEP)


def producer_waves(job: Job) -> int:
    """One would do, but only a whole warpgroup can hand its registers over."""
    return WARPGROUP if job.target.moves_registers and job.waves in _WAVES_SHORT_OF_REGISTERS else 1


def register_split(graph: Graph, job: Job) -> tuple[int, int]:
    """Registers for each thread of a producer warpgroup, and for each consumer."""
    fills = (node for node in graph.walk() if node.op == "fill" and ROWS in node)
    runs = max((node[BUFFER].rows // node[ROWS] for node in fills), default=0)
    spare = _LEAST_FOR_COPIES if runs >= _MANY_RUNS else _LEAST_FOR_RUNS if runs else _LEAST_FOR_PRODUCER
    for copy in (node for node in graph.walk() if node.op == "copy" and RING in node):
        coordinates = zip(reversed(copy[ACCESS].axes), reversed(copy.inputs))
        place_bytes = sum(value.dtype.bytes for axis, value in coordinates if not (axis.plain or axis.walk))
        spare = max(spare, _LEAST_FOR_LONG_PLACES if place_bytes > 4 else _LEAST_FOR_COPIES)
    groups = job.waves // WARPGROUP
    pool = registers_at_launch(job, job.waves + WARPGROUP) * (groups + 1)
    consumer = (pool - spare) // groups // _REGISTER_STEP * _REGISTER_STEP
    return pool - consumer * groups, consumer


def register_budget(graph: Graph, job: Job) -> int:
    if not graph.decisions.producer:
        return registers_at_launch(job, job.waves)
    if producer_waves(job) == WARPGROUP:
        return register_split(graph, job)[1]
    return registers_at_launch(job, job.waves + 1)


def spilled(graph: Graph, job: Job, others: int = REGISTERS_FOR_SCALARS) -> int:
    """How many registers of a thread do not fit, if it holds so many beside its tiles."""
    if job.target.serial:
        return 0
    return max(register_pressure(graph) + others - register_budget(graph, job), 0)


def register_pressure(graph: Graph) -> int:
    """The most registers that tiles hold at once. Addresses and other scalars come on top.

    A run of elementwise ops is worked off a few elements at a time, so only what enters and leaves it counts. A
    reduction uses up such a run's results as they come.
    """
    return _pressure(graph.body, [], 0)


def _registers(value: Value) -> int:
    if not value.dims or value.made_by("constant", "iota", "broadcast", "repeat", "split"):
        return 0
    if value.dtype.kind == "bool":  # one is used as soon as it is made, unless it comes out of a branch
        return layout_of(value.tile).registers if value.made_by("if") else 0
    return -(-layout_of(value.tile).registers * value.dtype.bytes // 4)


def _is_elementwise(branch: Node) -> bool:
    """What such a branch loads is used up as it arrives."""
    ops = (node.op for block in branch.blocks for node in block.nodes)
    return branch.op == "if" and all(op in POINTWISE or op in ("wait", "load", "release", "pin") for op in ops)


def _pressure(block: Block, outer: list[set[Value]], held: int) -> int:
    """The `outer` values are live all through the block, and take `held` registers."""
    live: set[Value] = set()
    peak = 0

    def fresh(values: Iterable[Value]) -> set[Value]:
        return {value for value in values if value not in live and not any(value in each for each in outer)}

    def revive(values: Iterable[Value]) -> int:
        live.update(revived := fresh(values))
        return sum(map(_registers, revived))

    held += revive(block.results)
    for node in reversed(block.nodes):
        counts = node.op not in POINTWISE
        peak = max(peak, held) if counts else peak
        held -= sum(map(_registers, live.intersection(node.results)))
        live.difference_update(node.results)
        inside = defined_in(node) if node.blocks else set()
        for child in () if _is_elementwise(node) else node.blocks:
            # What a loop takes from outside is needed again in its next step.
            captured = fresh(value for inner in child.nodes for value in inner.uses()) if node.op == "for" else set()
            captured -= inside
            peak = max(peak, _pressure(child, [*outer, live, captured], held + sum(map(_registers, captured))))
        held += revive(set(node.uses()) - inside if node.blocks else node.inputs)
        peak = max(peak, held) if counts and node.op not in ("reduce", "fold") else peak
    return peak
