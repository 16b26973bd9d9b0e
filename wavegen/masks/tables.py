"""Makes the tables of one mask, which serve all its expanded views."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from wavegen.ir import Summary
from wavegen.language.kernel import kernel
from wavegen.runtime.block_mask import BlockMask, described, unwrapped
from wavegen.runtime.block_mask.bits import without_repeats
from wavegen.runtime.calling.signature import meaningful_strides
from wavegen.runtime.calling.tape import RECORDING, new_tensor, recording
from wavegen.simulator.context import active_simulation, unsimulated

from .kernels import A, B, C, K, L, R, T, X, Y, flag_granules, list_live_tiles, rank_lines

_GRANULE = 16
_WORD = 4
_WORTH_RANKING = range(8, 4097)  # lines. Fewer are not worth a launch, and ranking more would take long

# A thread takes one granule, so nothing is reduced across lanes.
_flag_granules = kernel(flag_granules, grid={A: 1, B: 1, R: 1, C: 128}).configure(waves=4)
_list_live_tiles = kernel(list_live_tiles, grid={A: 1, B: 1, L: 1}, loop={T: 32, Y: 8, X: 8})
_rank_lines = kernel(rank_lines, grid={A: 1, B: 1, L: 32}, loop={K: 64})

Tensor = torch.Tensor
Pair = tuple[int, int]


class _Flags(NamedTuple):
    some: Tensor
    every: Tensor

    def transposed(self) -> _Flags:
        return _Flags(self.some.mT, self.every.mT)


class TileTables:
    """One pass over the mask flags its granules, and a small kernel for each table lists the tiles from those."""

    def __init__(self, mask: BlockMask) -> None:
        distinct = torch.atleast_2d(without_repeats(mask._stored))
        self._leading = distinct.shape[:-2]
        self._mask = _as_matrices(mask, distinct)
        self._flags: dict[Pair, _Flags] = {}
        self._tables: dict[tuple[int, Pair, int], Tensor] = {}
        self._views: dict[tuple[int, Pair, torch.Size], Tensor] = {}

    def tensors(self) -> Iterator[Tensor]:
        yield from (tensor for flags in self._flags.values() for tensor in flags)
        yield from self._tables.values()

    def find(self, summary: Summary, shape: torch.Size) -> Tensor | None:
        return self._views.get((summary.along, summary.tile, shape))

    def make(self, summary: Summary, shape: torch.Size) -> Tensor:
        along, tile, (*leading, rows, columns) = summary.along, summary.tile, (1,) * (2 - len(shape)) + shape
        length, lines = (columns, -(-rows // tile[0])) if along == -1 else (rows, -(-columns // tile[1]))
        table = self._tables.get((along, tile, length))
        if table is None:
            on_gpu = described(self._mask).is_cuda or active_simulation() is not None
            # A BlockMask may bring its tables. A bare tensor needs new ones in each call, which a tape can make.
            tape = RECORDING.get()
            is_bare = tape and isinstance(self._mask, Tensor) and tape.has_tensor_at(self._mask)
            with unsimulated(), recording(tape if is_bare else None):
                table = self._make_table(along, tile, length)
                if on_gpu and table.shape[2] in _WORTH_RANKING:
                    _rank_lines(table, table.shape[2])
            self._tables[along, tile, length] = table
        view = table.view(*self._leading, *table.shape[2:]).expand(*leading, lines, table.shape[-1])
        self._views[along, tile, shape] = view
        return view

    def _flags_for(self, tile: Pair) -> tuple[_Flags, Pair]:
        """Flags of granules that divide the tile, and how many of them it has along each axis."""
        rows, columns = self._mask.shape[2:]
        height, width = 1 if rows == 1 else tile[0], 1 if columns == 1 else tile[1]
        granule = math.gcd(height, _GRANULE), math.gcd(width, _GRANULE)
        if granule not in self._flags:
            self._flags[granule] = _make_flags(self._mask, *granule)
        return self._flags[granule], (height // granule[0], width // granule[1])

    def _make_table(self, along: int, tile: Pair, length: int) -> Tensor:
        flags, (height, width) = self._flags_for(tile)
        if along == -2:
            flags, height, width = flags.transposed(), width, height
        tiles = -(-length // tile[along])
        if self._mask.shape[along] == 1:
            flags = _Flags(*(each.expand(-1, -1, -1, tiles) for each in flags))
        *batch, granules, _ = flags.some.shape
        table = new_tensor(flags.some, (*batch, -(-granules // height), 2 * (tiles + 1)), torch.int32)
        _list_live_tiles(*flags, table, height, width, tiles + 1, length // tile[along])
        return table


def _as_matrices(mask: BlockMask, distinct: Tensor) -> BlockMask | Tensor:
    """As `[A, B, rows, columns]` with no repeats. It is a copy only if more axes have strides that allow no view."""
    *leading, rows, columns = distinct.shape
    stored = distinct.as_strided(distinct.shape, meaningful_strides(distinct))
    stored = stored.reshape(math.prod(leading[:-1]), math.prod(leading[-1:]), rows, columns)
    if mask._packed_axis is None:
        return stored
    sizes = [1 if count == 1 else size for count, size in zip((rows, columns), (1, *mask.shape)[-2:])]
    return BlockMask._of_bits(stored, (*stored.shape[:2], *sizes))


def _make_flags(mask: BlockMask | Tensor, height: int, width: int) -> _Flags:
    if (height, width) == (1, 1):
        return _Flags(*[unwrapped(mask)] * 2)
    *batch, rows, columns = mask.shape
    shape = *batch, -(-rows // height), -(-columns // width)
    if isinstance(mask, Tensor):
        *outer, inner = strides = meaningful_strides(mask)
        if outer[-1] == 1 and inner != 1:
            return _make_flags(mask.mT, width, height).transposed()
        steps = *outer, columns, width, mask.storage_offset(), mask.data_ptr()
        if inner == 1 and all(step % _WORD == 0 for step in steps):
            mask, width = mask.as_strided(mask.shape, strides).view(torch.int32), width // _WORD
    flags = _Flags(*(new_tensor(described(mask), shape, torch.bool) for _ in range(2)))
    _flag_granules(mask, *flags, height, width, height=height, width=width)
    return flags
