"""Attention on packed sequences, whose rows lie end to end.

A workgroup owns a *piece*: the rows of one sequence within one block of the pack. Its loop walks the other side's whole
pack, bounded to that sequence. So loads are those of dense attention, and no workgroup waits out a longest sequence.
"""

from collections.abc import Callable
from typing import Any

import wavegen as wg

from .attention import D, E, G, M, N, R, Scores, Scoring, normalised, online_softmax
from .attention_backward import any_peak, probabilities, score_gradients, through_cap

Piece, Field, Offset, Row = wg.dims("Piece Field Offset Row")

FIELDS = range(5)
_FIRST, _END, _OTHER_FIRST, _OTHER_END, _DIAGONAL = FIELDS


def cut_pieces(
    offsets: wg.Memory[Offset],
    other_offsets: wg.Memory[Offset],
    pieces: wg.Memory[Field, Piece],
    rows: int,
    other_rows: int,
    *,
    block: int,
) -> None:
    """A piece starts at each block and at each offset. Whatever the offsets are, each row is in exactly one."""
    at_offset = wg.index(Piece) - (wg.size(Piece) - wg.size(Offset))

    def offset(memory: wg.Memory, number: wg.Value, limit: int) -> wg.Value:
        return wg.minimum(wg.maximum(wg.read(memory, at={Offset: number}), 0), limit)

    first = wg.where(at_offset < 0, wg.index(Piece) * block, offset(offsets, at_offset, rows))

    @wg.iterate(Offset, init=(-1, -1, rows))
    def found(sequence: wg.Value, last_here: wg.Value, end: wg.Value) -> tuple[wg.Value, ...]:
        number = wg.index(Offset)
        cut = offset(offsets, number, rows)
        return (
            wg.max(wg.where(cut <= first, number, -1), sequence, dim=Offset),
            wg.max(wg.where(cut == first, number, -1), last_here, dim=Offset),
            wg.min(wg.where(cut > first, cut, rows), end, dim=Offset),
        )

    sequence, last_here, end = found
    repeated = (at_offset >= 0) & ((last_here != at_offset) | (first % block == 0))
    attends = ~repeated & (first < end) & (sequence >= 0) & (sequence < wg.size(Offset) - 1)
    other_end = offset(other_offsets, sequence + 1, other_rows)
    for field, value in {
        _FIRST: first,
        _END: wg.where(repeated, first, wg.minimum(end, (first // block + 1) * block)),
        _OTHER_FIRST: offset(other_offsets, sequence, other_rows),
        _OTHER_END: wg.where(attends, other_end, 0),
        _DIAGONAL: other_end - offset(offsets, sequence + 1, rows),
    }.items():
        wg.write(value, pieces, at={Field: field})


class _Piece:
    """This workgroup's rows, along M or N, and which rows of the other side they meet."""

    def __init__(self, pieces: wg.Memory, own: Any) -> None:
        # Under a causal range, late queries and early keys have the most work, and should not come last.
        number = wg.size(Piece) - 1 - wg.index(Piece) if own == M else wg.index(Piece)
        first, self.end, self.other_first, self.other_end, self.diagonal = (
            wg.read(pieces, at={Field: field, Piece: number}) for field in FIELDS
        )
        self.own, self.rows = own, first + wg.index(own)

    def read(self, memory: wg.Memory) -> wg.Value:
        return wg.read(memory, at={Row: self.rows})

    def write(self, value: wg.Value, memory: wg.Memory | None) -> None:
        if memory is not None:
            wg.write(value, memory, at={Row: wg.where(self.rows < self.end, self.rows, -1)})

    def kept(self, scores: Scores) -> Callable[[], wg.Value]:
        def condition() -> wg.Value:
            others = wg.index(N if self.own == M else M)
            beyond = others - (self.rows + self.diagonal)
            in_sequence = (others >= self.other_first) & (others < self.other_end)
            return in_sequence & scores.in_window(beyond if self.own == M else 0 - beyond)

        return condition


def packed_attention(
    q: wg.Memory[G, R, Row, D],
    k: wg.Memory[G, N, D],
    v: wg.Memory[G, N, E],
    out: wg.Memory[G, R, Row, E],
    lse: wg.Memory[G, R, Row],
    peaks: wg.Memory[G, R, Row],
    shifts: wg.Memory[G, R, Row],
    pieces: wg.Memory[Field, Piece],
    block: wg.Size[M],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    *,
    scoring: Scoring,
) -> None:
    scores, piece = Scores(scoring, None, None, scale, softcap, left, right), _Piece(pieces, M)
    queries = piece.read(q)

    def scored() -> wg.Value:
        return scores.biased(scores.capped(wg.mma(queries, wg.read(k))), None)

    peak, total, acc = online_softmax(N, scored, lambda: wg.read(v), piece.kept(scores), scores.rate)
    piece.write(normalised(acc, total), out)
    for value, memory in zip(scores.statistics(peak, total, q.dtype), (lse, peaks, shifts)):
        piece.write(value, memory)


def packed_query_gradients(
    q: wg.Memory[G, R, Row, D],
    k: wg.Memory[G, N, D],
    v: wg.Memory[G, N, E],
    d_out: wg.Memory[G, R, Row, E],
    peaks: wg.Memory[G, R, Row],
    shifts: wg.Memory[G, R, Row],
    deltas: wg.Memory[G, R, Row],
    d_lse: wg.Memory[G, R, Row],
    peaked: wg.Memory[G],
    d_q: wg.Memory[G, R, Row, D],
    pieces: wg.Memory[Field, Piece],
    block: wg.Size[M],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    *,
    scoring: Scoring,
) -> None:
    scores, piece = Scores(scoring, None, None, scale, softcap, left, right), _Piece(pieces, M)
    queries, d_rows, peak, shift, delta = map(piece.read, (q, d_out, peaks, shifts, deltas))
    has_peaks = any_peak(peaked)

    @wg.iterate(N, init=0.0, where=piece.kept(scores))
    def total(acc: wg.Value) -> wg.Value:
        keys = wg.read(k)
        products, d_p = wg.mma(queries, keys), wg.mma(d_rows, wg.read(v))
        capped = scores.capped(products)
        p = probabilities(scores, scores.biased(capped, None), peak, shift, has_peaks)
        d_scores = score_gradients(p, d_p, delta, d_lse, {Row: piece.rows})
        return wg.mma(through_cap(scores, capped, d_scores).to(k.dtype), keys, acc)

    piece.write(total * scale, d_q)


def packed_key_gradients(
    q: wg.Memory[G, R, M, D],
    k: wg.Memory[G, Row, D],
    v: wg.Memory[G, Row, E],
    d_out: wg.Memory[G, R, M, E],
    peaks: wg.Memory[G, R, M],
    shifts: wg.Memory[G, R, M],
    deltas: wg.Memory[G, R, M],
    d_lse: wg.Memory[G, R, M],
    peaked: wg.Memory[G],
    d_k: wg.Memory[G, Row, D],
    d_v: wg.Memory[G, Row, E],
    pieces: wg.Memory[Field, Piece],
    block: wg.Size[N],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    *,
    scoring: Scoring,
) -> None:
    """Either gradient may be None."""
    scores, piece = Scores(scoring, None, None, scale, softcap, left, right), _Piece(pieces, N)
    keys, values, has_peaks = piece.read(k), piece.read(v), any_peak(peaked)

    @wg.iterate(R, init=(0.0, 0.0))
    def totals(*by_head: wg.Value) -> tuple[wg.Value, ...]:
        @wg.iterate(M, init=by_head, where=piece.kept(scores))
        def by_queries(keys_acc: wg.Value, values_acc: wg.Value) -> tuple[wg.Value, ...]:
            queries, d_rows = wg.read(q), wg.read(d_out)
            products, d_p = wg.mma(keys, queries), wg.mma(values, d_rows)
            capped = scores.capped(products)
            p = probabilities(scores, scores.biased(capped, None), wg.read(peaks), wg.read(shifts), has_peaks)
            d_scores = score_gradients(p, d_p, wg.read(deltas), d_lse)
            weights, d_products = p.to(v.dtype), through_cap(scores, capped, d_scores).to(q.dtype)
            return wg.mma(d_products, queries, keys_acc), wg.mma(weights, d_rows, values_acc)

        return by_queries

    piece.write(totals[0] * scale, d_k)
    piece.write(totals[1], d_v)
