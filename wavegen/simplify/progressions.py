"""How an integer tile counts along one dim, and what divides it: the facts that make an access a vector.

The dim is cut into *stretches* of one length. With stretches of 8, `2 * iota + 65` is 65, 67, .., 79, then 81, 83, ..:
each has slope 2, and starts at 1 modulo 16.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace

from wavegen.ir import Node, Value
from wavegen.ir.analysis import derive
from wavegen.ir.attributes import DIM
from wavegen.ir.opcodes import POINTWISE
from wavegen.job import Job

from .access import ACCESS

_MODULUS = 128  # more than any vector spans. It divides the range of every integer, so wrapping keeps a remainder
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


@dataclass(frozen=True)
class Progression:
    slope: int
    modulus: int = 1  # a power of two
    remainder: int = 0  # of each stretch's first element

    @staticmethod
    def of(slope: int, modulus: int, start: int) -> Progression:
        modulus = math.gcd(modulus, _MODULUS)
        return Progression(slope, modulus, start % modulus)

    @staticmethod
    def constant(number: int) -> Progression:
        return Progression.of(0, _MODULUS, number)

    def plus(self, other: Progression, sign: int = 1) -> Progression:
        modulus = math.gcd(self.modulus, other.modulus)
        return Progression.of(self.slope + sign * other.slope, modulus, self.remainder + sign * other.remainder)

    def times(self, factor: int) -> Progression:
        return Progression.of(self.slope * factor, self.modulus * factor, self.remainder * factor)

    def multiple(self, less: int = 0) -> int:
        """The greatest power of two that is known to divide the first element, less a number."""
        return math.gcd(self.modulus, self.remainder - less)


_STEADY = Progression(0)


class Progressions:
    """Gives None for a value of which nothing is known."""

    def __init__(self, job: Job, dim: str, length: int) -> None:
        self.job, self.dim, self.length = job, dim, length
        self.iota = Progression.of(1, length, 0)
        self.known: dict[Value, Progression | None] = {}

    def __getitem__(self, value: Value) -> Progression | None:
        return derive(value, self._sources, self._rule, self.known)

    def is_steady(self, value: Value) -> bool:
        """Whether it is the same all through each stretch."""
        return self.dim not in value.dims or ((found := self[value]) is not None and found.slope == 0)

    def _sources(self, value: Value) -> list[Value]:
        node = value.made_by(*POINTWISE, "read")
        return node.inputs if node and not value.dtype.is_float else []

    def _rule(self, value: Value, sources: list[Progression | None]) -> Progression | None:
        known = [source for source in sources if source]
        found = None
        if value.node and not value.dtype.is_float and len(known) == len(sources):
            found = self._of_node(value.node, known)
            if not found and known and not any(source.slope for source in known) and self._keeps_steady(value.node):
                found = _STEADY
        return found or (None if self.dim in value.dims else _STEADY)

    def _keeps_steady(self, node: Node) -> bool:
        if node.op == "read":
            access = node[ACCESS]
            return access.tensor not in self.job.written and all(axis.walk != self.dim for axis in access.axes)
        return node.get(DIM) != self.dim

    def _stays_in_block(self, x: Progression, size: int) -> bool:
        """Whether no stretch crosses a multiple of the size."""
        block = math.gcd(x.modulus, size)
        return x.slope >= 0 and x.remainder % block + x.slope * (self.length - 1) < block

    def _of_node(self, node: Node, inputs: list[Progression]) -> Progression | None:
        op, numbers = node.op, [value.constant for value in node.inputs]
        match op, inputs:
            case "constant", []:
                return Progression.constant(int(node.result.constant))
            case "iota", [] if node[DIM] == self.dim:
                return self.iota
            case "size", []:
                return Progression.of(0, self._multiple_in_size(node[DIM]), 0)
            case "broadcast", [x]:
                return x
            case "cast", [x] if node.inputs[0].dtype.kind == "int":
                narrows = node.result.dtype.bytes < node.inputs[0].dtype.bytes
                return x if narrows or self._stays_in_block(x, _MODULUS) else None
            case "add" | "sub", [a, b]:
                return a.plus(b, 1 if op == "add" else -1)
            case "mul", [a, b] if numbers != [None, None]:
                return b.times(numbers[0]) if numbers[1] is None else a.times(numbers[1])
            case "mul", [a, b] if not (a.slope or b.slope):
                return Progression.of(0, a.multiple() * b.multiple(), 0)
            case "shl", [x, _] if numbers[1] is not None:
                return x.times(1 << numbers[1])
            case "shr" | "udiv" | "urem", [x, _] if numbers[1] is not None:
                return self._divided(op, x, 1 << numbers[1] if op == "shr" else numbers[1])
            case "and" | "or" | "xor", [a, b] if node.result.dtype.kind == "int":
                return self._bitwise(op, *((b, a) if b.slope else (a, b)))
            case "before", [bound] if node[DIM] == self.dim:
                return self._below(self.iota, bound, 0)
            case "lt" | "ult" | "le", [a, b]:
                return self._below(b, a, op != "le") if b.slope else self._below(a, b, op == "le")
            case "select", [condition, a, b] if not condition.slope and a.slope == b.slope:
                return _either(a, b)
            case "min" | "max", [a, b] if not (a.slope or b.slope):
                return _either(a, b)
        return None

    def _multiple_in_size(self, dim: str) -> int:
        """A kernel is specialised on whether a tensor's rows are whole vectors."""
        job, multiples = self.job, [1]
        for name, parameter in job.traced.tensors.items():
            signature = job.tensors[name]
            if parameter.dtype and signature.unit_axis is not None and signature.packed_axis is None:
                is_row = job.traced.root(parameter.dims[signature.unit_axis]) == dim
                multiples += [signature.vector_bytes // parameter.dtype.bytes] * is_row
        return max(multiples)

    def _divided(self, op: str, x: Progression, divisor: int) -> Progression | None:
        if divisor <= 0 or not self._stays_in_block(x, divisor):
            return None
        if op == "urem":
            return Progression.of(x.slope, math.gcd(x.modulus, divisor), x.remainder)
        return _STEADY if x.modulus % divisor else Progression.of(0, x.modulus // divisor, x.remainder // divisor)

    def _bitwise(self, op: str, x: Progression, mask: Progression) -> Progression | None:
        """The bits that count must all be kept, or all be cleared."""
        block = math.gcd(x.modulus, mask.modulus)
        result = Progression.of(x.slope, block, _BITWISE[op](x.remainder, mask.remainder))
        if mask.slope or not self._stays_in_block(x, block):
            return None
        if not x.slope or mask.remainder % block == (block - 1 if op == "and" else 0):
            return result
        return replace(result, slope=0) if op == "and" and mask.remainder % block == 0 else None

    def _below(self, x: Progression, bound: Progression, more: int) -> Progression | None:
        """Of `x < bound + more`."""
        return _STEADY if not bound.slope and self._stays_in_block(x, bound.multiple(-more)) else None


def _either(a: Progression, b: Progression) -> Progression:
    return Progression.of(a.slope, math.gcd(a.modulus, b.multiple(a.remainder)), a.remainder)
