"""Attention's gradients. One kernel owns a tile of queries and another a tile of keys, and each recomputes the
probabilities. That is two more matmuls than a single kernel needs, but no workgroup adds to another's q, k or v.
"""

import wavegen as wg

from .attention import LOG2_E, B, BiasHead, D, E, G, M, MaskHead, N, R, Scores, Scoring, head_of

Outer, Inner, BiasBatch = wg.dims("Outer Inner BiasBatch")


def row_statistics(
    out: wg.Memory[B, G, R, M, E],
    d_out: wg.Memory[B, G, R, M, E],
    log_totals: wg.Memory[B, G, R, M],
    d_lse: wg.Memory[B, G, R, M],
    shifts: wg.Memory[B, G, R, M],
    deltas: wg.Memory[B, G, R, M],
) -> None:
    """What each row takes from its exponents, in units of log 2, and from the gradients of its probabilities."""
    log_total = wg.read(log_totals)
    wg.write(wg.where(log_total == float("-inf"), float("inf"), log_total * LOG2_E), shifts)
    delta = wg.sum(wg.read(out).to(wg.f32) * wg.read(d_out).to(wg.f32), dim=E)
    wg.write(delta if d_lse is None else delta - wg.read(d_lse), deltas)


def probabilities(
    scores: Scores, capped: wg.Value, bias: wg.Value | None, peak: wg.Value | None, shift: wg.Value
) -> wg.Value:
    """A peak that is kept apart comes off first, and exactly: added to a huge bias, the log total would be lost."""
    if peak is None:
        return wg.exp2(capped * (scores.factor * LOG2_E) - shift)
    return wg.exp2((scores.biased(capped, bias) - peak) * LOG2_E - shift)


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
    d_q: wg.Memory[B, G, R, M, D],
    mask: wg.Memory[B, MaskHead, M, N],
    bias: wg.Memory[B, BiasHead, M, N],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    *,
    scoring: Scoring,
) -> None:
    scores, queries, d_rows = Scores(scoring, mask, bias, scale, softcap, left, right), wg.read(q), wg.read(d_out)
    peak, shift, delta = None if peaks is None else wg.read(peaks), wg.read(shifts), wg.read(deltas)

    @wg.iterate(N, init=0.0, where=scores.kept(wg.index(R)))
    def total(acc: wg.Value) -> wg.Value:
        keys = wg.read(k)
        products, d_p = wg.mma(queries, keys), wg.mma(d_rows, wg.read(v))
        capped = scores.capped(products)
        p = probabilities(scores, capped, scores.read_bias(wg.index(R)), peak, shift)
        return wg.mma(through_cap(scores, capped, p * (d_p - delta)).to(k.dtype), keys, acc)

    wg.write(total * scale, d_q)


def key_gradients(
    q: wg.Memory[B, G, R, M, D],
    k: wg.Memory[B, G, N, D],
    v: wg.Memory[B, G, N, E],
    d_out: wg.Memory[B, G, R, M, E],
    peaks: wg.Memory[B, G, R, M],
    shifts: wg.Memory[B, G, R, M],
    deltas: wg.Memory[B, G, R, M],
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
    *,
    scoring: Scoring,
    heads_inside: bool,
    adds_bias: bool,
) -> None:
    """Each gradient may be None. A group's heads are walked outside the queries, or with `heads_inside` inside them.

    Heads that share their mask and bias can go inside, where they sum the bias' gradient in registers. `adds_bias`
    says that others still add to the same elements.
    """
    scores, keys, values = Scores(scoring, mask, bias, scale, softcap, left, right), wg.read(k), wg.read(v)

    def step(
        member: wg.Value, biases: wg.Value | None, keys_acc: wg.Value, values_acc: wg.Value
    ) -> tuple[wg.Value, ...]:
        at = {R: member}
        queries, d_rows = wg.read(q, at=at), wg.read(d_out, at=at)
        products, d_p = wg.mma(keys, queries), wg.mma(values, d_rows)
        capped = scores.capped(products)
        biases = biases if heads_inside else scores.read_bias(member)
        p = probabilities(
            scores, capped, biases, None if peaks is None else wg.read(peaks, at=at), wg.read(shifts, at=at)
        )
        d_scores = p * (d_p - wg.read(deltas, at=at))
        weights, d_products = p.to(v.dtype), through_cap(scores, capped, d_scores).to(q.dtype)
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
        wg.write(totals[1], d_v)
