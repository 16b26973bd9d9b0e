"""Hides from ptxas that an asynchronous MMA's left operand is the same in every step of a loop.

ptxas 12.9 and 13.0, and the drivers built on them, give equally large left operands of two wgmmas the same registers,
and then lift the filling of an unchanging one out of the loop. From the second step on it holds the other's values.
"""

from __future__ import annotations

from wavegen.ir import Block, Graph, Node, Value
from wavegen.ir.analysis import backward_slice, carried_values, defined_in, derive


def renew_operands(graph: Graph) -> Graph:
    _renew_within(graph.body, None)
    return graph


def _renew_within(block: Block, loop: Node | None) -> None:
    nodes = []
    for node in block.nodes:
        for child in node.blocks:
            _renew_within(child, node if node.op == "for" else loop)
        in_registers = node.op == "mma_chain" and node.attrs["plan"].atom.asynchronous and node.inputs[0].dims
        if loop and in_registers and not _changes(node.inputs[0], loop):
            nodes.append(pin := Node("pin", node.inputs[:1], {"renews": True}, location=node.location))
            pin.results = [Value(node.inputs[0].type, pin)]
            node.inputs[0] = pin.result
        nodes.append(node)
    block.nodes = nodes


def _changes(operand: Value, loop: Node) -> bool:
    """Whether no assembler could find a register of the operand that the loop keeps, other than a constant."""
    inside, body = defined_in(loop), loop.blocks[0]
    kept = {value for value, result in zip(carried_values(loop), body.results) if value is result}

    def sources(value: Value) -> list[Value]:
        node = value.node
        if node is None or value not in inside:
            return []
        if node.op == "if":
            return [block.results[node.results.index(value)] for block in node.blocks]
        return node.inputs[1:] if node.op == "select" else node.inputs

    def rule(value: Value, changing: list[bool]) -> bool:
        if value not in inside or value in kept:
            return False
        if value.made_by("if", "select"):  # each register may be known to take one side
            return any(changing) and all(c or side.constant is not None for c, side in zip(changing, sources(value)))
        if value.made_by("read"):
            return body.arguments[0] in backward_slice([value])
        if value.node is None:  # the index alone does not count: it is known in a rotated loop's first step
            return value is not body.arguments[0]
        return any(changing) or value.made_by("mma_chain", "load", "for") is not None

    return derive(operand, sources, rule)
