"""Attention's gradients. One kernel owns a tile of queries and another a tile of keys, and each recomputes the
probabilities. That is two more matmuls than a single kernel needs, but no workgroup adds to another's q, k or v.

Large scores magnify any rounding that one pass does and another does not. So each pass forms a score from the same
products in the same order, and takes the row's peak off it exactly.
"""

from typing import Any

import wavegen as wg

from .attention import LOG2_E, B, BiasHead, D, Dropout, E, G, M, MaskHead, N, R, Scores, Scoring, head_of

Outer, Inner, BiasBatch, Column = wg.dims("Outer Inner BiasBatch Column")


def row_deltas(
    out: wg.Memory[B, G, R, M, E],
    d_out: wg.Memory[B, G, R, M, E],
    d_lse: wg.Memory[B, G, R, M],
    deltas: wg.Memory[B, G, R, M],
) -> None:
    """What each row takes from the gradients of its probabilities, `d_out . v`.

    Where one key has all the weight, `out` is its value, and the two must cancel. So this too is summed by an MMA.
    """
    products = wg.mma(wg.read(d_out), wg.rename(wg.read(out), {M: Column}))
    diagonal = wg.where(wg.index(M) == wg.index(Column), wg.index(M), -1)
    wg.write(products if d_lse is None else products - wg.read(d_lse), deltas, at={M: diagonal})


def find_peaks(peaks: wg.Memory[B, G, R, M], peaked: wg.Memory[B, G]) -> None:
    """Whether any row of a key head has a peak other than 0."""

    @wg.iterate(R, init=0)
    def found(by_head: wg.Value) -> wg.Value:
        @wg.iterate(M, init=by_head)
        def by_rows(so_far: wg.Value) -> wg.Value:
            return wg.max(wg.where(wg.read(peaks) != 0, 1, 0), so_far, dim=M)

        return by_rows

    wg.write(found, peaked)


def any_peak(peaked: wg.Memory | None) -> wg.Value | None:
    return None if peaked is None else wg.read(peaked) != 0


def probabilities(
    scores: Scores, s: wg.Value, peak: wg.Value, shift: wg.Value, peaked: wg.Value | None = None
) -> wg.Value:
    """From what `Scores.statistics` gives. Where `peaked` is false, every peak is 0 and need not be read."""
    below_peak = s - peak if peaked is None else wg.where(peaked, s - peak, s)
    return wg.exp2(below_peak * (scores.rate * LOG2_E) - shift)


def score_gradients(
    p: wg.Value,
    d_p: wg.Value,
    delta: wg.Value,
    d_lse: wg.Memory | None,
    dropout: Dropout,
    at: Any = None,
    key_at: Any = None,
) -> tuple[wg.Value, wg.Value]:
    """Also gives the weights that dropout leaves. `at` is the place of the queries.

    `d_lse` is None if `delta` has it already. That saves an addition, but rounds it to the size of `d_p`.
    """
    difference = dropout.restored(d_p) - delta
    thinned = dropout.thinning(at, key_at)  # only now, or its bools would be held while `d_p` is awaited
    difference = thinned(difference, -delta)
    return p * (difference if d_lse is None else difference + wg.read(d_lse, at=at)), thinned(p)


def through_cap(scores: Scores, capped: wg.Value, d_scores: wg.Value) -> wg.Value:
    """The gradient of the products, but for the scale."""
    return d_scores * (1 - capped * capped) if scores.scoring.capped else d_scores


def query_gradients(
    q: wg.Memory[B, G, R, M, D],
    k: wg.Memory[B, G, N, D],
    v: wg.Memory[B, G, N, E],
    d_out: wg.Memory[B, G, R, M, E],
    peaks: wg.Memory[B, G, R, M],
    shifts: wg.Memory[B, G, R, M],
    deltas: wg.Memory[B, G, R, M],
    d_lse: wg.Memory[B, G, R, M],
    peaked: wg.Memory[B, G],
    d_q: wg.Memory[B, G, R, M, D],
    mask: wg.Memory[B, MaskHead, M, N],
    bias: wg.Memory[B, BiasHead, M, N],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    slopes: wg.Memory[B, G, R],
    query_words: wg.Memory[B, G, R, M],
    key_words: wg.Memory[B, G, R, N],
    dropout_p: float,
    *,
    scoring: Scoring,
) -> None:
    scores = Scores(scoring, mask, bias, scale, softcap, left, right, slopes)
    queries, d_rows, dropout = wg.read(q), wg.read(d_out), Dropout(query_words, key_words, dropout_p)
    peak, shift, delta, has_peaks = wg.read(peaks), wg.read(shifts), wg.read(deltas), any_peak(peaked)

    @wg.iterate(N, init=0.0, where=scores.kept(wg.index(R)))
    def total(acc: wg.Value) -> wg.Value:
        keys = wg.read(k)
        products, d_p = wg.mma(queries, keys), wg.mma(d_rows, wg.read(v))
        capped = scores.capped(products)
        p = probabilities(scores, scores.biased(capped, scores.read_bias(wg.index(R))), peak, shift, has_peaks)
        d_scores, _ = score_gradients(p, d_p, delta, d_lse, dropout)
        return wg.mma(through_cap(scores, capped, d_scores).to(k.dtype), keys, acc)

    wg.write(total * scale, d_q)


def key_gradients(
    q: wg.Memory[B, G, R, M, D],
    k: wg.Memory[B, G, N, D],
    v: wg.Memory[B, G, N, E],
    d_out: wg.Memory[B, G, R, M, E],
    peaks: wg.Memory[B, G, R, M],
    shifts: wg.Memory[B, G, R, M],
    deltas: wg.Memory[B, G, R, M],
    d_lse: wg.Memory[B, G, R, M],
    peaked: wg.Memory[B, G],
    d_k: wg.Memory[B, G, N, D],
    d_v: wg.Memory[B, G, N, E],
    d_bias: wg.Memory[BiasBatch, BiasHead, M, N],
    d_key_bias: wg.Memory[B, G, R, N],
    outer: wg.Size[Outer],
    inner: wg.Size[Inner],
    mask: wg.Memory[B, MaskHead, M, N],
    bias: wg.Memory[B, BiasHead, M, N],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    slopes: wg.Memory[B, G, R],
    query_words: wg.Memory[B, G, R, M],
    key_words: wg.Memory[B, G, R, N],
    dropout_p: float,
    *,
    scoring: Scoring,
    heads_inside: bool,
    adds_bias: bool,
) -> None:
    """Each gradient may be None. A group's heads are walked outside the queries, or with `heads_inside` inside them.

    Heads that share their mask and bias can go inside, where they sum the bias' gradient in registers. `adds_bias`
    says that others still add to the same elements.
    """
    scores, keys, values = Scores(scoring, mask, bias, scale, softcap, left, right, slopes), wg.read(k), wg.read(v)
    has_peaks, dropout = any_peak(peaked), Dropout(query_words, key_words, dropout_p)

    def step(
        member: wg.Value, biases: wg.Value | None, keys_acc: wg.Value, values_acc: wg.Value
    ) -> tuple[wg.Value, ...]:
        at = {R: member}
        queries, d_rows = wg.read(q, at=at), wg.read(d_out, at=at)
        products, d_p = wg.mma(keys, queries), wg.mma(values, d_rows)
        capped = scores.capped(products)
        biases = biases if heads_inside else scores.read_bias(member)
        s = scores.biased(capped, biases)
        p = probabilities(scores, s, wg.read(peaks, at=at), wg.read(shifts, at=at), has_peaks)
        d_scores, left = score_gradients(p, d_p, wg.read(deltas, at=at), d_lse, dropout, at, at)
        weights, d_products = left.to(v.dtype), through_cap(scores, capped, d_scores).to(q.dtype)
        return wg.mma(d_products, queries, keys_acc), wg.mma(weights, d_rows, values_acc), d_scores

    @wg.iterate(Outer, init=(0.0, 0.0))
    def totals(*by_head: wg.Value) -> tuple[wg.Value, ...]:
        member = wg.index(Outer)

        @wg.iterate(M, init=(*by_head, 0.0), where=scores.kept(member))
        def by_queries(keys_acc: wg.Value, values_acc: wg.Value, per_key: wg.Value) -> tuple[wg.Value, ...]:
            if heads_inside:
                biases = scores.read_bias(member)

                @wg.iterate(Inner, init=(keys_acc, values_acc, 0.0))
                def by_member(*sums: wg.Value) -> tuple[wg.Value, ...]:
                    *accumulators, d_scores = step(wg.index(Inner), biases, *sums[:2])
                    return *accumulators, sums[2] + d_scores

                keys_acc, values_acc, d_scores = by_member
            else:
                keys_acc, values_acc, d_scores = step(member, None, keys_acc, values_acc)
            if d_bias is not None:
                at = {BiasBatch: wg.index(B) % wg.size(BiasBatch), BiasHead: head_of(BiasHead, member)}
                (wg.atomic_add if adds_bias else wg.write)(d_scores, d_bias, at=at)
            return keys_acc, values_acc, wg.sum(d_scores, per_key, dim=M)

        if d_key_bias is not None:
            wg.write(by_queries[2], d_key_bias, at={R: member})
        return by_queries[:2]

    if d_k is not None:
        wg.write(totals[0] * scale, d_k)
    if d_v is not None:
        wg.write(dropout.restored(totals[1]), d_v)
