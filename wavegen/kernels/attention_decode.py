"""Attention for a few queries on many keys, which memory bounds.

The queries of all heads in a group share one tile, along M, so each key is loaded once. Workgroups take a part of the
keys each, and a second kernel merges their results.
"""

import wavegen as wg

from .attention import LEAST_FINITE, B, D, E, G, M, N, R, Scores, Scoring, normalised, online_softmax

Part, Query, Page, Slot, Entry = wg.dims("Part Query Page Slot Entry")

_PART_GRANULE = 64  # parts that start at a tile's edge waste no step


def _finish(peak: wg.Value, total: wg.Value, acc: wg.Value, out: wg.Memory, lse: wg.Memory | None) -> None:
    wg.write(normalised(acc, total), out)
    if lse is not None:
        wg.write(peak + wg.log(total), lse)


def decode(
    q: wg.Memory[B, G, R, Query, D],
    k: wg.Memory[Page, G, Slot, D],
    v: wg.Memory[Page, G, Slot, E],
    lengths: wg.Memory[B],
    table: wg.Memory[B, Entry],
    capacity: wg.Size[N],
    out: wg.Memory[B, G, Part, M, E],
    lse: wg.Memory[B, G, Part, M],
    peaks: wg.Memory[B, G, Part, M],
    totals: wg.Memory[B, G, Part, M],
    scale: float,
    softcap: float,
    left: int,
    right: int,
    *,
    scoring: Scoring,
    page: int | None,
) -> None:
    """Without a table, a batch is one page. With `peaks` and `totals`, `out` is left for `merge_parts` to normalise."""
    scores, count = Scores(scoring, None, None, scale, softcap, left, right), wg.size(Query)
    queries, rate = wg.read(q, at={R: wg.index(M) // count, Query: wg.index(M) % count}), scores.rate
    length = wg.size(N) if lengths is None else wg.minimum(wg.maximum(wg.read(lengths), 0), wg.size(N))
    first = wg.maximum(length - count - left, 0) // _PART_GRANULE * _PART_GRANULE if scoring.limit_left else 0
    share = -((first - length) // (wg.size(Part) * _PART_GRANULE)) * _PART_GRANULE
    start = first + wg.index(Part) * share

    def kept() -> wg.Value:
        in_part = (wg.index(N) >= start) & (wg.index(N) < wg.minimum(start + share, length))
        return in_part & scores.in_window(wg.index(N) - (wg.index(M) % count + length - count))

    def cached(memory: wg.Memory) -> wg.Value:
        """As a gather, even from a flat cache: what lies past the length is then never loaded."""
        key = wg.index(N)
        if page is None:
            return wg.read(memory, at={Page: wg.index(B), Slot: wg.where(key < length, key, -1)})
        return wg.read(memory, at={Page: wg.read(table, at={Entry: key // page}), Slot: key % page})

    def scored() -> wg.Value:
        return scores.biased(scores.capped(wg.mma(queries, cached(k))), None)

    peak, total, acc = online_softmax(N, scored, lambda: cached(v), kept, rate, biased=False)
    if peaks is None:
        return _finish(peak * rate, total, acc, out, lse)
    for value, memory in ((acc, out), (peak * rate, peaks), (total, totals)):
        wg.write(value, memory)


def merge_parts(
    sums: wg.Memory[B, G, Part, M, E],
    peaks: wg.Memory[B, G, Part, M],
    totals: wg.Memory[B, G, Part, M],
    out: wg.Memory[B, G, M, E],
    lse: wg.Memory[B, G, M],
) -> None:
    @wg.iterate(Part, init=(LEAST_FINITE, 0.0, 0.0))
    def merged(peak: wg.Value, total: wg.Value, acc: wg.Value) -> tuple[wg.Value, ...]:
        own_peaks = wg.read(peaks)
        new_peak = wg.max(own_peaks, peak, dim=Part)
        weights, alpha = wg.exp(own_peaks - new_peak), wg.exp(peak - new_peak)
        return (
            new_peak,
            wg.sum(wg.read(totals) * weights, total * alpha, dim=Part),
            wg.sum(wg.read(sums) * weights, acc * alpha, dim=Part),
        )

    peak, total, acc = merged
    _finish(peak, total, acc, out, lse)
