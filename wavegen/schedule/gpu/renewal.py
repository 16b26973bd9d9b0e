"""Hides from ptxas that an asynchronous MMA's left operand is the same in every step of a loop.

ptxas 12.9 and 13.0, and the drivers built on them, give equally large left operands of two wgmmas the same registers,
and then lift the filling of an unchanging one out of the loop. From the second step on it holds the other's values.
"""

from __future__ import annotations

from functools import cached_property

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import carried_values, defined_in, derive
from wavegen.layout.mma_plan import PLAN


def renew_operands(graph: Graph) -> Graph:
    _renew_within(graph.body, None)
    return graph


def _renew_within(block: Block, loop: _Loop | None) -> None:
    nodes = []
    for node in block.nodes:
        for child in node.blocks:
            _renew_within(child, _Loop(node) if node.op == "for" else loop)
        in_registers = node.op == "mma_chain" and node[PLAN].atom.asynchronous and node.inputs[0].dims
        if loop and in_registers and not loop.changes(node.inputs[0]):
            nodes.append(pin := Node("pin", node.inputs[:1], {"renews": True}, location=node.location))
            pin.results = [Value(node.inputs[0].type, pin)]
            node.inputs[0] = pin.result
        nodes.append(node)
    block.nodes = nodes


class _Loop:
    def __init__(self, node: Node) -> None:
        self.node, self.index = node, node.blocks[0].arguments[0]
        self.kept = {value for value, result in zip(carried_values(node), node.blocks[0].results) if value is result}
        self.changing: dict[Value, bool] = {}

    @cached_property
    def inside(self) -> set[Value]:
        return defined_in(self.node)

    @cached_property
    def indexed(self) -> set[Value]:
        """What is computed from the loop's index."""
        found = {self.index}
        for node in self.node.blocks[0].walk():
            if not found.isdisjoint(node.inputs):
                found.update(node.results)
        return found

    def changes(self, operand: Value) -> bool:
        """Whether no assembler could find a register of the operand that the loop keeps, other than a constant."""
        return derive(operand, self._sources, self._rule, self.changing)

    def _sources(self, value: Value) -> list[Value]:
        node = value.node
        if node is None or value not in self.inside:
            return []
        if node.op == "if":
            return [block.results[node.results.index(value)] for block in node.blocks]
        return node.inputs[1:] if node.op == "select" else node.inputs

    def _rule(self, value: Value, changing: list[bool]) -> bool:
        if value not in self.inside or value in self.kept:
            return False
        if value.made_by("if", "select"):  # each register may be known to take one side
            sides = zip(changing, self._sources(value))
            return any(changing) and all(changes or side.constant is not None for changes, side in sides)
        if value.made_by("read"):
            return value in self.indexed
        if value.node is None:  # the index alone does not count: it is known in a rotated loop's first step
            return value is not self.index
        return any(changing) or value.made_by("mma_chain", "load", "receive", "for") is not None
