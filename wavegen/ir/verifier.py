"""Checks that a graph is well formed for its level."""

from __future__ import annotations

from .analysis import carried_values, initial_values
from .attributes import DECLARED, Level
from .errors import CompilerError
from .graph import Block, Graph, Node, Value
from .opcodes import ARITHMETIC, COMPARISONS, ELEMENTWISE, LEVELS, Op
from .types import Tile, boolean


def verify(graph: Graph) -> Graph:
    _verify_block(graph, graph.body, set())
    return graph


def _verify_block(graph: Graph, block: Block, visible: set[Value]) -> None:
    visible.update(block.arguments)
    for node in block.nodes:
        fault = _fault(graph, node, visible)
        if fault:
            raise CompilerError(f"wavegen made a bad `{node.op}` at the {graph.level} level: {fault}", node.location)
        for child in node.blocks:
            _verify_block(graph, child, visible)
        visible.update(node.results)
    if not visible.issuperset(block.results):
        raise CompilerError(f"wavegen made a block at the {graph.level} level that yields an undefined value")
    visible.difference_update(block.arguments, *(node.results for node in block.nodes))


def _types(values: list[Value]) -> list[object]:
    return [value.type for value in values]


def _fault(graph: Graph, node: Node, visible: set[Value]) -> str | None:
    if not (op := LEVELS[graph.level].get(node.op)):
        return "the level has no such op"
    if len(node.inputs) not in op.arity:
        return f"it takes ({op.inputs}), but has {len(node.inputs)} inputs"
    if (node.attrs or op.required) and (fault := _attribute_fault(node, op, graph.level)):
        return fault
    if not visible.issuperset(node.inputs):
        return "an input is not defined before it"
    if any(_types(block.results) != _types(node.results) for block in node.blocks):
        return "a block yields other types than the node's"
    if node.op in ("for", "iterate") and not (
        _types(initial_values(node)) == _types(carried_values(node)) == _types(node.results)
    ):
        return "a carried value changes its type"
    for place, value in enumerate(node.inputs):
        if value.made_by("mma_start") and node.op != "mma_wait" and (node.op, place) != ("mma_start", 2):
            return "it takes the result of an MMA that may still be running"
    return _elementwise_fault(node) if node.op in ELEMENTWISE and node.inputs else None


def _attribute_fault(node: Node, op: Op, level: Level) -> str | None:
    for name, value in node.attrs.items():
        if name not in op.allowed:
            return f"the op has no attribute `{name}`"
        if not DECLARED[name, level].accepts(value):
            return f"its `{name}` is {value!r}, which is no {DECLARED[name, level].type}"
    return None if node.attrs.keys() >= op.required else f"it lacks `{min(op.required - node.attrs.keys())}`"


def _elementwise_fault(node: Node) -> str | None:
    result = node.result
    operands = node.inputs[1:] if node.op == "select" else node.inputs
    expected = boolean if node.op in COMPARISONS else operands[0].dtype
    if len({value.dtype for value in operands}) > 1 or (
        node.op not in ("cast", "bitcast") and result.dtype != expected
    ):
        return "its dtypes disagree"
    if (node.op in ARITHMETIC or node.op in COMPARISONS) and operands[0].dtype.is_narrow:
        return "it computes in fewer than 32 bits, or without a sign"
    if node.op == "bitcast" and expected.bytes != result.dtype.bytes:
        return "its widths disagree"
    for value in node.inputs:
        if not (result.tile.covers(value.tile) if isinstance(result.type, Tile) else value.length == result.length):
            return f"{value.type} does not fit {result.type}"
    return None
