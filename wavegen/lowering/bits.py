"""Bools that are packed eight to a byte, in a tensor or in shared memory."""

from __future__ import annotations

from wavegen.ir import Value, Vector, i32
from wavegen.ir.source import BITS_PER_BYTE

from .machine import MachineBuilder

_BIT_DIGITS = BITS_PER_BYTE.bit_length() - 1


def byte_of(machine: MachineBuilder, position: Value, shift: int) -> tuple[Value, int]:
    """Where the element at `position + shift` lies along the packed axis, again as a value and a constant."""
    whole_bytes, rest = divmod(shift, BITS_PER_BYTE)
    return machine.apply("shr", machine.add(position, rest), _BIT_DIGITS), whole_bytes


def unpack(machine: MachineBuilder, packed: Value, position: Value, shift: int, length: int) -> Value:
    """`length` bools from the one at `position + shift` on: the same bit of as many bytes, or the next bits of one."""
    first = machine.apply("and", machine.add(machine.cast(position, i32), shift % BITS_PER_BYTE), BITS_PER_BYTE - 1)
    words = machine.cast(packed, i32)
    if packed.length == length and length in (2, 4) and not machine.job.target.serial:  # the bytes stay in one word
        words = machine.build([machine.emit("reinterpret", [packed], Vector(i32))] * length)
        bits = [machine.apply("shl", 1 << BITS_PER_BYTE * step, first) for step in range(length)]
    elif packed.length == length:
        bits = [machine.apply("shl", 1, first)] * length
    else:
        words, bits = (
            machine.build([words] * length),
            [machine.apply("shl", 1 << step, first) for step in range(length)],
        )
    return machine.apply("ne", machine.apply("and", words, machine.build(bits)), 0)
