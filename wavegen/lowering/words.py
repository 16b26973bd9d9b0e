"""Puts bits whose provenance is known into new words, in few instructions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from wavegen.ir import DType, Value, Vector, i32

from .machine import MachineBuilder
from .provenance import WORD_BITS, Bit, Place, Provenance

_MOST_MOVES = 5  # masked shifts for one word, as a signed `>> 4` takes; with more, single bytes are as quick
_HALF_BITS = WORD_BITS // 2
_ZERO_BYTE = 4  # the first of the second word that `pick` takes, where that is 0


def _in_one_byte(places: Sequence[Place]) -> bool:
    return len({(place.value, place.position // 8) for place in places}) == 1


class Words:
    def __init__(self, machine: MachineBuilder) -> None:
        self.machine, self.bits = machine, Provenance()

    def pick(self, a: Value, b: Value, *numbers: int) -> Value:
        return self.machine.emit("pick_bytes", [a, b], Vector(i32), bytes=numbers)

    def vector(self, words: Sequence[Value], dtype: DType, length: int) -> Value:
        return self.machine.emit("reinterpret", [self.machine.build(words)], Vector(dtype, length))

    def _word(self, place: Place) -> Value:
        """The one that holds a bit."""
        machine, value = self.machine, place.value
        type = Vector(i32, -(-value.length * value.dtype.bytes // 4))
        words = value if value.type == type else machine.emit("reinterpret", [value], type)
        return machine.extract(words, place.position // WORD_BITS)

    def byte_at(self, place: Place) -> tuple[Value, int]:
        """A word in which a byte starts with that bit, and the byte's number."""
        number, shift = divmod(place.position % WORD_BITS, 8)
        return self.machine.apply("shr", self._word(place), shift), number

    def _lone_byte(self, place: Place) -> Value | None:
        """The byte that holds a bit, above which the word is zero, if that costs no more than its own word does."""
        machine, value, (index, bit) = self.machine, place.value, divmod(place.position, WORD_BITS)
        if value.length == value.dtype.bytes == 1:
            return self._word(place)
        if not (value.dtype == i32 and bit < 8 and (shift := value.made_by("shr"))):
            return None
        if any(self.bits[shift.inputs[1]][index][:3]):
            return None
        word, count = (machine.extract(operand, index) for operand in shift.inputs)  # a shift by whole bytes
        operands = [word, machine.constant(0), machine.apply("shr", count, 3)]
        return machine.emit("pick_bytes", operands, Vector(i32), bytes=(0, *[_ZERO_BYTE] * 3))

    def in_halves(self, first: Place, last: Place, width: int) -> Value:
        """A word whose halves start with these bits. Shifts come last, so that a byte's fields share what is before."""
        machine, shift, other_shift = self.machine, first.position % 8, last.position % 8
        ends = [Place(place.value, place.position + step) for place in (first, last) for step in (0, width - 1)]
        if last == (first.value, first.position + _HALF_BITS) and first.position % WORD_BITS < _HALF_BITS:
            return machine.apply("shr", self._word(first), first.position % WORD_BITS)
        if shift == other_shift:
            low, high = (place.position % WORD_BITS // 8 for place in (first, last))
            pair = self.pick(self._word(first), self._word(last), low, low + 1, 4 + high, min(5 + high, 7))
        elif _in_one_byte(ends) and (byte := self._lone_byte(first)):  # one product makes both copies
            pair = machine.mul(byte, 1 + (1 << 16 + shift - other_shift))
        else:
            (word, low), (other, high) = self.byte_at(first), self.byte_at(last)
            return self.pick(word, other, low, low, 4 + high, 4 + high)
        return machine.apply("shr", pair, shift)

    def assembled(self, bits: Sequence[Bit]) -> Value | None:
        """A word with these bits. Those that move equally far from one word take one shift and one mask."""
        machine = self.machine
        masks: dict[tuple[Value, int], int] = defaultdict(int)
        for position, bit in enumerate(bits):
            if isinstance(bit, Place):
                masks[self._word(bit), position - bit.position % WORD_BITS] |= 1 << position
        if len(masks) > _MOST_MOVES or len({word for word, _ in masks}) > 2:
            return None
        moved = (machine.apply("shl" if distance > 0 else "shr", word, abs(distance)) for word, distance in masks)
        masked = map(partial(machine.apply, "and"), moved, masks.values())
        return reduce(partial(machine.apply, "or"), masked, self._ones(bits))

    def spread(self, bits: Sequence[Bit]) -> Value | None:
        """The same, where they all move up from one byte. A product makes as many copies of it as do not overlap."""
        machine, places = self.machine, {at: bit for at, bit in enumerate(bits) if isinstance(bit, Place)}
        if not _in_one_byte(list(places.values())) or any(at < bit.position % 8 for at, bit in places.items()):
            return None
        masks: dict[int, int] = defaultdict(int)
        for at, bit in places.items():
            masks[at - bit.position % 8] |= 1 << at
        first, word = places[min(places)], self._ones(bits)
        number = first.position % WORD_BITS // 8
        byte = self._lone_byte(first) or self.pick(self._word(first), machine.constant(0), number, *[_ZERO_BYTE] * 3)
        while masks:
            factor = mask = 0
            for distance in sorted(masks):
                if factor << 8 < 2 << distance:
                    factor, mask = factor | 1 << distance, mask | masks.pop(distance)
            word = machine.emit("and_xor", [machine.mul(byte, factor), machine.constant(mask), word], Vector(i32))
        return word

    def _ones(self, bits: Sequence[Bit]) -> Value:
        return self.machine.constant(sum(1 << position for position, bit in enumerate(bits) if bit == 1))
