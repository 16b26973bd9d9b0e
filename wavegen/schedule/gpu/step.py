"""Takes a loop's body apart for pipelining.

An MMA whose result the loop only carries is an *accumulation*, as attention's `P @ V` is. One whose result the step
goes on to use is an *intermediate*, as `Q @ K.T` is.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from wavegen.ir import Node, Value
from wavegen.ir.analysis import carried_values
from wavegen.ir.opcodes import PURE
from wavegen.job import Job
from wavegen.layout.buffer import RING
from wavegen.layout.mma_plan import PLAN
from wavegen.simplify.access import ACCESS

_MOVABLE = {*PURE, "reduce", "read", "load", "pin", "if", "wait", "release"}


@dataclass(frozen=True)
class Step:
    intermediates: list[Node]
    accumulations: list[Node]
    before: list[Node]  # scalars, and what the intermediates need
    loads: list[Node]  # from other rings; they may run under the intermediates
    early: list[Node]  # may run under the accumulations of the step before
    late: list[Node]  # needs those accumulations' results, or their registers
    intermediate_waits: list[Node]  # for rings that only intermediates read,
    shared_waits: list[Node]  # that both read,
    accumulation_waits: list[Node]  # and that only accumulations read


def is_movable(node: Node, job: Job) -> bool:
    """Whether a node may run beside MMAs in flight, and in another order than the program's."""
    return all(
        inner.op in _MOVABLE
        and (inner.op != "read" or inner[ACCESS].tensor not in job.written)
        and (inner.op != "load" or inner.inputs[0].made_by("wait"))
        for inner in node.walk()
    )


def _downstream(nodes: Iterable[Node], sources: Iterable[Value]) -> set[Node]:
    reached, found = set(sources), set()
    for node in nodes:
        if not reached.isdisjoint(node.uses()):
            reached.update(node.results)
            found.add(node)
    return found


def _without(nodes: Iterable[Node], *groups: Iterable[Node]) -> list[Node]:
    excluded = set().union(*groups)
    return [node for node in nodes if node not in excluded]


def dissect(loop: Node, users: dict[Value, list[Node]], job: Job) -> Step | None:
    """None unless the intermediates depend on nothing that the loop carries, nor on each other."""
    nodes, carried, results = loop.blocks[0].nodes, carried_values(loop), loop.blocks[0].results
    # Dicts, for sets that keep the program's order.
    chains = dict.fromkeys(node for node in nodes if node.op == "mma_chain" and node[PLAN].atom.asynchronous)
    accumulations = dict.fromkeys(node for node in chains if users[node.result] == [loop])
    intermediates = dict.fromkeys(node for node in chains if node not in accumulations)
    if not accumulations or job.stages < 2 or not all(node in chains or is_movable(node, job) for node in nodes):
        return None
    tile_carries = [value for value in carried if value.dims]
    if not _downstream(nodes, [*tile_carries, *(node.result for node in intermediates)]).isdisjoint(intermediates):
        return None

    waits = [node for node in nodes if node.op == "wait" and any(user in chains for user in users[node.result])]
    if any(user not in chains for node in waits for user in users[node.result]):
        return None
    intermediate_waits = [node for node in waits if all(user in intermediates for user in users[node.result])]
    accumulation_waits = [node for node in waits if all(user in accumulations for user in users[node.result])]
    shared_waits = _without(waits, intermediate_waits, accumulation_waits)
    if shared_waits and job.stages < 3:  # two stages are then in use at once, and none would be loading
        return None

    rings = {node[RING] for node in waits}
    work = [node for node in nodes if node not in chains and node.get(RING) not in rings]
    late = _downstream(work, [carried[results.index(node.result)] for node in accumulations])
    for node in reversed(work):
        if node.op in ("cast", "convert", "pin") and node.result.dims:
            if all(user in accumulations or user in late for user in users[node.result]):
                late.add(node)
    dependent = _downstream(work, [*tile_carries, *(node.result for node in intermediates)])
    needed = {value for node in intermediates for value in node.inputs}
    for node in reversed(work):
        is_scalar = node.op in (*PURE, "read") and not node.result.dims and node not in dependent
        if is_scalar or needed.intersection(node.results):
            needed.update([*node.results, *node.uses()])
    before = [node for node in work if needed.intersection(node.results)]
    rest = _without(work, before)
    loads = [node for node in rest if node.op in ("wait", "load", "release")]
    early, late_in_order = _without(rest, late, loads), [node for node in rest if node in late]
    return Step(
        list(intermediates),
        list(accumulations),
        before,
        loads,
        early,
        late_in_order,
        intermediate_waits,
        shared_waits,
        accumulation_waits,
    )
