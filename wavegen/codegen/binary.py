"""What the compiler hands to a launcher, and how a launcher hands arguments to the kernel."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from wavegen.ir import DType, Interface, bf16, boolean, f8e4m3, f8e5m2, f8e8m0, f16, f32, i8, i16, i32, i64, u8, u32

LauncherName = Literal["driver", "iree", "saved"]

MAP_BYTES = 128
WORD_BYTES = 8
BUFFER_ALIGNMENT = 64  # of the buffers that IREE allocates or imports

# Each dtype in a tensor type of MLIR, and in a buffer view of the IREE runtime.
ELEMENT_TYPES: dict[DType, tuple[str, str]] = {
    boolean: ("i1", "BOOL_8"),
    i8: ("i8", "INT_8"),
    u8: ("i8", "INT_8"),
    i16: ("i16", "INT_16"),
    i32: ("i32", "INT_32"),
    u32: ("i32", "INT_32"),
    i64: ("i64", "INT_64"),
    f8e4m3: ("f8E4M3FN", "FLOAT_8_E4M3_FN"),
    f8e5m2: ("f8E5M2", "FLOAT_8_E5M2"),
    f8e8m0: ("f8E8M0FNU", "FLOAT_8_E8M0_FNU"),
    f16: ("f16", "FLOAT_16"),
    bf16: ("bf16", "BFLOAT_16"),
    f32: ("f32", "FLOAT_32"),
}


@dataclass(frozen=True)
class Binary:
    """`vmfb` exports `run(argument block: buffer view, workgroups: i32)`. The driver takes PTX, and leaves it empty."""

    asm: str
    vmfb: bytes


def argument_offsets(interface: Interface) -> list[int]:
    """Where each argument starts in the argument block, and last where the block ends.

    Tensor maps come first, then each tensor's address, then the scalars, each at the start of a word. IREE's own
    bindings would not do: they are aligned, never alias and are never null, and a torch view promises none of that.
    The driver takes the same arguments, in the same order, as kernel parameters.
    """
    words = len(interface.tensors) + len(interface.scalars)
    return list(accumulate([MAP_BYTES] * len(interface.maps) + [WORD_BYTES] * words, initial=0))


def block_bytes(interface: Interface) -> int:
    """The size of the buffer that holds the argument block; IREE binds no empty buffer."""
    return max(argument_offsets(interface)[-1], WORD_BYTES)


def constant_count(interface: Interface) -> int:
    """A saved kernel has nobody to fill a block. It binds each tensor, and takes its scalars as 32-bit constants."""
    return sum(slot.dtype.bytes // 4 for slot in interface.scalars)


def scratch_stride(interface: Interface) -> int:
    """On the CPU it also binds this much scratch for each workgroup, as a stock runtime's workers may have too little.

    So it launches only a workgroup for each worker, and a last constant counts the pieces of work that those share.
    """
    return (interface.shared_bytes // BUFFER_ALIGNMENT + 1) * BUFFER_ALIGNMENT
