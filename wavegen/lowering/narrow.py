"""Arithmetic on narrow numbers, several to a register.

Every earlier level computes in 32 bits, and casts each result back. Such a cast becomes work on the narrow numbers
themselves wherever that gives the same bits:

- A sum, difference or product of two 16-bit floats. An f32 has over twice their digits, so rounding to it first never
  changes the result.
- Masks and shifts of bytes, which work on whole words.
- A small integer as a float. Written into the last digits of a *carrier*, a float whose last digit is worth 1, it
  gives the carrier plus that integer. In bf16, 128 is 0x4300 and 128 + 5 is 0x4305.
  Taking another small integer off costs nothing, since the carrier is taken off with it.
- An f4e2m1 as a 16-bit float, whose bits it is moved into.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from wavegen.ir import DType, Value, Vector, bf16, f4e2m1, f8e8m0, f16, f32, i8, i32
from wavegen.ir.analysis import derive
from wavegen.ir.folding import as_dtype
from wavegen.ir.types import FLOAT8

from .machine import MachineBuilder
from .provenance import WORD_BITS, Field, Place, field_of
from .words import Words

_CARRIERS = {bf16: (2**7, 0x4300), f16: (2**10, 0x6400), f32: (2**23, 0x4B000000)}  # each one's value and bits
_EACH_BYTE, _EACH_HALF = 0x01010101, 0x00010001
_BIASES = {bf16: 127, f16: 15}


@dataclass(frozen=True)
class _SmallIntegers:
    """Each is `bias` plus a field of up to a byte. The fields differ only in their starts."""

    fields: Sequence[Field]
    bias: int


def _rearranged(value: Value) -> list[Value]:
    node = value.made_by("extract", "build", "splat")
    return node.inputs if node else []


def _reach(value: Value, of_parts: list[float]) -> float:
    if value.constant is not None and float(value.constant).is_integer():
        return abs(value.constant)
    return max(of_parts, default=math.inf)


class NarrowArithmetic:
    def __init__(self, machine: MachineBuilder) -> None:
        self.machine, self.words = machine, Words(machine)
        self.sources: dict[Value, Value] = {}  # the integer or the f4e2m1 behind each f32 that was cast from one
        self.carried: dict[Value, tuple[Value, float]] = {}  # halves that are carriers less a number
        self.reach: dict[Value, float] = {}  # of halves that are whole, the greatest magnitude; else infinity

    def cast(self, value: Value, dtype: DType) -> Value | None:
        """The value in that dtype, if there is a quicker way to it than the plain cast."""
        if value.constant is not None:
            return None
        if value.dtype == f32 and dtype.is_float and dtype.bytes == 2:
            return self._exactly(value, dtype) or self._packed(value, dtype)
        if value.dtype.kind == "int" and dtype == f32:
            # Wider integers have an instruction of their own, which is quick.
            small = self._small_integers(value) if value.dtype.bytes == 1 else None
            in_bytes = small and all(field.start.value.dtype.bytes == 1 for field in small.fields)
            result = self._floats(small, f32) if small and in_bytes else self.machine.cast(value, f32)
            self.sources[result] = value
            return result
        if value.dtype == f4e2m1:
            result = self.machine.cast(self._from_e2m1(value, f16) or value, f32)
            self.sources[result] = value
            return result
        is_cut = value.dtype.kind == dtype.kind == "int" and dtype.bytes <= min(value.dtype.bytes, 2)
        return self._in_words(value, dtype) if is_cut and value.length * dtype.bytes % 4 == 0 else None

    # Floats of 16 bits.

    def _exactly(self, value: Value, dtype: DType) -> Value | None:
        """An f32 in a narrower dtype, if that is known to hold it."""
        machine, type = self.machine, value.type.of(dtype)
        if value.constant is not None:
            return machine.constant(value.constant, type) if as_dtype(value.constant, dtype) == value.constant else None
        if source := self.sources.get(value):
            if source.dtype == f4e2m1:
                return self._from_e2m1(source, dtype)
            small = self._small_integers(source)
            return self._floats(small, dtype) if small else None
        if cast := value.made_by("cast"):
            (source,) = cast.inputs
            if (source.dtype, dtype) == (f8e8m0, bf16):
                return machine.cast(value, dtype)
            is_direct = source.dtype in FLOAT8 and dtype == f16 and machine.job.target.float8_casts
            if is_direct:
                return self._from_float8(source)
            return source if source.dtype == dtype else None
        node = value.made_by("extract", "build", "splat")
        parts = self._all_exactly(node.inputs, dtype) if node else None
        return machine.emit(node.op, parts, type, **node.attrs) if node and parts else None

    def _from_float8(self, value: Value) -> Value:
        """Bytes that came in less than words are cast in pairs, or they would first be put together into words."""
        machine, parts = self.machine, _rearranged(value)
        vectors = [vector for part in parts for vector in _rearranged(part) or [part]]
        if len(parts) <= 2 or len(parts) % 2 or any(vector.length > 2 for vector in vectors):
            return machine.cast(value, f16)
        pairs = (machine.cast(machine.build(parts[first : first + 2]), f16) for first in range(0, len(parts), 2))
        return machine.build([half for pair in pairs for half in machine.elements(pair)])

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
        if not (node and operands):
            return None
        return (node.op != "mul" and self._with_carrier(node.op, *operands)) or self._compute(node.op, *operands)

    def _with_carrier(self, op: str, a: Value, b: Value) -> Value | None:
        """A sum or a difference of small integers, where `b` and the number that `a` lacks have an exact sum."""
        if a not in self.carried:
            return None
        (carriers, number), limit = self.carried[a], 2 * _CARRIERS[a.dtype][0]
        reach = derive(b, _rearranged, _reach, self.reach)
        if abs(number) + reach > limit or self.reach[a] + reach > limit:
            return None
        if b.constant is not None:
            total = number + (b.constant if op == "sub" else -b.constant)
            return self._less(carriers, total, self.reach[a] + reach)
        offset = self._compute("add" if op == "sub" else "sub", self.machine.constant(number, b.type), b)
        return self._compute("sub", carriers, offset)

    def _less(self, carriers: Value, number: float, reach: float) -> Value:
        result = self._compute("sub", carriers, number)
        self.carried[result], self.reach[result] = (carriers, number), reach
        return result

    def _compute(self, op: str, a: Value, b: Value | float) -> Value:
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
        fields = [field for bits in self.words.bits[value] if (field := field_of(bits, unsigned)) and field.width <= 8]
        alike = len(fields) == value.length and len({field.limits for field in fields}) == 1
        return fields if alike else None

    def _floats(self, integers: _SmallIntegers, dtype: DType) -> Value:
        fields, (carrier, _) = integers.fields, _CARRIERS[dtype]
        least, greatest = fields[0].limits

        def carried(mask: int, flip: int) -> Value:
            """The carrier plus `(field & mask) ^ flip`."""
            count, starts = 4 // dtype.bytes, [field.start for field in fields]
            words = [self._carrying(starts[at : at + count], dtype, mask, flip) for at in range(0, len(starts), count)]
            return self.words.vector(words, dtype, len(fields))

        if (mask := greatest - least) < carrier:  # with its sign bit flipped, a field counts from its least value
            reach = max(abs(least + integers.bias), abs(greatest + integers.bias))
            return self._less(carried(mask, -least), carrier - least - integers.bias, reach)
        # bf16 has seven digits. An eighth doubles the carrier, so it can be taken off as a sign bit would be.
        top, flip = (mask + 1) // 2, 0 if least else (mask + 1) // 2
        return self._compute("add", self._compute("sub", carried(top - 1, 0), carried(top, flip)), flip + integers.bias)

    def _carrying(self, starts: Sequence[Place], dtype: DType, mask: int, flip: int) -> Value:
        """A word of carriers, each with one of the fields that start at these places."""
        machine, (_, pattern) = self.machine, _CARRIERS[dtype]
        if dtype != f32:
            numbers = (machine.constant(half * _EACH_HALF) for half in (mask, pattern | flip))
            halves = self.words.in_halves(starts[0], starts[-1], mask.bit_length())
            return machine.emit("and_xor", [halves, *numbers], Vector(i32))
        word, number = self.words.byte_at(starts[0])  # its other bytes share the mask
        word = word if mask == 0xFF else machine.apply("and", word, mask * _EACH_BYTE)
        return self.words.pick(
            machine.apply("xor", word, flip * _EACH_BYTE), machine.constant(pattern), number, 5, 6, 7
        )

    # Bytes.

    def _in_words(self, value: Value, dtype: DType) -> Value | None:
        bits = [bit for element in self.words.bits[value] for bit in element[: 8 * dtype.bytes]]
        if dtype.bytes == 2 and any(isinstance(bit, Place) and bit.value.dtype.bytes > 2 for bit in bits):
            return None  # LLVM would compute that value in 16 bits, which ptxas gets wrong
        words = [self.words.assembled(bits[first : first + WORD_BITS]) for first in range(0, len(bits), WORD_BITS)]
        return self.words.vector(list(filter(None, words)), dtype, value.length) if all(words) else None

    # Floats of four bits.

    def _from_e2m1(self, value: Value, dtype: DType) -> Value | None:
        """As the last bits of a half's exponent and the first of its fraction, they are too small by its bias."""
        fraction, words = _CARRIERS[dtype][0].bit_length() - 1, []
        halves = [
            [*[0] * (fraction - 1), *code[:3], *[0] * (13 - fraction), code[3]] for code in self.words.bits[value]
        ]
        for first in range(0, len(halves), 2):
            bits = [bit for half in halves[first : first + 2] for bit in half]
            words.append(self.words.spread(bits) or self.words.assembled(bits))
        if not all(words):
            return None
        small = self.words.vector(list(filter(None, words)), dtype, value.length)
        return self._compute("mul", small, 2 ** (_BIASES[dtype] - 1))
