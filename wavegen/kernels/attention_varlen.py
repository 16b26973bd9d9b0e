"""Attention on packed sequences, whose rows lie end to end.

A workgroup owns one of the pieces that `pieces.py` cuts. Its loop walks the other side's whole pack, bounded to that
piece's sequence. So loads are those of dense attention, and no workgroup waits out a longest sequence.
"""

from collections.abc import Callable, Sequence
from functools import partial

import wavegen as wg

from .attention import B, D, Dropout, E, G, M, N, R, Scores, Scoring, normalised, online_softmax
from .attention_backward import any_peak, probabilities, score_gradients, through_cap
from .kv_cache import Entry, Page, Pages, Slot
from .pieces import Field, OwnPiece, Piece, Row


def keys_by_sequence(scoring: Scoring) -> bool:
    """Whether tiles of keys start with their sequence. TMA could not load dropout's words from there."""
    return not scoring.drops


def _attend(
    piece: OwnPiece,
    scores: Scores,
    dropout: Dropout,
    q: wg.Memory,
    keys: Callable[[], wg.Value],
    values: Callable[[], wg.Value],
    results: Sequence[wg.Memory | None],
) -> None:
    queries = piece.read(q)

    def scored() -> wg.Value:
        return scores.biased(scores.capped(wg.mma(queries, keys())), piece.bias(scores))

    def thinned(p: wg.Value) -> wg.Value:
        return dropout.thinning({Row: piece.rows})(p)

    peak, total, acc = online_softmax(N, scored, values, piece.kept(scores), scores.rate, thinned)
    total = piece.spoilt(total)
    found = dropout.restored(normalised(acc, total)), *scores.statistics(peak, total, q.dtype)
    for value, memory in zip(found, results):
        piece.write(value, memory)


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
    slopes: wg.Memory[B, G, R],
    query_words: wg.Memory[G, R, Row],
    key_words: wg.Memory[G, R, N],
    dropout_p: float,
    *,
    scoring: Scoring,
) -> None:
    scores = Scores(scoring, None, None, scale, softcap, left, right, slopes)
    piece = OwnPiece(pieces, M, by_sequence=keys_by_sequence(scoring))
    keys, values = (partial(piece.read_others, memory) for memory in (k, v))
    _attend(piece, scores, Dropout(query_words, key_words, dropout_p), q, keys, values, (out, lse, peaks, shifts))


def packed_on_cache(
    q: wg.Memory[G, R, Row, D],
    k: wg.Memory[Page, G, Slot, D],
    v: wg.Memory[Page, G, Slot, E],
    table: wg.Memory[B, Entry],
    out: wg.Memory[G, R, Row, E],
    lse: wg.Memory[G, R, Row],
    pieces: wg.Memory[Field, Piece],
    block: wg.Size[M],
    capacity: wg.Size[N],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    slopes: wg.Memory[B, G, R],
    *,
    scoring: Scoring,
    page: int | None,
) -> None:
    """The same, where only the queries are packed."""
    scores, piece = Scores(scoring, None, None, scale, softcap, left, right, slopes), OwnPiece(pieces, M)
    pages = Pages(table, page, piece.sequence)

    def cached(memory: wg.Memory) -> Callable[[], wg.Value]:
        return lambda: wg.read(memory, at=pages.place(wg.index(N)))

    _attend(piece, scores, Dropout(None, None, 0.0), q, cached(k), cached(v), (out, lse))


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
    slopes: wg.Memory[B, G, R],
    query_words: wg.Memory[G, R, Row],
    key_words: wg.Memory[G, R, N],
    dropout_p: float,
    *,
    scoring: Scoring,
) -> None:
    scores = Scores(scoring, None, None, scale, softcap, left, right, slopes)
    piece = OwnPiece(pieces, M, by_sequence=keys_by_sequence(scoring))
    queries, d_rows, peak, shift, delta = map(piece.read, (q, d_out, peaks, shifts, deltas))
    has_peaks, dropout = any_peak(peaked), Dropout(query_words, key_words, dropout_p)

    @wg.iterate(N, init=0.0, where=piece.kept(scores))
    def total(acc: wg.Value) -> wg.Value:
        keys = piece.read_others(k)
        products, d_p = wg.mma(queries, keys), wg.mma(d_rows, piece.read_others(v))
        capped = scores.capped(products)
        p = probabilities(scores, scores.biased(capped, piece.bias(scores)), peak, shift, has_peaks)
        d_scores, _ = score_gradients(p, d_p, delta, d_lse, dropout, {Row: piece.rows})
        return wg.mma(through_cap(scores, capped, d_scores).to(k.dtype), keys, acc)

    piece.write(total * piece.spoilt(scale), d_q)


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
    slopes: wg.Memory[B, G, R],
    query_words: wg.Memory[G, R, M],
    key_words: wg.Memory[G, R, Row],
    dropout_p: float,
    *,
    scoring: Scoring,
) -> None:
    """Either gradient may be None."""
    scores = Scores(scoring, None, None, scale, softcap, left, right, slopes)
    piece, dropout = OwnPiece(pieces, N), Dropout(query_words, key_words, dropout_p)
    keys, values, has_peaks = piece.read(k), piece.read(v), any_peak(peaked)

    @wg.iterate(R, init=(0.0, 0.0))
    def totals(*by_head: wg.Value) -> tuple[wg.Value, ...]:
        @wg.iterate(M, init=by_head, where=piece.kept(scores))
        def by_queries(keys_acc: wg.Value, values_acc: wg.Value) -> tuple[wg.Value, ...]:
            queries, d_rows = wg.read(q), wg.read(d_out)
            products, d_p = wg.mma(keys, queries), wg.mma(values, d_rows)
            capped = scores.capped(products)
            s = scores.biased(capped, piece.bias(scores))
            p = probabilities(scores, s, wg.read(peaks), wg.read(shifts), has_peaks)
            d_scores, left = score_gradients(p, d_p, wg.read(deltas), d_lse, dropout, key_at={Row: piece.rows})
            weights, d_products = left.to(v.dtype), through_cap(scores, capped, d_scores).to(q.dtype)
            return wg.mma(d_products, queries, keys_acc), wg.mma(weights, d_rows, values_acc)

        return by_queries

    piece.write(totals[0] * piece.spoilt(scale), d_k)
    piece.write(totals[1] * piece.spoilt(dropout.restored(1.0)), d_v)
