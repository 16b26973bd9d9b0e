"""Which thread holds which element of a tile, and in which register.

A position along a dim is written in mixed radix, and each digit belongs to a register, a lane or a wave. The rows
of wgmma's 64x96 accumulator are `4w@1 2r 8l@4`: row 27 = (1, 1, 3) lies in wave 1, in the second register row of
the lanes whose `lane // 4 % 8` is 3. Lanes and waves that no digit tells apart hold copies.

A thread's registers form a box, with one side for each dim. *Fragments*, the vectors that instructions take, tile
that box. They only name registers, so layouts with equal digits convert for free.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from wavegen.ir import DType, Tile
from wavegen.ir.attributes import Attribute

Owner = Literal["register", "lane", "wave"]
Coordinate = tuple[int, ...]  # a register's place in the box, in the order of `Layout.dims`


@dataclass(frozen=True)
class Digit:
    size: int
    owner: Owner = "register"
    stride: int = 0  # the digit is `id // stride % size` of the lane's or the wave's id

    def __str__(self) -> str:
        return f"{self.size}{self.owner[0]}" + (f"@{self.stride}" if self.stride else "")


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        if merged and merged[-1].owner == digit.owner and merged[-1].stride == digit.stride * digit.size:
            digit = Digit(merged.pop().size * digit.size, digit.owner, digit.stride)
        merged.append(digit)
    return tuple(merged)


@dataclass(frozen=True)
class Layout:
    dims: tuple[str, ...]  # sorted
    digits: tuple[tuple[Digit, ...], ...]  # for each dim, the most significant first
    fragment: tuple[tuple[str, int], ...]  # a fragment's elements as digits of register coordinates, likewise

    @staticmethod
    def of(digits: Mapping[str, Iterable[Digit]], fragment: Iterable[tuple[str, int]] = ()) -> Layout:
        """The canonical layout with these digits."""
        dims = tuple(sorted(digits))
        runs = itertools.groupby((part for part in fragment if part[1] > 1), key=lambda part: part[0])
        parts = tuple((dim, math.prod(size for _, size in run)) for dim, run in runs)
        return Layout(dims, tuple(_merged(digits[dim]) for dim in dims), parts)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.dims, self.digits, self.fragment))

    def __getitem__(self, dim: str) -> tuple[Digit, ...]:
        return self.digits[self.dims.index(dim)]

    def __str__(self) -> str:
        return ", ".join(f"{dim}: {' '.join(map(str, self[dim])) or 1}" for dim in self.dims)

    def restrict(self, dims: Iterable[str]) -> Layout:
        """The layout of a value with only these dims that broadcasts into this one without moving."""
        return _restricted(self, tuple(dims))

    def rename(self, names: Mapping[str, str]) -> Layout:
        digits = {names.get(dim, dim): self[dim] for dim in self.dims}
        return Layout.of(digits, ((names.get(dim, dim), size) for dim, size in self.fragment))

    def split(self, dim: str, length: int, groups: str, within: str) -> Layout | None:
        """The same places, with a dim's digits dealt to two new dims. None if an odd digit is in the way."""
        high, low = list(self[dim]), list[Digit]()
        while length > 1:
            digit = high.pop()
            taken = math.gcd(digit.size, length)
            if taken == 1:
                return None
            high += [Digit(digit.size // taken, digit.owner, digit.stride * taken)] * (digit.size > taken)
            low.insert(0, Digit(taken, digit.owner, digit.stride))
            length //= taken
        registers = math.prod(digit.size for digit in low if digit.owner == "register")
        parts: list[tuple[str, int]] = []
        for name, size in reversed(self.fragment):
            taken = math.gcd(size, registers) if name == dim else 1
            parts[:0] = [(groups if name == dim else name, size // taken), (within, taken)]
            registers //= taken
        others = {name: self[name] for name in self.dims if name != dim}
        return Layout.of({**others, groups: high, within: low}, parts)

    def extent(self, dim: str) -> int:
        return math.prod(digit.size for digit in self[dim])

    def weighted(self, dim: str, owner: Owner) -> list[tuple[Digit, int]]:
        """An owner's digits along a dim, each with the distance in positions that one step of it makes."""
        digits = self[dim]
        weights = [math.prod(lower.size for lower in digits[place + 1 :]) for place in range(len(digits))]
        return [(digit, weight) for digit, weight in zip(digits, weights) if digit.owner == owner]

    def lane_position(self, dim: str, lane: int) -> int:
        """Where a lane of the first wave has its first element."""
        return sum(lane // digit.stride % digit.size * weight for digit, weight in self.weighted(dim, "lane"))

    def offsets(self, dim: str) -> list[int]:
        """The position of each register coordinate along a dim, relative to the thread's first."""
        return self._offsets[dim]

    @cached_property
    def _offsets(self) -> dict[str, list[int]]:
        offsets = {}
        for dim in self.dims:
            steps = [range(0, digit.size * weight, weight) for digit, weight in self.weighted(dim, "register")]
            offsets[dim] = [sum(parts) for parts in itertools.product(*steps)]
        return offsets

    def run(self, dim: str) -> int:
        """How many neighbours along a dim one thread holds."""
        digits = self[dim]
        return digits[-1].size if digits and digits[-1].owner == "register" else 1

    def holds_transposed_pairs(self, dims: tuple[str, ...]) -> bool:
        """Whether pairs of neighbours along the second dim lie as the elements of a transposed 8 x 8 matrix do."""
        pairs = [(Digit(4, "lane", 1), Digit(2)), (Digit(8, "lane", 4), Digit(2))]
        return set(dims) == set(self.dims) and [self[dim][-2:] for dim in dims] == pairs

    @cached_property
    def box(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.size for digit in digits if digit.owner == "register") for digits in self.digits)

    @property
    def registers(self) -> int:
        return math.prod(self.box)

    def owners(self, owner: Owner) -> int:
        """How many lanes, or waves, hold different elements."""
        return math.prod(digit.size for digits in self.digits for digit in digits if digit.owner == owner)

    def span(self, dim: str) -> int:
        """How many register coordinates along a dim one fragment covers."""
        return math.prod(size for name, size in self.fragment if name == dim)

    @cached_property
    def fragments(self) -> list[list[Coordinate]]:
        """Each fragment's elements. Fragments come in row-major order."""
        elements = []
        for digits in itertools.product(*(range(size) for _, size in self.fragment)):
            element = dict.fromkeys(self.dims, 0)
            for (dim, size), digit in zip(self.fragment, digits):
                element[dim] = element[dim] * size + digit
            elements.append(tuple(element.values()))
        corners = itertools.product(*(range(0, side, self.span(dim)) for dim, side in zip(self.dims, self.box)))
        return [[tuple(map(sum, zip(corner, element))) for element in elements] for corner in corners]

    def tile(self, dtype: DType) -> Tile:
        """The type of a value in this layout. A scalar needs none: every thread holds it."""
        return _tile(self, dtype)


LAYOUT = Attribute[Layout]("layout")


SCALAR = Layout((), (), ())


@dataclass(frozen=True)
class PlacedTile(Tile):
    layout: Layout = field(default=SCALAR)

    def covers(self, other: Tile) -> bool:
        return super().covers(other) and all(layout_of(other)[dim] == self.layout[dim] for dim in other.dims)

    def __str__(self) -> str:
        return f"{self.dtype}[{self.layout}]"


# Inference asks these two for every input of every node, and a kernel has few layouts.
@lru_cache(maxsize=1024)
def _restricted(layout: Layout, dims: tuple[str, ...]) -> Layout:
    return Layout.of({dim: layout[dim] for dim in dims}, (part for part in layout.fragment if part[0] in dims))


@lru_cache(maxsize=1024)
def _tile(layout: Layout, dtype: DType) -> Tile:
    if not layout.dims:
        return Tile(dtype)
    return PlacedTile(dtype, layout.dims, tuple(map(layout.extent, layout.dims)), layout)


def layout_of(tile: Tile) -> Layout:
    if isinstance(tile, PlacedTile):
        return tile.layout
    assert not tile.dims, f"{tile} has no layout yet"
    return SCALAR
