"""Divided dims. `K/2` has one position for every two of `K`: its size is K's halved and rounded up, and its tile
lies where K's does. The name says all that there is to know.
"""

from __future__ import annotations

# A 2:4 matrix keeps one value for every two columns, and one 32-bit word of metadata for every 32.
COLUMNS_PER_VALUE = 2
COLUMNS_PER_WORD = 32
FIRST_TWO_KEPT = 0x44444444  # the least legal word


def divided(dim: str, divisor: int) -> str:
    return f"{dim}/{divisor}"


def undivided(dim: str) -> str:
    return dim.partition("/")[0]


def divisor_of(dim: str) -> int:
    return int(dim.partition("/")[2] or 1)


def divided_size(dim: str, full: int) -> int:
    """The size of `dim`, where its undivided dim has `full`."""
    return (full + divisor_of(dim) - 1) // divisor_of(dim)
