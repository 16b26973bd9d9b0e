"""Arithmetic on narrow numbers, several to a register.

Every earlier level computes in 32 bits, and casts each result back. Such a cast becomes work on the narrow numbers
themselves wherever that gives the same bits:

- A sum, difference or product of two 16-bit floats. An f32 has over twice their digits, so rounding to it first never
  changes the result.
- Masks and shifts of bytes, which work on whole words.
- A small integer as a float. Written into the last digits of a *carrier*, a float whose last digit is worth 1, it
  gives the carrier plus that integer. In bf16, 128 is 0x4300 and 128 + 5 is 0x4305.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

from wavegen.ir import DType, Value, Vector, bf16, f8e4m3, f16, f32, i8, i32
from wavegen.ir.folding import as_dtype

from .machine import MachineBuilder
from .provenance import WORD_BITS, Bit, Field, Place, Provenance, field_of

_CARRIERS = {bf16: (2**7, 0x4300), f16: (2**10, 0x6400), f32: (2**23, 0x4B000000)}  # each one's value and bits
_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
_MOST_MOVES = 5  # masked shifts for one word, as a signed `>> 4` takes; with more, single bytes are as quick


@dataclass(frozen=True)
class _SmallIntegers:
    """Each is `bias` plus a field of up to a byte. The fields differ only in their starts."""

    fields: Sequence[Field]
    bias: int


class NarrowArithmetic:
    def __init__(self, machine: MachineBuilder) -> None:
        self.machine, self.bits = machine, Provenance()
        self.integers: dict[Value, Value] = {}  # behind each f32 that was cast from one

    def cast(self, value: Value, dtype: DType) -> Value | None:
        """The value in that dtype, if there is a quicker way to it than the plain cast."""
        if value.constant is not None:
            return None
        if value.dtype == f32 and dtype.is_float and dtype.bytes == 2:
            return self._exactly(value, dtype) or self._packed(value, dtype)
        if value.dtype.kind == "int" and dtype == f32:
            # Wider integers have an instruction of their own, which is quick.
            small = self._small_integers(value) if value.dtype == i8 else None
            in_bytes = small and all(field.start.value.dtype == i8 for field in small.fields)
            result = self._floats(small, f32) if small and in_bytes else self.machine.cast(value, f32)
            self.integers[result] = value
            return result
        return self._bytes(value) if value.dtype.kind == "int" and dtype == i8 and value.length % 4 == 0 else None

    # Floats of 16 bits.

    def _exactly(self, value: Value, dtype: DType) -> Value | None:
        """An f32 in a narrower dtype, if that is known to hold it."""
        machine, type = self.machine, value.type.of(dtype)
        if value.constant is not None:
            return machine.constant(value.constant, type) if as_dtype(value.constant, dtype) == value.constant else None
        if value in self.integers:
            small = self._small_integers(self.integers[value])
            return self._floats(small, dtype) if small else None
        if cast := value.made_by("cast"):
            (source,) = cast.inputs
            is_direct = (source.dtype, dtype) == (f8e4m3, f16) and machine.job.target.float8_casts
            return machine.cast(source, dtype) if is_direct or source.dtype == dtype else None
        node = value.made_by("extract", "build", "splat")
        parts = self._all_exactly(node.inputs, dtype) if node else None
        return machine.emit(node.op, parts, type, **node.attrs) if node and parts else None

    def _all_exactly(self, values: Sequence[Value], dtype: DType) -> list[Value] | None:
        found = []
        for value in values:
            if not (narrow := self._exactly(value, dtype)):
                return None
            found.append(narrow)
        return found

    def _packed(self, value: Value, dtype: DType) -> Value | None:
        node = value.made_by("add", "sub", "mul")
        operands = self._all_exactly(node.inputs, dtype) if node else None
        return self._compute(node.op, *operands) if node and operands else None

    def _compute(self, op: str, a: Value, b: Value | int) -> Value:
        machine = self.machine
        if not b:
            return a
        b = b if isinstance(b, Value) else machine.constant(b, a.type)
        return machine.apply(op, a, b) if a.dtype == f32 else machine.emit("packed", [a, b], a.type, kind=op)

    # Small integers.

    def _small_integers(self, value: Value) -> _SmallIntegers | None:
        """With a bias they must fit in int8, and in each dtype on the way. So none wraps, and any float holds them."""
        inner, least = value, i8.limits[0]
        while (cast := inner.made_by("cast")) and cast.inputs[0].dtype.kind == "int":
            least, (inner,) = 0 if inner.dtype.is_unsigned else least, cast.inputs
        node = inner.made_by("add", "sub")
        if node and (number := node.inputs[1].constant) is not None and (fields := self._fields(node.inputs[0])):
            bias = number if node.op == "add" else -number
            if all(least <= limit + bias <= i8.limits[1] for limit in fields[0].limits):
                return _SmallIntegers(fields, bias)
        fields = self._fields(value)
        return _SmallIntegers(fields, 0) if fields else None

    def _fields(self, value: Value) -> list[Field] | None:
        unsigned = value.dtype.is_unsigned
        fields = [field for bits in self.bits[value] if (field := field_of(bits, unsigned)) and field.width <= 8]
        alike = len(fields) == value.length and len({field.limits for field in fields}) == 1
        return fields if alike else None

    def _floats(self, integers: _SmallIntegers, dtype: DType) -> Value:
        machine, fields, (carrier, _) = self.machine, integers.fields, _CARRIERS[dtype]
        least, greatest = fields[0].limits

        def carried(mask: int, flip: int) -> Value:
            """The carrier plus `(field & mask) ^ flip`."""
            count, starts = 4 // dtype.bytes, [field.start for field in fields]
            words = [self._carrying(starts[at : at + count], dtype, mask, flip) for at in range(0, len(starts), count)]
            return machine.emit("reinterpret", [machine.build(words)], Vector(dtype, len(fields)))

        if (mask := greatest - least) < carrier:  # with its sign bit flipped, a field counts from its least value
            return self._compute("sub", carried(mask, -least), carrier - least - integers.bias)
        # bf16 has seven digits. An eighth doubles the carrier, so it can be taken off as a sign bit would be.
        top, flip = (mask + 1) // 2, 0 if least else (mask + 1) // 2
        return self._compute("add", self._compute("sub", carried(top - 1, 0), carried(top, flip)), flip + integers.bias)

    def _carrying(self, starts: Sequence[Place], dtype: DType, mask: int, flip: int) -> Value:
        """A word of carriers, each with one of the fields that start at these places."""
        machine, (_, pattern) = self.machine, _CARRIERS[dtype]
        if dtype != f32:
            numbers = (machine.constant(half * _EACH_HALF) for half in (mask, pattern | flip))
            return machine.emit("and_xor", [self._in_halves(*starts), *numbers], Vector(i32))
        word, number = self._byte_at(starts[0])  # its other bytes share the mask
        word = word if mask == 0xFF else machine.apply("and", word, mask * _EACH_BYTE)
        return self._pick(machine.apply("xor", word, flip * _EACH_BYTE), machine.constant(pattern), number, 5, 6, 7)

    def _in_halves(self, first: Place, last: Place | None = None) -> Value:
        """A word whose halves start with these bits. Shifts come last, so that a byte's fields share what is before."""
        machine, last = self.machine, last or first
        shift, other_shift = first.position % 8, last.position % 8
        if shift == other_shift:
            low, high = (place.position % WORD_BITS // 8 for place in (first, last))
            pair = self._pick(self._word(first), self._word(last), low, low + 1, 4 + high, min(5 + high, 7))
        elif first.value is last.value and first.value.type == Vector(i8):  # one product makes both copies
            pair = machine.mul(self._word(first), 1 + (1 << 16 + shift - other_shift))
        else:
            (word, low), (other, high) = self._byte_at(first), self._byte_at(last)
            return self._pick(word, other, low, low, 4 + high, 4 + high)
        return machine.apply("shr", pair, shift)

    def _pick(self, a: Value, b: Value, *numbers: int) -> Value:
        return self.machine.emit("pick_bytes", [a, b], Vector(i32), bytes=numbers)

    # Bytes.

    def _word(self, place: Place) -> Value:
        """The one that holds a bit."""
        machine, value = self.machine, place.value
        type = Vector(i32, -(-value.length * value.dtype.bytes // 4))
        words = value if value.type == type else machine.emit("reinterpret", [value], type)
        return machine.extract(words, place.position // WORD_BITS)

    def _byte_at(self, place: Place) -> tuple[Value, int]:
        """A word in which a byte starts with that bit, and the byte's number."""
        number, shift = divmod(place.position % WORD_BITS, 8)
        return self.machine.apply("shr", self._word(place), shift), number

    def _bytes(self, value: Value) -> Value | None:
        bits = [bit for element in self.bits[value] for bit in element[:8]]
        words = [self._assembled(bits[first : first + WORD_BITS]) for first in range(0, len(bits), WORD_BITS)]
        if not all(words):
            return None
        return self.machine.emit("reinterpret", [self.machine.build(list(filter(None, words)))], value.type.of(i8))

    def _assembled(self, bits: Sequence[Bit]) -> Value | None:
        """A word with these bits. Those that move equally far from one word take one shift and one mask."""
        machine = self.machine
        masks: dict[tuple[Value, int], int] = defaultdict(int)
        for position, bit in enumerate(bits):
            if isinstance(bit, Place):
                masks[self._word(bit), position - bit.position % WORD_BITS] |= 1 << position
        if len(masks) > _MOST_MOVES or len({word for word, _ in masks}) > 2:
            return None
        ones = machine.constant(sum(1 << position for position, bit in enumerate(bits) if bit == 1))
        moved = (machine.apply("shl" if distance > 0 else "shr", word, abs(distance)) for word, distance in masks)
        return reduce(partial(machine.apply, "or"), map(partial(machine.apply, "and"), moved, masks.values()), ones)
