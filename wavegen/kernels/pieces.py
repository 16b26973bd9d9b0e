"""Cuts a pack of sequences into *pieces*: at most a block of rows of one sequence, which one workgroup owns.

A piece is *wrong* if an offset of its sequence lies outside the pack or descends, or if its keys are not all in their
cache. It meets no row of the other side, and its own rows become NaN.
"""

from collections.abc import Callable
from typing import Any

import wavegen as wg

from .attention import B, M, N, Scores
from .kv_cache import Entry, Page, Pages, key_span

Piece, Rival, Field, Offset, Row = wg.dims("Piece Rival Field Offset Row")

FIELDS = range(6)
_FIRST, _END, _OTHER_FIRST, _OTHER_END, _DIAGONAL, _SEQUENCE = FIELDS
_WRONG = -1  # as the other side's end


def _bounds(offsets: wg.Memory, sequence: wg.Value, rows: int) -> tuple[wg.Value, wg.Value, wg.Value]:
    """A sequence's first row and its end, within the pack, and whether they were given otherwise."""
    given = [wg.read(offsets, at={Offset: sequence + step}) for step in (0, 1)]
    first, end = (wg.minimum(wg.maximum(offset, 0), rows) for offset in given)
    return first, end, (first != given[0]) | (end != given[1])


class _Cut:
    """There is a piece for each block and for each offset. Whatever the offsets are, each row is in exactly one.

    Blocks count from the start of the pack, or with `by_sequence` from that of each sequence.
    """

    def __init__(self, offsets: wg.Memory, rows: int, block: int, by_sequence: bool) -> None:
        at_offset = wg.index(Piece) - (wg.size(Piece) - wg.size(Offset))
        anchor = wg.where(at_offset < 0, wg.index(Piece) * block, _bounds(offsets, at_offset, rows)[0])

        @wg.iterate(Offset, init=(-1, -1, rows, 0, 0))
        def found(*so_far: wg.Value) -> tuple[wg.Value, ...]:
            sequence, last_here, end, start, passed = so_far
            number = wg.index(Offset)
            cut = _bounds(offsets, number, rows)[0]
            return (
                wg.max(wg.where(cut <= anchor, number, -1), sequence, dim=Offset),
                wg.max(wg.where(cut == anchor, number, -1), last_here, dim=Offset),
                wg.min(wg.where(cut > anchor, cut, rows), end, dim=Offset),
                wg.max(wg.where(cut <= anchor, cut, 0), start, dim=Offset),
                wg.sum(wg.where(cut <= anchor, 1, 0), passed, dim=Offset),
            )

        self.sequence, last_here, end, start, passed = found
        repeated = (at_offset >= 0) & ((last_here != at_offset) | (anchor % block == 0))
        self.first = anchor + (start - anchor) % block if by_sequence else anchor
        block_end = self.first + block if by_sequence else (anchor // block + 1) * block
        self.end = wg.where(repeated, self.first, wg.minimum(end, block_end))
        self.is_in_sequence = (self.first < self.end) & (self.sequence >= 0) & (self.sequence < wg.size(Offset) - 1)
        sequence_first, self.sequence_end, outside = _bounds(offsets, self.sequence, rows)
        self.length, self.wrong = self.sequence_end - sequence_first, outside | (passed != self.sequence + 1)

    def write(self, pieces: wg.Memory, other_first: Any, other_end: wg.Value, other_wrong: wg.Value) -> None:
        wrong = self.wrong | (self.is_in_sequence & other_wrong)
        for field, value in {
            _FIRST: self.first,
            _END: self.end,
            _OTHER_FIRST: other_first,
            _OTHER_END: wg.where(wrong, _WRONG, wg.where(self.is_in_sequence, other_end, 0)),
            _DIAGONAL: other_end - self.sequence_end,
            _SEQUENCE: self.sequence,
        }.items():
            wg.write(value, pieces, at={Field: field})


def cut_pieces(
    offsets: wg.Memory[Offset],
    other_offsets: wg.Memory[Offset],
    pieces: wg.Memory[Field, Piece],
    rows: int,
    other_rows: int,
    *,
    block: int,
    by_sequence: bool,
) -> None:
    """A diagonal crosses the fewest tiles if the blocks count from where the other side's tiles do."""
    cut = _Cut(offsets, rows, block, by_sequence)
    first, end, outside = _bounds(other_offsets, cut.sequence, other_rows)
    cut.write(pieces, first, end, outside | (first > end))


def cut_pieces_on_cache(
    offsets: wg.Memory[Offset],
    lengths: wg.Memory[B],
    starts: wg.Memory[B],
    table: wg.Memory[B, Entry],
    pieces: wg.Memory[Field, Piece],
    page_count: wg.Size[Page],
    rows: int,
    capacity: int,
    left: int,
    decoded: int,
    *,
    block: int,
    page: int | None,
) -> None:
    """No query sees more than `left` keys back. Sequences of up to `decoded` queries are left to `decode`."""
    cut = _Cut(offsets, rows, block, by_sequence=True)
    is_decoded = cut.is_in_sequence & ~cut.wrong & (cut.length <= decoded)
    cut.end, cut.is_in_sequence = wg.where(is_decoded, cut.first, cut.end), cut.is_in_sequence & ~is_decoded
    first, end, wrong = key_span(lengths, starts, cut.sequence, capacity)
    first = wg.maximum(end.to(wg.i64) - cut.length - left, first)
    pages = Pages(table, page, cut.sequence)
    cut.write(pieces, first, end, wrong | pages.any_missing(first, wg.where(cut.is_in_sequence, end, 0), page_count))


def sort_pieces(pieces: wg.Memory[Field, Piece], by_keys: wg.Memory[Field, Piece], count: wg.Size[Rival]) -> None:
    """By how many keys they meet, and the empty ones before all others."""

    def keys(piece: wg.Value) -> wg.Value:
        first, end, other_first, other_end = (
            wg.read(pieces, at={Field: field, Piece: piece}) for field in (_FIRST, _END, _OTHER_FIRST, _OTHER_END)
        )
        return wg.where(first < end, wg.maximum(other_end - other_first, 0), -1)

    own = keys(wg.index(Piece))

    @wg.iterate(Rival, init=0)
    def place(so_far: wg.Value) -> wg.Value:
        theirs = keys(wg.index(Rival))
        is_before = (theirs < own) | ((theirs == own) & (wg.index(Rival) < wg.index(Piece)))
        return wg.sum(wg.where(is_before, 1, 0), so_far, dim=Rival)

    wg.write(wg.read(pieces), by_keys, at={Piece: place})


class OwnPiece:
    """This workgroup's rows, along M or N, and which rows of the other side they meet.

    With `by_sequence`, the other side's tiles count from the start of the sequence.
    """

    def __init__(self, pieces: wg.Memory, own: Any, by_sequence: bool = False) -> None:
        # Under a causal range, late queries and early keys have the most work, and should not come last.
        number = wg.size(Piece) - 1 - wg.index(Piece) if own == M else wg.index(Piece)
        first, self.end, self.other_first, self.other_end, self.diagonal, self.sequence = (
            wg.read(pieces, at={Field: field, Piece: number}) for field in FIELDS
        )
        self.own, self.rows = own, first + wg.index(own)
        self.by_sequence = by_sequence

    def read(self, memory: wg.Memory) -> wg.Value:
        return wg.read(memory, at={Row: self.rows})

    def read_others(self, memory: wg.Memory) -> wg.Value:
        return wg.read(memory, at={N if self.own == M else M: self.others()})

    def write(self, value: wg.Value, memory: wg.Memory | None) -> None:
        if memory is not None:
            wg.write(value, memory, at={Row: wg.where(self.rows < self.end, self.rows, -1)})

    def spoilt(self, x: Any) -> wg.Value:
        return wg.where(self.other_end == _WRONG, float("nan"), x)

    def others(self) -> wg.Value:
        """The step's rows of the other side."""
        index = wg.index(N if self.own == M else M)
        return index + self.other_first if self.by_sequence else index

    def _beyond(self) -> wg.Value:
        """How far a row of the other side lies past the diagonal."""
        return self.others() - (self.rows + self.diagonal)

    def bias(self, scores: Scores) -> wg.Value | None:
        return scores.slope_bias(self._beyond(), {B: self.sequence})

    def kept(self, scores: Scores) -> Callable[[], wg.Value]:
        def condition() -> wg.Value:
            others, beyond = self.others(), self._beyond()
            in_sequence = (others < self.other_end) & (self.by_sequence or others >= self.other_first)
            return in_sequence & scores.in_window(beyond if self.own == M else 0 - beyond)

        return condition
