"""Computed left operands that lie the wrong way round, and the order of the MMAs around them.

What is computed from an MMA's result keeps that result's rows in their waves. An operand is *transposed* if its own MMA
sums along those rows. It is stored to shared memory once, and the instruction reads it there.

The waves meet at barriers around that store. So of the MMAs that a loop merely carries, one starts before the store and
runs under the barriers. The others start after the transposed one, and run under whatever is done with its result.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import derive
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job
from wavegen.layout.mma_plan import MmaPlan

from .dependences import keeps_its_order


def _blocks(graph: Graph) -> Iterator[Block]:
    return iter((graph.body, *(block for node in graph.walk() for block in node.blocks)))


def find_transposed(graph: Graph, plans: Mapping[Node, MmaPlan]) -> dict[Node, Value]:
    """The MMAs that have such an operand, and can read it from shared memory."""
    found, known = {}, dict[Value, str | None]()

    def sources(value: Value) -> list[Value]:
        if branch := value.made_by("if"):
            return [block.results[branch.results.index(value)] for block in branch.blocks]
        inputs = value.node.inputs if value.node and value.node.op in POINTWISE else []
        return [each for each in inputs if each.dims == value.dims]

    def rows(value: Value, of_sources: list[str | None]) -> str | None:
        plan = plans.get(value.node) if value.node else None
        return plan.rows if plan else next(filter(None, of_sources), None)

    for block in _blocks(graph):
        own = set(block.nodes)
        for node in block.nodes:
            if (plan := plans.get(node)) and plan.atom.reads_shared and not plan.metadata:
                left = next(each for each in node.inputs[:2] if plan.rows in each.dims)
                if left.node in own and left.dtype.bytes == 2 and derive(left, sources, rows, known) == plan.depth:
                    found[node] = left
    return found


def order_around_transposed(graph: Graph, transposed: Mapping[Node, Value], job: Job) -> None:
    users = graph.users() if transposed else {}
    for loop in [node for node in graph.walk() if node.op == "for" and transposed]:
        body = loop.blocks[0]
        reading = [node for node in body.nodes if node in transposed]
        mmas = (node for node in body.nodes if node.op == "mma" and node not in transposed)
        carried = [node for node in mmas if users[node.result] == [loop]]
        # An operand that is not stored is done with once its MMA is, which frees its registers for the next result.
        carried.sort(key=lambda node: any(transposed[each] in node.inputs for each in reading))
        if reading and carried and not any(node.op == "for" for node in body.walk()):
            body.nodes = _with_run(body.nodes, [carried[0], *reading, *carried[1:]], job)


def _with_run(nodes: list[Node], run: Collection[Node], job: Job) -> list[Node]:
    """The run's nodes back to back, after all that need not follow them. Unchanged if one needs another."""
    before, after, late, is_delayed = [], [], {node.result for node in run}, False
    for node in nodes:
        is_ordered = keeps_its_order(node, job) or any(each.op == "print" for each in node.walk())
        is_late = not late.isdisjoint(node.uses()) or (is_ordered and is_delayed)
        if node in run:
            if is_late:
                return nodes
        elif is_late:
            after.append(node)
            late.update(node.results)
            is_delayed |= is_ordered
        else:
            before.append(node)
    return [*before, *run, *after]
