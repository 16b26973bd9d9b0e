"""A few values that an epilogue gathers, such as a gate for each row, are read before the loop, to hide the wait."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.opcodes import PURE
from wavegen.ir.rewrite import Rewriter
from wavegen.job import Job
from wavegen.layout.layout import layout_of
from wavegen.simplify.access import ACCESS

_FEW_REGISTERS = 4


def gather_before_loops(graph: Graph, job: Job) -> Graph:
    """Only beside a producer: without one, other workgroups share the multiprocessor and hide the wait."""
    has_producer = any(node.op == "acquire" for node in graph.walk())
    return (
        _Lifter(job).run(graph) if has_producer and any(_is_small_gather(node, job) for node in graph.walk()) else graph
    )


def _is_small_gather(node: Node, job: Job) -> bool:
    is_gather = node.op == "read" and node[ACCESS].tensor not in job.written and any(base.dims for base in node.inputs)
    return is_gather and layout_of(node.result.tile).registers <= _FEW_REGISTERS


class _Lifter(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def inline(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        last = max((place for place, node in enumerate(block.nodes) if node.op == "for"), default=len(block.nodes))
        before, rest = block.nodes[:last], block.nodes[last:]
        movable: set[Node] = set()
        fixed: set[Value] = set()
        for node in rest:
            if (node.op in PURE or _is_small_gather(node, self.job)) and fixed.isdisjoint(node.inputs):
                movable.add(node)
            else:
                fixed.update(node.results)
        reads = (node.result for node in movable if node.op == "read")
        lifted = movable.intersection(value.node for value in backward_slice(reads, movable.__contains__))
        nodes = [*before, *sorted(rest, key=lambda node: node not in lifted)]
        return super().inline(Block(block.arguments, nodes, block.results), arguments)
