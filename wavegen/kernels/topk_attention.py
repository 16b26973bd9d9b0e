"""Causal top-k attention and its gradients, over the slots that `topk_selection.py` fills.

A workgroup takes one block of rows, or of slots. The block's number is a scalar, so what is read for it from a tensor
can bound a loop whose tiles TMA loads. `Row` and `Slot` are whole axes, and `M` and `N` walk or split them.

Each loop's condition is `bounds & (sure | exact)`. `sure` adds no position: it tells which steps need no mask.
"""

from collections.abc import Callable

import wavegen as wg

from .attention import B, D, E, G, M, N, R, Scores, Scoring, normalised, online_softmax, write_each
from .attention_backward import probabilities
from .topk_selection import Chunk, Key, Slot, Within

Block, Row = wg.dims("Block Row")

BLOCK = 128  # rows or slots; a chunk has a whole number of blocks of each


def _scores(scale: float) -> Scores:
    return Scores(
        Scoring(capped=False, limit_left=False, limit_right=False, late_scale=False), None, None, scale, 1, 0, 0
    )


def _from_to(position: wg.Value, first: wg.Value, stop: wg.Value | int) -> wg.Value:
    """Terms with both dims of the scores mask only those, and leave the MMAs' operands as they were loaded."""
    position = wg.full([M, N], position)
    return (position >= first) & (position < stop)


def _block_of_rows(
    ends: wg.Memory, firsts: wg.Memory, stops: wg.Memory, keep: int
) -> tuple[dict[object, wg.Value], dict[object, wg.Value], Callable[[], wg.Value]]:
    """Where this workgroup's rows are, where their chunk is, and which of its slots they keep."""
    origin = wg.index(Block) * BLOCK
    chunk, within, row = {Chunk: origin // wg.size(Within)}, origin % wg.size(Within), origin + wg.index(M)
    first, last_first = (wg.read(firsts, at=chunk | {Within: within + offset}) for offset in (0, BLOCK - 1))
    stop, own_stop = (wg.read(stops, at=chunk | {Within: within + offset}) for offset in (BLOCK - 1, wg.index(M)))

    def kept() -> wg.Value:
        present = (wg.index(N) < own_stop) & (row < wg.read(ends, at=chunk))
        return _from_to(wg.index(N), first, stop) & (_from_to(wg.index(N), last_first, keep) | present)

    return {Row: row}, chunk, kept


def topk_attention(
    q: wg.Memory[B, G, R, Row, D],
    k: wg.Memory[B, G, Chunk, N, D],
    v: wg.Memory[B, G, Chunk, N, E],
    out: wg.Memory[B, G, R, Row, E],
    peaks: wg.Memory[B, G, R, Row],
    shifts: wg.Memory[B, G, R, Row],
    biases: wg.Memory[B, G, Chunk, N],
    ends: wg.Memory[B, G, Chunk, N],
    firsts: wg.Memory[B, G, Chunk, Within],
    stops: wg.Memory[B, G, Chunk, Within],
    blocks: wg.Size[Block],
    block: wg.Size[M],
    keep: int,
    scale: float,
) -> None:
    rows, chunk, kept = _block_of_rows(ends, firsts, stops, keep)
    queries = wg.read(q, at=rows)

    def scored() -> wg.Value:
        return _scores(scale).biased(wg.mma(queries, wg.read(k, at=chunk)), wg.read(biases, at=chunk))

    peak, total, acc = online_softmax(N, scored, lambda: wg.read(v, at=chunk), kept, 1.0)
    wg.write(normalised(acc, total), out, at=rows)
    write_each(_scores(scale).statistics(peak, total, q.dtype)[1:], (peaks, shifts), at=rows)


def topk_query_gradients(
    q: wg.Memory[B, G, R, Row, D],
    k: wg.Memory[B, G, Chunk, N, D],
    v: wg.Memory[B, G, Chunk, N, E],
    d_out: wg.Memory[B, G, R, Row, E],
    peaks: wg.Memory[B, G, R, Row],
    shifts: wg.Memory[B, G, R, Row],
    deltas: wg.Memory[B, G, R, Row],
    d_q: wg.Memory[B, G, R, Row, D],
    biases: wg.Memory[B, G, Chunk, N],
    ends: wg.Memory[B, G, Chunk, N],
    firsts: wg.Memory[B, G, Chunk, Within],
    stops: wg.Memory[B, G, Chunk, Within],
    blocks: wg.Size[Block],
    block: wg.Size[M],
    keep: int,
    scale: float,
) -> None:
    rows, chunk, kept = _block_of_rows(ends, firsts, stops, keep)
    queries, d_rows, peak, shift, delta = (wg.read(x, at=rows) for x in (q, d_out, peaks, shifts, deltas))

    @wg.iterate(N, init=0.0, where=kept)
    def total(acc: wg.Value) -> wg.Value:
        keys = wg.read(k, at=chunk)
        products, d_p = wg.mma(queries, keys), wg.mma(d_rows, wg.read(v, at=chunk))
        p = probabilities(_scores(scale), _scores(scale).biased(products, wg.read(biases, at=chunk)), peak, shift)
        return wg.mma((p * (d_p - delta)).to(k.dtype), keys, acc)

    wg.write(total * scale, d_q, at=rows)


def topk_key_gradients(
    q: wg.Memory[B, G, R, M, D],
    k: wg.Memory[B, G, Chunk, Slot, D],
    v: wg.Memory[B, G, Chunk, Slot, E],
    d_out: wg.Memory[B, G, R, M, E],
    peaks: wg.Memory[B, G, R, M],
    shifts: wg.Memory[B, G, R, M],
    deltas: wg.Memory[B, G, R, M],
    d_k: wg.Memory[B, G, Key, D],
    d_v: wg.Memory[B, G, Key, E],
    d_importance: wg.Memory[B, G, Key],
    keys: wg.Memory[B, G, Chunk, Slot],
    biases: wg.Memory[B, G, Chunk, Slot],
    starts: wg.Memory[B, G, Chunk, Slot],
    ends: wg.Memory[B, G, Chunk, Slot],
    first_starts: wg.Memory[B, G, Chunk, Block],
    last_starts: wg.Memory[B, G, Chunk, Block],
    first_ends: wg.Memory[B, G, Chunk, Block],
    last_ends: wg.Memory[B, G, Chunk, Block],
    block: wg.Size[N],
    scale: float,
) -> None:
    """Adds each chunk's share to the gradients that are not None. A key has at most one slot in a chunk."""
    slots = {Slot: wg.index(Block) * BLOCK + wg.index(N)}
    own_k, own_v, bias, start, end = (wg.read(x, at=slots) for x in (k, v, biases, starts, ends))
    first, last_start, first_end, stop = map(wg.read, (first_starts, last_starts, first_ends, last_ends))

    def served() -> wg.Value:
        row = wg.index(M)
        return _from_to(row, first, stop) & (_from_to(row, last_start, first_end) | _from_to(row, start, end))

    @wg.iterate(R, init=(0.0, 0.0, 0.0))
    def totals(*by_head: wg.Value) -> tuple[wg.Value, ...]:
        @wg.iterate(M, init=by_head, where=served)
        def by_queries(keys_acc: wg.Value, values_acc: wg.Value, per_key: wg.Value) -> tuple[wg.Value, ...]:
            queries, d_rows = wg.read(q), wg.read(d_out)
            products, d_p = wg.mma(own_k, queries), wg.mma(own_v, d_rows)
            p = probabilities(_scores(scale), _scores(scale).biased(products, bias), wg.read(peaks), wg.read(shifts))
            d_scores = p * (d_p - wg.read(deltas))
            weights, d_products, per_key = p.to(v.dtype), d_scores.to(q.dtype), wg.sum(d_scores, per_key, dim=M)
            return wg.mma(d_products, queries, keys_acc), wg.mma(weights, d_rows, values_acc), per_key

        return by_queries

    at = {Key: wg.read(keys, at=slots)}
    for total, gradient in zip((totals[0] * scale, *totals[1:]), (d_k, d_v, d_importance)):
        if gradient is not None:
            wg.atomic_add(total, gradient, at=at)
