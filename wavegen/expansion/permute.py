"""A conversion between lanes: two rounds, in each of which every lane sends one word and takes one.

A lane holds its elements in pairs that differ in the entering bit, and wants pairs that differ in the leaving bit. In
the first round it sends the element whose two bits are equal, and in the second the other.
"""

from __future__ import annotations

from collections.abc import Callable

from wavegen.ir import DType, Node, Value, Vector, i32
from wavegen.layout.layout import Coordinate, Layout, layout_of
from wavegen.layout.permutation import Bit, find_permutation

from .fragments import Element, FragmentBuilder, Fragments

_WORD_BYTES = 4

Picker = Callable[[list[Value], tuple[int, ...]], Value]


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
        condition = builder.apply("ne", bit, 0)
        return builder.select(condition, b, a), builder.select(condition, a, b)

    def as_word(places: list[Coordinate]) -> Value:
        vector = source.take(builder, old.dims, places)
        return vector if per_word == 1 else builder.emit("reinterpret", [vector], Vector(i32))

    given, taken = _pairs(old, plan.entering), _pairs(new, plan.leaving)
    positions, elements = list(given), dict[Coordinate, Element]()
    swapped_from: dict[Value, tuple[Value, ...]] = {}
    for start in range(0, len(positions), per_word):
        group = (positions[start : start + per_word] * per_word)[:per_word]
        sent = swapped_if(held, *(as_word([given[position][side] for position in group]) for side in (0, 1)))
        received = tuple(builder.emit("permute", [word, partner], word.type) for word, partner in zip(sent, partners))
        words = swapped_if(wanted, *received)
        if per_word == _WORD_BYTES:  # beside 8-bit MMAs, the selects' time shows
            swapped_from.update(dict.fromkeys(words, received))
        for side, word in enumerate(words):
            elements.update((taken[position][side], (word, index)) for index, position in enumerate(group))
    if per_word == 1:
        return Fragments(new.dims, elements)

    def pick(pair: list[Value], numbers: tuple[int, ...]) -> Value:
        """Bytes of two words that were swapped come straight from the unswapped, by a pick that differs among lanes."""
        if pair[0] is pair[1] or (sources := swapped_from.get(pair[0])) != swapped_from.get(pair[1], ()):
            return builder.emit("pick_bytes", pair, Vector(i32), bytes=numbers)
        ordered = sources if pair == list(swapped_if(wanted, *sources)) else sources[::-1]
        change = sum(((number ^ _WORD_BYTES) - number) << 4 * place for place, number in enumerate(numbers))
        return builder.emit("pick_bytes", [*ordered, builder.mul(wanted, change)], Vector(i32), bytes=numbers)

    vectors = (_packed(builder, [elements[at] for at in piece], node.result.dtype, pick) for piece in new.fragments)
    return Fragments.of(new.dims, new.fragments, vectors)


def _packed(builder: FragmentBuilder, elements: list[Element], dtype: DType, pick: Picker) -> Value:
    """A vector of narrow numbers that lie in words. LLVM would take the words apart, to put them together again."""
    parts = [(word, index * dtype.bytes + byte) for word, index in elements for byte in range(dtype.bytes)]
    words = []
    for start in range(0, len(parts), _WORD_BYTES):
        wanted = (parts[start : start + _WORD_BYTES] * _WORD_BYTES)[:_WORD_BYTES]
        while len(sources := list(dict.fromkeys(word for word, _ in wanted))) > 1 or wanted != _bytes_of(sources[0]):
            pair = (sources * 2)[:2]
            numbers = tuple(_WORD_BYTES * pair.index(word) + byte if word in pair else 0 for word, byte in wanted)
            picked = pick(pair, numbers)
            wanted = [new if old[0] in pair else old for old, new in zip(wanted, _bytes_of(picked))]
        words.append(wanted[0])
    return builder.emit("reinterpret", [builder.gather(words)], Vector(dtype, len(elements)))


def _bytes_of(word: Value) -> list[Element]:
    return [(word, byte) for byte in range(_WORD_BYTES)]
