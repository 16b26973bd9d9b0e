"""The buffer through which a tile changes its layout, chosen for the fewest bank conflicts."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from wavegen.ir import Tile

from .buffer import Buffer
from .layout import Layout

BANKS = 32
_WORD = 4  # bytes of a bank
_WIDEST = 16  # bytes that a lane moves at once
ROW_OF_BANKS = BANKS * _WORD


@lru_cache(maxsize=256)
def exchange_buffer(tile: Tile, source: Layout, destination: Layout) -> Buffer:
    """The usual swizzle, which matrix loads and stores need, unless it has conflicts. It has no name yet."""
    layouts = source, destination
    inner = max(tile.dims, key=lambda dim: (source.run(dim) * destination.run(dim), source.extent(dim)))
    usual = Buffer.swizzled("", tile, inner)
    if all(_conflicts(usual, layout) == 1 for layout in layouts):
        return usual

    def turns(buffer: Buffer) -> float:
        """Of the banks, to store the tile and load it."""
        return sum(
            _conflicts(buffer, layout) * layout.registers * max(tile.dtype.bytes / _WORD, 1 / _vector(buffer, layout))
            for layout in layouts
        )

    return min([usual, *_other_buffers(tile)], key=turns)


def _other_buffers(tile: Tile) -> Iterator[Buffer]:
    for inner in tile.dims:
        swizzled = Buffer.swizzled("", tile, inner)
        yield swizzled
        # Where a lane holds a run of rows, the next lane's row is as many further on.
        yield from (replace(swizzled, rows_alike=run) for run in (2, 4, 8, 16) if swizzled.swizzle)
        # A swizzle moves 16 bytes, and so cannot part more than eight rows. Rows that are a word longer all differ.
        if (extent := tile.shape[inner]) * tile.dtype.bytes >= ROW_OF_BANKS // 2:
            longer = tile.shape | {inner: extent + max(_WORD // tile.dtype.bytes, 1)}
            yield Buffer.holding("", Tile.shaped(tile.dtype, longer), inner)


def _vector(buffer: Buffer, layout: Layout) -> int:
    return math.gcd(layout.run(buffer.inner), buffer.panel, _WIDEST // buffer.dtype.bytes)


def _conflicts(buffer: Buffer, layout: Layout) -> int:
    """The most words in one bank, among the lanes that are served together as each takes its first vector."""
    size = max(_vector(buffer, layout) * buffer.dtype.bytes, _WORD)
    places = ([layout.lane_position(dim, lane) for dim in buffer.dims] for lane in range(ROW_OF_BANKS // size))
    words = {(buffer.offset(place) + byte) // _WORD for place in places for byte in range(0, size, _WORD)}
    return max(Counter(word % BANKS for word in words).values())
