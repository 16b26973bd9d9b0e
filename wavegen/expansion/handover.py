"""Tiles that the leader sends to its followers. Each warpgroup has the buffers to itself during its turn."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node, Value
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
