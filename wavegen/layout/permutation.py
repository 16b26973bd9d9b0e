"""Conversions that stay within a wave, and need no shared memory.

Each bit of an element's position picks a register, a lane or a wave. The columns of an MMA's result are `2r 4l@1 2r`,
and those of an 8-bit left operand `4l@1 4r`. So the bit of 8 moves from the registers into the lanes, the bit of 2
moves out of them, and the bit of 4 goes from one bit of the lane's id to the other.
"""

from __future__ import annotations

from dataclasses import dataclass

from .layout import Layout

Bit = tuple[str, int]  # a dim, and a power of two


@dataclass(frozen=True)
class Permutation:
    before: dict[Bit, int]  # the bit of the lane's id that each of these bits of a position is, as a power of two
    after: dict[Bit, int]
    entering: Bit  # the one that moves into the lanes,
    leaving: Bit  # and the one that moves out


def _lane_bits(layout: Layout) -> dict[Bit, int]:
    return {
        (dim, weight << bit): digit.stride << bit
        for dim in layout.dims
        for digit, weight in layout.weighted(dim, "lane")
        for bit in range(digit.size.bit_length() - 1)
        if weight.bit_count() == digit.size.bit_count() == 1
    }


def find_permutation(source: Layout, result: Layout, lanes: int) -> Permutation | None:
    """If each wave keeps its elements, no lane holds copies, and just one bit changes places with another."""
    before, after = _lane_bits(source), _lane_bits(result)
    entering, leaving = after.keys() - before.keys(), before.keys() - after.keys()
    if not (1 << len(before) == 1 << len(after) == lanes and len(entering) == 1):
        return None
    if any(source.weighted(dim, "wave") != result.weighted(dim, "wave") for dim in source.dims):
        return None
    return Permutation(before, after, entering.pop(), leaving.pop())
