"""Philox4x32-10, with each block of 128 bits computed once where the layout allows.

The low bits of an element's last counter number its *piece* of the block. Each such bit is one of three kinds:

- It tells a thread's registers apart, and so is known here.
- It tells lanes apart. Two lanes then need half each of the same two blocks. So each computes one, and they trade
  halves. After that, this bit of a piece's number says which block it is from. The blocks that go round are a *bundle*.
- It is known only at run time, and the half that it does not pick is wasted.

Neighbours that do not start at a known place in a block have a *window* instead: the 128 bits from their first piece
on, cut from two blocks.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from wavegen.ir import Node, Value, i32, i64
from wavegen.ir.attributes import BITS
from wavegen.layout.layout import Coordinate, Layout, layout_of
from wavegen.simplify.random import BLOCK_BITS, STRETCH, Stretch
from wavegen.targets import Target

from .fragments import Element, FragmentBuilder, Fragments
from .lanes import joined

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD_BITS = 32
_WORD = 2**_WORD_BITS - 1

Words = list[Value]


def _philox(builder: FragmentBuilder, key: Words, counter: Words) -> Words:
    for _ in range(_ROUNDS):
        (high0, low0), (high1, low1) = (
            (builder.apply("mulhi", word, multiplier), builder.mul(word, multiplier))
            for word, multiplier in zip(counter[::2], _MULTIPLIERS)
        )
        first, third = (
            builder.apply("xor", builder.apply("xor", high, word), part)
            for high, word, part in zip((high1, high0), counter[1::2], key)
        )
        counter, key = [first, low1, third, low0], list(map(builder.add, key, _KEY_STEPS))
    return counter


def _low_bits(layout: Layout, dim: str, length: int) -> tuple[list[int], dict[int, int]]:
    """Of the bits below a length, those that pick a register, and the strides of those that pick a lane."""
    registers, lanes, bit = [], {}, 0
    for digit in reversed(layout[dim]):
        size = math.gcd(digit.size, length >> bit)
        for step in range(size.bit_length() - 1):
            if digit.owner == "register":
                registers.append(bit)
            elif digit.owner == "lane":
                lanes[bit] = digit.stride << step
            bit += 1
        if size < digit.size:
            break
    return registers, lanes


class _Drawer:
    def __init__(self, builder: FragmentBuilder, node: Node, target: Target) -> None:
        self.builder, self.target, self.layout, self.bits = builder, target, layout_of(node.result.tile), node[BITS]
        self.piece_bits = (BLOCK_BITS // self.bits).bit_length() - 1
        stretch = node.get(STRETCH, Stretch("", 1, aligned=True))
        self.dim = stretch.dim
        self.in_registers, in_lanes = _low_bits(self.layout, self.dim, stretch.length) if self.dim else ([], {})
        self.known = sum(1 << bit for bit in self.in_registers)
        blocks: dict[Coordinate, list[Coordinate]] = defaultdict(list)
        for place in (place for piece in self.layout.fragments for place in piece):
            block = self._offset(place) & ~self.known
            blocks[tuple(block if dim == self.dim else at for dim, at in zip(self.layout.dims, place))].append(place)
        # High bits first, since they part whole words, which are cheaper to trade.
        self.traded = sorted(in_lanes.items(), reverse=True)[: (len(blocks) - 1).bit_length()]
        self.in_windows = not stretch.aligned and bool(self.in_registers or self.traded)
        ordered, count = [sorted(places) for places in blocks.values()], 1 << len(self.traded)
        self.bundles = [ordered[start : start + count] for start in range(0, len(ordered), count)]

    def _offset(self, place: Coordinate) -> int:
        return self.layout.offsets(self.dim)[place[self.layout.dims.index(self.dim)]] if self.dim else 0

    def _has(self, number: Value, mask: int) -> Value:
        return self.builder.apply("ne", self.builder.apply("and", number, mask), 0)

    def own_input(self, source: Fragments, bundle: list[list[Coordinate]]) -> Value:
        """That of the block which this lane computes. A last bundle may be short, and then some compute one twice."""
        builder, count = self.builder, 1 << len(self.traded)
        options = [source.take(builder, self.layout.dims, block[:1]) for block in (bundle * count)[:count]]
        for _, stride in self.traded:
            is_second = self._has(builder.id_of("lane"), stride)
            options = [a if a is b else builder.select(is_second, b, a) for a, b in zip(options[::2], options[1::2])]
        return options[0]

    def _block_of(self, inputs: Words, last: Value) -> Words:
        builder, key, earlier = self.builder, inputs[:2], inputs[2:-1]
        number = builder.apply("and", builder.apply("shr", last, self.piece_bits), _WORD >> self.piece_bits)
        return _philox(builder, key, [number, *reversed(earlier), *[builder.constant(0, last.type)] * 3][:4])

    def window(self, inputs: Words) -> Words:
        builder, first = self.builder, inputs[-1]
        for bit, stride in self.traded:
            own = builder.mul(builder.digit(builder.id_of("lane"), stride, 2), 1 << bit)
            first = builder.sub(first, builder.gather([(own, 0)] * first.length))
        words = self._block_of(inputs, first) + self._block_of(inputs, builder.add(first, 1 << self.piece_bits))
        start = builder.mul(first, self.bits)
        for step in (step for step in (2, 1) if step * _WORD_BITS >= self.bits):
            skips = self._has(start, step * _WORD_BITS)
            words = [builder.select(skips, later, word) for word, later in zip(words, words[step:])]
        if self.bits >= _WORD_BITS:
            return words[:4]
        count = builder.cast(builder.apply("and", start, _WORD_BITS - 1), i64)
        return [builder.cast(builder.apply("shr", joined(builder, *pair), count), i32) for pair in pairwise(words)]

    def block(self, inputs: Words) -> Words:
        """With the halves that are picked at run time moved to where a bit of 0 would have them."""
        builder, last = self.builder, inputs[-1]
        words = self._block_of(inputs, last)
        for bit in reversed(range(self.piece_bits)):
            if bit in self.in_registers or bit in dict(self.traded):
                continue
            is_set, distance = self._has(last, 1 << bit), self.bits << bit
            if step := distance // _WORD_BITS:
                words = [x if at & step else builder.select(is_set, words[at | step], x) for at, x in enumerate(words)]
            else:
                count = builder.select(is_set, builder.constant(distance, last.type), 0)
                words = [builder.apply("shr", word, count) for word in words]
        return words

    def trade(self, words: Words, bit: int, stride: int) -> Words:
        """The first lane gives the pieces whose number has the bit, for those of the second whose number lacks it."""
        builder, lane, distance = self.builder, self.builder.id_of("lane"), self.bits << bit
        is_second, partner, words = self._has(lane, stride), builder.apply("xor", lane, stride), list(words)
        if step := distance // _WORD_BITS:
            for at in (at for at in range(len(words)) if not at & step):
                a, b = words[at], words[at | step]
                taken = builder.emit("permute", [builder.select(is_second, a, b), partner], a.type)
                words[at], words[at | step] = builder.select(is_second, taken, a), builder.select(is_second, b, taken)
            return words
        lower = _WORD // (2**distance + 1)  # 0x0000FFFF or 0x00FF00FF
        given = builder.select(is_second, lower, ~lower)
        for at, word in enumerate(words):
            taken = self._swapped(builder.emit("permute", [word, partner], word.type), distance, lower)
            words[at] = builder.apply("xor", builder.apply("and", builder.apply("xor", word, taken), given), word)
        return words

    def _swapped(self, word: Value, distance: int, lower: int) -> Value:
        """Each piece in the place of the one that is `distance` bits away."""
        builder = self.builder
        if self.target.packed_arithmetic:
            order = tuple(byte ^ distance // 8 for byte in range(4))
            return builder.emit("pick_bytes", [word, word], word.type, bytes=order)
        down, up = builder.apply("shr", word, distance), builder.apply("and", word, lower)
        return builder.apply("or", builder.apply("and", down, lower), builder.apply("shl", up, distance))

    def piece(self, words: Words, block: int, place: Coordinate) -> Value:
        """`block` counts within the bundle."""
        builder = self.builder
        number = self._offset(place) & self.known
        number += sum((block >> rank & 1) << bit for rank, (bit, _) in enumerate(self.traded))
        at, start = divmod(number * self.bits, _WORD_BITS)
        if self.bits > _WORD_BITS:
            return joined(builder, *words[at : at + 2])
        return builder.apply("and", builder.apply("shr", words[at], start), 2**self.bits - 1)


def expand_random(builder: FragmentBuilder, node: Node, inputs: Sequence[Fragments], target: Target) -> Fragments:
    abreast = max(target.vector_bytes // 4 // target.lanes, 1)  # a thread that is alone computes vectors of blocks
    drawer, elements = _Drawer(builder, node, target), dict[Coordinate, Element]()
    for start in range(0, len(drawer.bundles), abreast):
        bundles = drawer.bundles[start : start + abreast]
        vectors = (drawer.window if drawer.in_windows else drawer.block)(
            [builder.gather([(drawer.own_input(source, bundle), 0) for bundle in bundles]) for source in inputs]
        )
        for index, bundle in enumerate(bundles):
            words = [builder.gather([(vector, index)]) for vector in vectors]
            for bit, stride in drawer.traded:
                words = drawer.trade(words, bit, stride)
            for block, places in enumerate(bundle):
                elements |= {place: (drawer.piece(words, block, place), 0) for place in places}
    return Fragments(drawer.layout.dims, elements)
