"""Where each bit of an integer comes from.

Masks, shifts and casts only move bits about. So the four low bits of `(q >> 4) & 15` are known to be bits 4 to 7 of
`q`, and the rest to be 0, however the author spelled that. A bit that nothing is known of comes from its own value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from wavegen.ir import DType, Node, Value, f4e2m1
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import INDEX

WORD_BITS = 32


class Place(NamedTuple):
    """Positions count through a whole vector, from the lowest bit of its first element."""

    value: Value
    position: int


Bit = int | Place  # 0, 1, or a copy of another
Bits = Sequence[Bit]  # of one element, the lowest first
_Rule = Callable[..., Sequence[Bit | None]]  # None for a bit that is not known; the high ones may be left out


@dataclass(frozen=True)
class Field:
    """A number that is `width` neighbouring bits of one word."""

    start: Place
    width: int
    signed: bool

    @property
    def limits(self) -> tuple[int, int]:
        least = -(1 << self.width - 1) if self.signed else 0
        return least, least + (1 << self.width) - 1


def field_of(bits: Bits, is_unsigned: bool = False) -> Field | None:
    bits = [*bits, 0] if is_unsigned else bits
    first = bits[0]
    if not isinstance(first, Place):
        return None
    room = range(min(len(bits), WORD_BITS - first.position % WORD_BITS))
    width = len(list(takewhile(lambda step: bits[step] == (first.value, first.position + step), room)))
    rest = set(bits[width:])
    if rest <= {bits[width - 1]}:
        return Field(first, width, signed=True)
    return Field(first, width, signed=False) if rest == {0} else None


def _number(bits: Bits) -> int | None:
    """Taken as unsigned."""
    known = [bit << position for position, bit in enumerate(bits) if isinstance(bit, int)]
    return sum(known) if len(known) == len(bits) else None


def _from_number(number: int, width: int) -> list[Bit]:
    return [number >> position & 1 for position in range(width)]


def _low_zeros(bits: Bits) -> int:
    return len(list(takewhile(lambda bit: bit == 0, bits)))


def _exponent(bits: Bits) -> int | None:
    """Of a power of two."""
    number = _number(bits)
    return number.bit_length() - 1 if number and number.bit_count() == 1 else None


def _and(a: Bits, b: Bits) -> list[Bit | None]:
    return [0 if 0 in (x, y) else y if x == 1 else x if y == 1 else None for x, y in zip(a, b)]


def _or(a: Bits, b: Bits) -> list[Bit | None]:
    return [y if x == 0 else x if y == 0 else 1 if 1 in (x, y) else None for x, y in zip(a, b)]


def _add(a: Bits, b: Bits) -> list[Bit]:
    """Up to the first place whose sum is not known."""
    bits: list[Bit] = []
    carry = 0
    for x, y in zip(a, b):
        if isinstance(x, int) and isinstance(y, int):
            carry, bit = divmod(x + y + carry, 2)
            bits.append(bit)
        elif 0 in (x, y) and not carry:
            bits.append(x or y)
        else:
            break
    return bits


def _sub(a: Bits, b: Bits) -> list[Bit]:
    return _from_number(x - y, len(a)) if (x := _number(a)) is not None and (y := _number(b)) is not None else []


def _mul(a: Bits, b: Bits) -> Bits:
    if (x := _number(a)) is not None and (y := _number(b)) is not None:
        return _from_number(x * y, len(a))
    for factor, other in ((a, b), (b, a)):
        if (count := _exponent(factor)) is not None:
            return [*[0] * count, *other]
    return [0] * (_low_zeros(a) + _low_zeros(b))


def _shl(a: Bits, b: Bits) -> Bits:
    return [] if (count := _number(b)) is None or count >= len(a) else [*[0] * count, *a]


def _shr(a: Bits, b: Bits) -> Bits:
    return [] if (count := _number(b)) is None or count >= len(a) else [*a[count:], *[a[-1]] * count]


def _ult(a: Bits, b: Bits) -> Bits:
    bound, greatest = _number(b), sum(1 << position for position, bit in enumerate(a) if bit)
    return [1] if bound is not None and greatest < bound else []


def _cast(a: Bits, source: DType) -> list[Bit | None]:
    """A bool is no part of any word, so no bit is said to come from one."""
    if source.kind == "bool":
        return [None, *[0] * 2 * WORD_BITS]
    return [*a, *[0 if source.is_unsigned else a[-1]] * 2 * WORD_BITS]


_ELEMENTWISE: dict[str, _Rule] = {
    "and": _and,
    "or": _or,
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "shl": _shl,
    "shr": _shr,
    "ult": _ult,
    "bitcast": lambda a: a,
    "select": lambda condition, a, b: a if condition[0] == 1 else [],
}


def _width(value: Value) -> int:
    return 1 if value.dtype.kind == "bool" else 8 * value.dtype.bytes


def _operands(value: Value) -> list[Value]:
    node = value.made_by(*_ELEMENTWISE, "cast", "extract", "build", "splat", "reinterpret")
    if node and node.op in ("extract", "build", "splat") and value.dtype == f4e2m1:
        return node.inputs
    return node.inputs if node and not any(operand.dtype.is_float for operand in node.inputs) else []


def _known(node: Node, operands: list[list[Bits]]) -> Sequence[Sequence[Bit | None]]:
    if node.op == "cast" and node.result.dtype.is_float:
        return [[]] * node.result.length
    if node.op == "cast":
        return [_cast(element, node.inputs[0].dtype) for element in operands[0]]
    if node.op == "extract":
        return [operands[0][node[INDEX]]]
    if node.op in ("build", "splat"):
        return [scalar[0] for scalar in operands] * (node.result.length // len(operands))
    if node.op == "reinterpret":
        bits, width = [bit for element in operands[0] for bit in element], _width(node.result)
        return [bits[index * width : (index + 1) * width] for index in range(node.result.length)]
    return list(map(_ELEMENTWISE[node.op], *operands))


def _elements(value: Value, operands: list[list[Bits]]) -> list[Bits]:
    width = _width(value)
    if value.constant is not None and not value.dtype.is_float:
        return [_from_number(int(value.constant), width)] * value.length
    elements: list[Bits] = []
    for index, known in enumerate(_known(value.node, operands) if value.node and operands else [[]] * value.length):
        padded = zip(range(index * width, (index + 1) * width), [*known, *[None] * width])
        elements.append([Place(value, position) if bit is None else bit for position, bit in padded])
    return elements


class Provenance:
    def __init__(self) -> None:
        self.known: dict[Value, list[Bits]] = {}

    def __getitem__(self, value: Value) -> list[Bits]:
        """The bits of each element."""
        return derive(value, _operands, _elements, self.known)
