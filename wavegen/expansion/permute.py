"""A conversion between lanes: two rounds, in each of which every lane sends one word and takes one.

A lane holds its elements in pairs that differ in the entering bit, and wants pairs that differ in the leaving bit. In
the first round it sends the element whose two bits are equal, and in the second the other.
"""

from __future__ import annotations

from wavegen.ir import Node, Value
from wavegen.layout.layout import Coordinate, Layout, layout_of
from wavegen.layout.permutation import Bit, find_permutation

from .fragments import Element, FragmentBuilder, Fragments

_WORD_BYTES = 4


def _pairs(layout: Layout, bit: Bit) -> dict[tuple[int, ...], tuple[Coordinate, Coordinate]]:
    """The registers without the bit and with it, by the position of the first within the thread."""
    axis, weight = layout.dims.index(bit[0]), bit[1]
    places = {
        tuple(layout.offsets(dim)[at] for dim, at in zip(layout.dims, place)): place
        for piece in layout.fragments
        for place in piece
    }
    return {
        position: (place, places[(*position[:axis], position[axis] + weight, *position[axis + 1 :])])
        for position, place in places.items()
        if not position[axis] & weight
    }


def expand_permute(builder: FragmentBuilder, node: Node, source: Fragments, lanes: int) -> Fragments:
    old, new = layout_of(node.inputs[0].tile), layout_of(node.result.tile)
    plan = find_permutation(old, new, lanes)
    assert plan is not None
    lane, per_word = builder.id_of("lane"), _WORD_BYTES // node.result.dtype.bytes
    held, wanted = builder.digit(lane, plan.before[plan.leaving], 2), builder.digit(lane, plan.after[plan.entering], 2)
    first = builder.mul(wanted, plan.before[plan.leaving])
    for bit, stride in plan.before.items():
        if bit != plan.leaving:
            first = builder.mad(builder.digit(lane, plan.after[bit], 2), stride, first)
    partners = first, builder.apply("xor", first, plan.before[plan.leaving])

    def swapped_if(bit: Value, a: Value, b: Value) -> tuple[Value, Value]:
        condition = builder.gather([(builder.apply("ne", bit, 0), 0)] * per_word)
        return builder.select(condition, b, a), builder.select(condition, a, b)

    given, taken = _pairs(old, plan.entering), _pairs(new, plan.leaving)
    positions, elements = list(given), dict[Coordinate, Element]()
    for start in range(0, len(positions), per_word):
        word = (positions[start : start + per_word] * per_word)[:per_word]
        sides = (source.take(builder, old.dims, [given[position][side] for position in word]) for side in (0, 1))
        sent = swapped_if(held, *sides)
        received = (builder.emit("permute", [each, partner], each.type) for each, partner in zip(sent, partners))
        for side, vector in enumerate(swapped_if(wanted, *received)):
            elements.update((taken[position][side], (vector, index)) for index, position in enumerate(word))
    return Fragments(new.dims, elements)
