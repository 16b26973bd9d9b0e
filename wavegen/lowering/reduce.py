"""A reduction: a fold over registers, then butterfly shuffles over lanes, whose number does not grow with the tile."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.expansion.reduce import GROUPS
from wavegen.ir import Node, Value, Vector, boolean, i32
from wavegen.ir.attributes import KIND, LANES, SOURCES

from .machine import MachineBuilder

_LONGEST_CHAIN = 8  # a longer vector is halved first, so that independent ops hide each other's latency


def _fold(machine: MachineBuilder, kind: str, elements: list[Value]) -> Value:
    choice = machine.build(elements).made_by("select") if kind == "or" else None
    if choice and choice.inputs[1].made_by("splat") and choice.inputs[2].constant == 0:
        # As in the scan of a mask, whose bytes are then tested a word at a time.
        some = machine.emit("reduce", choice.inputs[:1], Vector(boolean), kind=kind)
        return machine.select(some, machine.extract(choice.inputs[1], 0), 0)
    while len(elements) > _LONGEST_CHAIN and len(elements) % 2 == 0:
        halves = machine.build(elements[::2]), machine.build(elements[1::2])
        elements = machine.elements(machine.apply(kind, *halves))
    if len(elements) == 1:
        return elements[0]
    return machine.emit("reduce", [machine.build(elements)], Vector(elements[0].dtype), kind=kind)


def _shuffled(machine: MachineBuilder, value: Value, distance: int) -> Value:
    if value.dtype == boolean:
        return machine.apply("ne", _shuffled(machine, machine.cast(value, i32), distance), 0)
    return machine.emit("shuffle", [value], value.type, distance=distance)


def lower_reduce(machine: MachineBuilder, node: Node, inputs: Sequence[Value]) -> Value:
    kind, groups, count = node[KIND], node[GROUPS], node[SOURCES]
    combined = inputs[0]
    for source in inputs[1:count]:
        combined = machine.apply(kind, combined, source)
    elements = machine.elements(combined)
    totals = [
        _fold(machine, kind, [element for element, group in zip(elements, groups) if group == output])
        for output in range(node.result.length)
    ]
    for distance in node[LANES]:
        totals = [machine.apply(kind, total, _shuffled(machine, total, distance)) for total in totals]
    result = machine.build(totals)
    return machine.apply(kind, inputs[count], result) if len(inputs) > count else result
