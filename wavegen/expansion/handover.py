"""Tiles that the leader sends to its followers. Each warpgroup has the buffers to itself during its turn."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from wavegen.ir import Graph, Node, Value
from wavegen.ir.opcodes import PURE
from wavegen.layout.buffer import buffers_of

from .fragments import FragmentBuilder, Fragments
from .memory import expand_load, expand_store


def expand_send(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments]) -> None:
    stage = Fragments.scalar(builder.constant(0))
    builder.node("take_turn")
    for value, fragments, buffer in zip(node.inputs, inputs, buffers_of(node)):
        expand_store(builder, Node("store", [value], {"buffer": buffer}), [fragments, stage])
    builder.node("pass_turn")


def expand_receive(builder: FragmentBuilder, node: Node) -> list[Fragments]:
    stage, received = Fragments.scalar(builder.constant(0)), []
    builder.node("take_turn")
    for value, buffer in zip(node.results, buffers_of(node)):
        load = Node("load", [], {"buffer": buffer})
        load.results = [Value(value.type, load)]
        received.append(expand_load(builder, load, [stage]))
    builder.node("pass_turn")
    return received


def send_between_links(graph: Graph) -> Graph:
    """Where the leader sends an MMA's left operand and then starts that MMA, half of the links start ahead.

    No other MMA runs at that time. This way the operand's second half is computed, and all is sent, under those links.
    """
    for block in (block for node in graph.walk() for block in node.blocks):
        effects = [node for node in block.nodes if node.op not in PURE]
        for place, nodes in enumerate(zip(effects, effects[1:], effects[2:])):
            if [node.op for node in nodes] == ["store", "pass_turn", "mma_fence"]:
                first = max(earlier for earlier in range(place) if effects[earlier].op == "take_turn")
                links = list(itertools.takewhile(lambda node: node.op == "mma", effects[place + 3 :]))
                block.nodes = _with_early_links(block.nodes, effects[first : place + 2], nodes[2], links)
    return graph


def _with_early_links(nodes: list[Node], sending: list[Node], fence: Node, links: list[Node]) -> list[Node]:
    pieces = list(dict.fromkeys(link.inputs[0] for link in links))
    if len(pieces) < 2 or any(piece.node is not fence for piece in pieces):
        return nodes
    second = Node("mma_fence", [], location=fence.location)
    for piece in pieces[len(pieces) // 2 :]:
        place, piece.node = fence.results.index(piece), second
        second.inputs.append(fence.inputs.pop(place))
        second.results.append(fence.results.pop(place))
    others = [node for node in nodes if node not in sending]
    middle = others.index(next(link for link in links if link.inputs[0] in second.results))
    early, put_off = _needed_and_not(others[:middle])
    # Without the pin, ptxas would do all that work between the first link and the second.
    return [*early, Node("pin", [], location=fence.location), *put_off, *sending, second, *others[middle:]]


def _needed_and_not(nodes: list[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes with effects and all that they need; and the rest."""
    taken: set[Value] = set()
    needed, rest = [], []
    for node in reversed(nodes):
        if (node.op in PURE or node.op == "reduce") and taken.isdisjoint(node.results):
            rest.append(node)
        else:
            needed.append(node)
            taken.update(node.uses())
    return needed[::-1], rest[::-1]
