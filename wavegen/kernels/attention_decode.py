"""Attention for a few queries on many keys, which memory bounds.

The queries of all heads in a group share one tile, along M, so each key is loaded once. Workgroups take a part of the
keys each, and a second kernel merges their results.
"""

import wavegen as wg

from .attention import LEAST_FINITE, B, D, E, G, M, N, R, Scores, Scoring, normalised, online_softmax, write_each

Part, Query, Page, Slot, Entry = wg.dims("Part Query Page Slot Entry")

_PART_GRANULE = 64  # parts that start at a tile's edge waste no step


def _by_head() -> dict[object, wg.Value]:
    return {R: wg.index(M) // wg.size(Query), Query: wg.index(M) % wg.size(Query)}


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
    queries, rate = wg.read(q, at=_by_head()), scores.rate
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

    peak, total, acc = online_softmax(N, scored, lambda: cached(v), kept, rate)
    if peaks is None:
        write_each((normalised(acc, total), scores.statistics(peak, total, q.dtype)[0]), (out, lse))
    else:
        write_each((acc, peak, total), (out, peaks, totals))


def merge_parts(
    sums: wg.Memory[B, G, Part, M, E],
    part_peaks: wg.Memory[B, G, Part, M],
    totals: wg.Memory[B, G, Part, M],
    out: wg.Memory[B, G, M, E],
    lse: wg.Memory[B, G, M],
    peaks: wg.Memory[B, G, R, Query],
    shifts: wg.Memory[B, G, R, Query],
    scale: float,
    softcap: float,
    *,
    scoring: Scoring,
) -> None:
    scores = Scores(scoring, None, None, scale, softcap, 0, 0)

    @wg.iterate(Part, init=(LEAST_FINITE, 0.0, 0.0))
    def merged(peak: wg.Value, total: wg.Value, acc: wg.Value) -> tuple[wg.Value, ...]:
        own_peaks = wg.read(part_peaks)
        new_peak = wg.max(own_peaks, peak, dim=Part)
        weights, alpha = wg.exp((own_peaks - new_peak) * scores.rate), wg.exp((peak - new_peak) * scores.rate)
        return (
            new_peak,
            wg.sum(wg.read(totals) * weights, total * alpha, dim=Part),
            wg.sum(wg.read(sums) * weights, acc * alpha, dim=Part),
        )

    peak, total, acc = merged
    log_sum, *for_gradients = scores.statistics(peak, total, out.dtype)
    write_each((normalised(acc, total), log_sum), (out, lse))
    if peaks is not None:
        write_each(for_gradients, (peaks, shifts), at=_by_head())
