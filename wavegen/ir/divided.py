"""Divided dims. `K/2` has one position for every two of `K`: its size is K's halved and rounded up, and its tile
lies where K's does. Its positions are the *groups* of `K`. `K`, `K/2` and `K/4` are *relatives*, and a value has at
most one of them.
"""

from __future__ import annotations

from collections.abc import Iterable

# A 2:4 matrix keeps one value for every two columns, and one 32-bit word of metadata for every 32.
COLUMNS_PER_VALUE = 2
COLUMNS_PER_WORD = 32
FIRST_TWO_KEPT = 0x44444444  # the least legal word


class Divided(str):
    """Dims are names, so this sorts, hashes and prints as `K/2`. Its parts are fields, and the text is never parsed."""

    undivided: str
    divisor: int

    def __new__(cls, undivided: str, divisor: int) -> Divided:
        dim = super().__new__(cls, f"{undivided}/{divisor}")
        dim.undivided, dim.divisor = undivided, divisor
        return dim

    def __reduce__(self) -> tuple[type[Divided], tuple[str, int]]:
        return Divided, (self.undivided, self.divisor)


class Within(str):
    """`K%32`, the positions within a group. Only the compiler makes it, by a `split`."""

    along: str
    length: int

    def __new__(cls, along: str, length: int) -> Within:
        dim = super().__new__(cls, f"{along}%{length}")
        dim.along, dim.length = along, length
        return dim

    def __reduce__(self) -> tuple[type[Within], tuple[str, int]]:
        return Within, (self.along, self.length)

    @property
    def groups(self) -> str:
        return grouped(self.along, self.length)


def undivided(dim: str) -> str:
    return dim.undivided if isinstance(dim, Divided) else dim


def divisor_of(dim: str) -> int:
    return dim.divisor if isinstance(dim, Divided) else 1


def grouped(dim: str, length: int) -> str:
    """The dim that has one position for every `length` of this one."""
    return Divided(undivided(dim), divisor_of(dim) * length) if length > 1 else dim


def relative_among(dims: Iterable[str], dim: str) -> str | None:
    return next((other for other in dims if undivided(other) == undivided(dim)), None)


def finest(dims: Iterable[str]) -> tuple[str, ...]:
    """Sorted, with only the finest of each set of relatives."""
    return tuple(sorted({undivided(dim): dim for dim in sorted(dims, key=divisor_of, reverse=True)}.values()))


class Extents(dict[str, int]):
    """Of each dim's tile. That of a divided dim follows from its undivided one's."""

    def __missing__(self, dim: str) -> int:
        if isinstance(dim, Within):
            return dim.length
        if not isinstance(dim, Divided):
            raise KeyError(dim)
        return max(self[dim.undivided] // dim.divisor, 1)


def divided_size(dim: str, full: int) -> int:
    """The size of `dim`, where its undivided dim has `full`."""
    return (full + divisor_of(dim) - 1) // divisor_of(dim)
