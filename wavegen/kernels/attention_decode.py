"""Attention for a few queries on many keys, which memory bounds.

The queries of all heads in a group share one tile, along M, so each key is loaded once. Workgroups take a part of the
keys each, and a second kernel merges their results.
"""

from typing import Any

import wavegen as wg

from .attention import LEAST_FINITE, B, D, E, G, M, N, R, Scores, Scoring, normalised, online_softmax, write_each
from .kv_cache import Entry, Page, Pages, Query, Slot, key_span
from .pieces import Offset, Row

Part, Pack = wg.dims("Part Pack")

_PART_GRANULE = 64  # parts that start at a tile's edge waste no step


def _own_queries(offsets: wg.Memory | None) -> tuple[dict[Any, Any], wg.Value]:
    """Where the rows along M lie, and how many queries the sequence has.

    Without offsets, each sequence is a pack of its own. With them, one of over `Query` rows is left to another kernel.
    """
    count, head = wg.size(Query), {R: wg.index(M) // wg.size(Query)}
    if offsets is None:
        return head | {Pack: wg.index(B), Row: wg.index(M) % count}, count
    first, end = (wg.read(offsets, at={Offset: wg.index(B) + step}).to(wg.i64) for step in (0, 1))
    own, before_end = wg.where(end - first <= count, wg.maximum(end - first, 0), 0), count - wg.index(M) % count
    return head | {Pack: 0, Row: wg.where(before_end <= own, end - before_end, -1)}, own


def _in_f16(queries: wg.Value, scale: Any) -> tuple[wg.Value, wg.Value]:
    """A pair of fp8 becomes f16 in one instruction, and bf16 in four. So each query is scaled into f16's range."""
    unit = wg.exp2(wg.floor(wg.log2(wg.maximum(wg.max(wg.abs(queries), dim=D).to(wg.f32), 1e-30))) - 13)
    return (queries / unit).to(wg.f16), scale * unit


def decode(
    q: wg.Memory[Pack, G, R, Row, D],
    k: wg.Memory[Page, G, Slot, D],
    v: wg.Memory[Page, G, Slot, E],
    offsets: wg.Memory[Offset],
    lengths: wg.Memory[B],
    starts: wg.Memory[B],
    table: wg.Memory[B, Entry],
    k_scales: wg.Memory[B, G],
    v_scales: wg.Memory[B, G],
    out: wg.Memory[Pack, G, R, Row, E],
    lse: wg.Memory[Pack, G, R, Row],
    sums: wg.Memory[B, G, Part, M, E],
    peaks: wg.Memory[B, G, Part, M],
    totals: wg.Memory[B, G, Part, M],
    batch: wg.Size[B],
    parts: wg.Size[Part],
    rows: wg.Size[M],
    most_queries: wg.Size[Query],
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
    """A single part may write `out` and `lse`. Several write `sums`, `peaks` and `totals`, for `merge_parts`."""
    (places, own), pages, count = _own_queries(offsets), Pages(table, page, wg.index(B)), wg.size(Query)
    queries = wg.read(q, at=places)
    factor: Any = scale if k_scales is None else scale * wg.read(k_scales)
    if q.dtype == wg.bf16 and k.dtype != wg.bf16:
        queries, factor = _in_f16(queries, factor)
    scores = Scores(scoring, None, None, factor, softcap, left, right, slopes)
    begin, length, wrong = key_span(lengths, starts, wg.index(B), wg.size(N))
    length = length if offsets is None else wg.where(own > 0, length, 0)
    begin = wg.maximum(length - own - left, begin) if scoring.limit_left else begin
    first = begin // _PART_GRANULE * _PART_GRANULE
    share = -((first - length) // (wg.size(Part) * _PART_GRANULE)) * _PART_GRANULE
    start = first + wg.index(Part) * share
    start, end = start if isinstance(begin, int) else wg.maximum(start, begin), wg.minimum(start + share, length)
    wrong = wrong | pages.any_missing(start, end, wg.size(Page))

    def ahead() -> wg.Value:
        return wg.index(N) - (wg.index(M) % count + length - count)

    def kept() -> wg.Value:
        return (wg.index(N) >= start) & (wg.index(N) < end) & scores.in_window(ahead())

    def cached(memory: wg.Memory) -> wg.Value:
        """As a gather, even from a flat cache: what lies past the length is then never loaded."""
        key = wg.index(N)
        place = pages.place(wg.where(key < length, key, -1) if page is None else key)
        return wg.read(memory, at=place).to(queries.dtype)

    def scored() -> wg.Value:
        return scores.biased(scores.capped(wg.mma(queries, cached(k))), scores.slope_bias(ahead(), {R: places[R]}))

    peak, total, acc = online_softmax(N, scored, lambda: cached(v), kept, scores.rate)
    total, acc = wg.where(wrong, float("nan"), total), acc if v_scales is None else acc * wg.read(v_scales)
    own_places = places | {Pack: places[Pack] + wg.index(Part)}  # which adds 0, and shows that no two parts race
    write_each((normalised(acc, total), scores.statistics(peak, total, q.dtype)[0]), (out, lse), at=own_places)
    write_each((acc, peak, total), (sums, peaks, totals))


def merge_parts(
    sums: wg.Memory[B, G, Part, M, E],
    part_peaks: wg.Memory[B, G, Part, M],
    totals: wg.Memory[B, G, Part, M],
    offsets: wg.Memory[Offset],
    out: wg.Memory[Pack, G, R, Row, E],
    lse: wg.Memory[Pack, G, R, Row],
    peaks: wg.Memory[Pack, G, R, Row],
    shifts: wg.Memory[Pack, G, R, Row],
    most_queries: wg.Size[Query],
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
    results = normalised(acc, total), *scores.statistics(peak, total, out.dtype)
    write_each(results, (out, lse, peaks, shifts), at=_own_queries(offsets)[0])
