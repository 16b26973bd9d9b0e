"""Fetching elements of any dtype from another lane, where the machine moves only words."""

from __future__ import annotations

from collections.abc import Sequence

from wavegen.ir import Node, Value, Vector, boolean, f32, i8, i16, i32, i64
from wavegen.ir.attributes import DIM
from wavegen.layout.layout import layout_of
from wavegen.targets import Target

from .fragments import Element, FragmentBuilder, Fragments

_WORD_BYTES = 4


def from_lane(builder: FragmentBuilder, elements: Sequence[Element], lane: Value, target: Target) -> list[Element]:
    """What the lane that each lane names holds in these registers. Narrow numbers share a word where they can."""
    dtype = elements[0][0].dtype
    if not (dtype.bytes < _WORD_BYTES and dtype != boolean and target.packed_arithmetic):
        return [(_scalar_from_lane(builder, builder.gather([element]), lane), 0) for element in elements]
    fetched: list[Element] = []
    for start in range(0, len(elements), count := _WORD_BYTES // dtype.bytes):
        vector = builder.gather(elements[start : start + count])
        word = _scalar_from_lane(builder, builder.emit("reinterpret", [vector], Vector(i32)), lane)
        vector = builder.emit("reinterpret", [word], vector.type)
        fetched += [(vector, index) for index in range(vector.length)]
    return fetched


def expand_hand_round(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], target: Target) -> Fragments:
    (source, position), old, new = inputs, layout_of(node.inputs[0].tile), layout_of(node.result.tile)
    axis, places = old.dims.index(node[DIM]), [place for piece in new.fragments for place in piece]
    lane = builder.add(builder.sub(builder.id_of("lane"), builder.position(old, node[DIM])), position.take(builder))
    elements = [source.elements[(*place[:axis], 0, *place[axis:])] for place in places]
    return Fragments(new.dims, dict(zip(places, from_lane(builder, elements, lane, target))))


def joined(builder: FragmentBuilder, low: Value, high: Value) -> Value:
    """The i64 that two words make."""
    low, high = builder.cast(low, i64), builder.cast(high, i64)
    return builder.apply("or", builder.apply("shl", high, 32), builder.apply("and", low, 2**32 - 1))


def _scalar_from_lane(builder: FragmentBuilder, scalar: Value, lane: Value) -> Value:
    dtype = scalar.dtype
    if dtype == i64:
        words = (builder.cast(part, i32) for part in (scalar, builder.apply("shr", scalar, 32)))
        return joined(builder, *(_scalar_from_lane(builder, word, lane) for word in words))
    if dtype.is_float and dtype.is_narrow:  # a cast might change a NaN's bits
        bits = builder.emit("bitcast", [scalar], Vector(i8 if dtype.bytes == 1 else i16))
        return builder.emit("bitcast", [_scalar_from_lane(builder, bits, lane)], scalar.type)
    word = builder.cast(scalar, f32 if dtype.is_float else i32)
    word = builder.emit("permute", [word, lane], word.type)
    return builder.apply("ne", word, 0) if dtype == boolean else builder.cast(word, dtype)
