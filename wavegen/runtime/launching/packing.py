"""Packs arguments into the block that `codegen.binary.argument_offsets` describes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from wavegen.codegen.binary import WORD_BYTES
from wavegen.ir import Error, Interface

MAX_WORKGROUPS = 2**31 - 1


def check_workgroups(workgroups: int) -> None:
    if workgroups > MAX_WORKGROUPS:
        raise Error(f"the grid has {workgroups} workgroups, and a launch takes {MAX_WORKGROUPS}; use larger tiles")


def pack_scalars(interface: Interface, scalars: Sequence[float]) -> bytes:
    words = []
    for slot, number in zip(interface.scalars, scalars, strict=True):
        if slot.dtype.is_float:
            word = bytes(ctypes.c_float(number))  # unlike struct, it rounds to infinity as torch does
        elif slot.dtype.limits[0] <= number <= slot.dtype.limits[1]:
            word = int(number).to_bytes(slot.dtype.bytes, "little", signed=True)
        else:
            raise Error(f"the {slot.kind} of {slot.name} is {number}, which does not fit in {slot.dtype}")
        words.append(word.ljust(WORD_BYTES, b"\0"))
    return b"".join(words)


def address_format(interface: Interface) -> struct.Struct:
    return struct.Struct(f"<{len(interface.tensors)}Q")
