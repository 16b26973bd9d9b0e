"""What the compiler hands to a launcher, and how a launcher hands arguments to the kernel."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from wavegen.ir import Interface

LauncherName = Literal["driver", "iree"]

MAP_BYTES = 128
WORD_BYTES = 8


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
