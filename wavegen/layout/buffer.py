"""Tiles in shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from wavegen.ir import DType, Node, Tile
from wavegen.ir.attributes import Attribute
from wavegen.ir.source import BITS_PER_BYTE
from wavegen.simplify.access import ACCESS

BOX_ALIGNMENT = 128  # bytes; TMA asks for it, and every buffer's start and size are multiples of it
TALLEST_BOX = 256  # elements along each side of what TMA moves at once


@dataclass(frozen=True)
class Buffer:
    """The innermost dim is cut into panels. One panel holds all rows, each `panel` elements long, and then the next.

    Under a swizzle, whose size is that of such a row, the 16-byte pieces of each row are permuted so that the same
    piece of eight rows falls into different banks. It is the form that TMA writes and wgmma reads.
    """

    name: str
    dtype: DType
    dims: tuple[str, ...]  # the outermost first
    extents: tuple[int, ...]
    panel: int
    swizzle: int = 0
    stages: int = 1
    packed: str | None = None  # a dim along which eight bools share a byte; its extent counts the bytes
    rows_alike: int = 1  # neighbouring rows that count as one in the swizzle; only plain loads and stores take more

    @staticmethod
    def holding(name: str, tile: Tile, inner: str, panel: int = 0, swizzle: int = 0, stages: int = 1) -> Buffer:
        dims = (*(dim for dim in tile.dims if dim != inner), inner)
        extents = tuple(tile.shape[dim] for dim in dims)
        return Buffer(name, tile.dtype, dims, extents, panel or extents[-1], swizzle, stages)

    @staticmethod
    def swizzled(name: str, tile: Tile, inner: str, granule: int = 0, stages: int = 1) -> Buffer:
        """With the widest swizzle whose panel divides `granule`, if there is one."""
        width = math.gcd(math.gcd(tile.shape[inner], granule) * tile.dtype.bytes, 128)
        if width < 32 or len(tile.dims) == 1:
            return Buffer.holding(name, tile, inner, stages=stages)
        return Buffer.holding(name, tile, inner, width // tile.dtype.bytes, width, stages)

    @staticmethod
    def of_bits(name: str, tile: Tile, inner: str, packed: str) -> Buffer:
        """It needs no swizzle, since the eight rows that a wave loads together are one row here."""
        shape = tile.shape | {packed: tile.shape[packed] // BITS_PER_BYTE}
        return replace(Buffer.holding(name, Tile.shaped(tile.dtype, shape), inner), packed=packed)

    def __str__(self) -> str:
        return self.name

    def describe(self) -> str:
        shape = ", ".join(f"{dim}:{extent}" for dim, extent in zip(self.dims, self.extents))
        form = f" swizzle {self.swizzle}" if self.swizzle else f" packed along {self.packed}" if self.packed else ""
        return f"{self.stages} x {self.dtype}[{shape}]{form}"

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.dims, self.extents))

    @property
    def inner(self) -> str:
        return self.dims[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.extents[:-1])

    @property
    def row_bytes(self) -> int:
        return self.panel * self.dtype.bytes

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.extents) * self.dtype.bytes

    @property
    def alignment(self) -> int:
        return 8 * self.swizzle or BOX_ALIGNMENT

    def offset(self, place: Sequence[int]) -> int:
        """Of an element within a stage, in bytes."""
        row = 0
        for extent, position in zip(self.extents[:-1], place):
            row = row * extent + position
        panel, column = divmod(place[-1], self.panel)
        turn = row // self.rows_alike * self.swizzle // 128 % max(self.swizzle // 16, 1)
        return (panel * self.rows + row) * self.row_bytes + (column * self.dtype.bytes ^ 16 * turn)

    def box_rows(self, shared_by: int = 1) -> int:
        """The height of the boxes by which TMA moves a stage, for workgroups that take turns at them; 0 if it cannot.

        Each box starts a new period of the swizzle.
        """
        panels, total = self.extents[-1] // self.panel, self.rows
        heights = (
            rows
            for rows in range(min(total, TALLEST_BOX), 0, -1)
            if total % rows == 0 and (count := panels * total // rows) % shared_by == 0
            if count == 1 or rows * self.row_bytes % self.alignment == 0
        )
        return next(heights, 0) if self.row_bytes % 16 == 0 else 0

    @property
    def stage_bytes(self) -> int:
        return -(-self.tile_bytes // self.alignment) * self.alignment


@dataclass(frozen=True)
class Ring:
    """The barriers through which a producer hands stages to the consumers, and gets them back."""

    name: str
    stages: int
    fenced_by_producer: bool = False  # lanes load from its stages, and those loads are over before the release

    def __str__(self) -> str:
        return self.name


BUFFER = Attribute[Buffer]("buffer")
BUFFERS = Attribute[tuple[Buffer | None, ...]]("buffers")
RING = Attribute[Ring]("ring")


def buffers_of(node: Node) -> list[Buffer]:
    return [buffer for buffer in (node.get(BUFFER), *node.get(BUFFERS, ())) if buffer] if node.attrs else []


def memory_of(node: Node) -> list[Buffer | str]:
    """The buffers and the tensor that a scheduled node touches."""
    return [*buffers_of(node), *([node[ACCESS].tensor] if ACCESS in node else [])] if node.attrs else []
