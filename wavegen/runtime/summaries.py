"""Makes and keeps the summaries of one mask, which serve all its expanded views."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

import wavegen as wg
from wavegen.ir import Summary
from wavegen.kernels import masks
from wavegen.kernels.masks import A, B, C, L, R, T, X, Y
from wavegen.simulator.context import unsimulated

from .signature import meaningful_strides
from .tape import recording

_GRANULE = 16
_WORD = 4

# A thread takes one granule, so nothing is reduced across lanes.
_flag_granules = wg.kernel(masks.flag_granules, grid={A: 1, B: 1, R: 1, C: 128}).configure(waves=4)
_list_live_tiles = wg.kernel(masks.list_live_tiles, grid={A: 1, B: 1, L: 1}, loop={T: 32, Y: 8, X: 8})

Pair = tuple[int, int]


class _Flags(NamedTuple):
    some: torch.Tensor
    every: torch.Tensor

    def transposed(self) -> _Flags:
        return _Flags(self.some.mT, self.every.mT)


class Summaries:
    """Those that were made in one `epoch`: while the mask did not change, and in one stream's order."""

    def __init__(self, mask: torch.Tensor, epoch: tuple[int, ...]) -> None:
        self.epoch = epoch
        self._mask = _without_repeats(mask)
        self._flags = {(1, 1): _Flags(self._mask, self._mask)}
        self._tables: dict[tuple[int, Pair, int], torch.Tensor] = {}
        self._views: dict[tuple[Summary, torch.Size], torch.Tensor] = {}
        self._flags_for((_GRANULE, _GRANULE))

    def table(self, summary: Summary, mask: torch.Tensor) -> torch.Tensor:
        view = self._views.get((summary, mask.shape))
        if view is None:
            along, tile, (*leading, rows, columns) = summary.along, summary.tile, torch.atleast_2d(mask).shape
            length, lines = (columns, -(-rows // tile[0])) if along == -1 else (rows, -(-columns // tile[1]))
            table = self._tables.get((along, tile, length))
            if table is None:
                table = self._tables[along, tile, length] = self._make_table(along, tile, length)
            table = table.view(*_distinct_shape(mask)[:-2], *table.shape[2:])
            view = self._views[summary, mask.shape] = table.expand(*leading, lines, table.shape[-1])
        return view

    def _flags_for(self, tile: Pair) -> tuple[_Flags, Pair]:
        """Flags of granules that divide the tile, and how many of them it has along each axis."""
        rows, columns = self._mask.shape[2:]
        height, width = 1 if rows == 1 else tile[0], 1 if columns == 1 else tile[1]
        granule = math.gcd(height, _GRANULE), math.gcd(width, _GRANULE)
        if granule not in self._flags:
            self._flags[granule] = _make_flags(self._mask, *granule)
        return self._flags[granule], (height // granule[0], width // granule[1])

    def _make_table(self, along: int, tile: Pair, length: int) -> torch.Tensor:
        flags, (height, width) = self._flags_for(tile)
        if along == -2:
            flags, height, width = flags.transposed(), width, height
        tiles = -(-length // tile[along])
        if self._mask.shape[along] == 1:
            flags = _Flags(*(each.expand(-1, -1, -1, tiles) for each in flags))
        *batch, granules, _ = flags.some.shape
        table = self._mask.new_empty((*batch, -(-granules // height), 2 * (tiles + 1)), dtype=torch.int32)
        with unsimulated(), recording(None):
            _list_live_tiles(*flags, table, height, width, tiles + 1, length // tile[along])
        return table


def _distinct_shape(mask: torch.Tensor) -> list[int]:
    """With two axes at least, and 1 for each axis along which the mask repeats."""
    sizes = [size if stride else min(size, 1) for size, stride in zip(mask.shape, mask.stride())]
    return [1] * (2 - len(sizes)) + sizes


def _without_repeats(mask: torch.Tensor) -> torch.Tensor:
    """As `[A, B, rows, columns]`. It is a copy only if there are more axes, and their strides allow no such view."""
    *leading, rows, columns = shape = _distinct_shape(mask)
    distinct = mask.as_strided(shape, [0] * (2 - mask.dim()) + meaningful_strides(mask))
    return distinct.reshape(math.prod(leading[:-1]), math.prod(leading[-1:]), rows, columns)


def _make_flags(mask: torch.Tensor, height: int, width: int) -> _Flags:
    *batch, rows, columns = mask.shape
    *outer, inner = strides = meaningful_strides(mask)
    if outer[-1] == 1 and inner != 1:
        return _make_flags(mask.mT, width, height).transposed()
    shape = *batch, -(-rows // height), -(-columns // width)
    flags = _Flags(mask.new_empty(shape), mask.new_empty(shape))
    steps = *outer, columns, width, mask.storage_offset(), mask.data_ptr()
    if inner == 1 and all(step % _WORD == 0 for step in steps):
        mask, width = mask.as_strided(mask.shape, strides).view(torch.int32), width // _WORD
    with unsimulated(), recording(None):
        _flag_granules(mask, *flags, height, width, height=height, width=width)
    return flags
