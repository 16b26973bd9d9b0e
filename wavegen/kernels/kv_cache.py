"""A cache of keys and values: where a sequence's keys lie in it, whether they all do, and how new ones get there.

A cache is `[Page, G, Slot, dim]`. The host never reads a GPU's lengths or pages, so a sequence is *wrong* if one of
them points outside the cache. Its rows become NaN, and nothing is appended to it.
"""

from dataclasses import dataclass
from typing import Any

import wavegen as wg

from .attention import B, D, E, G, N, R

Page, Slot, Entry, Query, New, Token, Position, Pair = wg.dims("Page Slot Entry Query New Token Position Pair")


@dataclass(frozen=True)
class Pages:
    """One sequence's. If `page` is None it has a single one: that which the table names, or else that of its number."""

    table: wg.Memory | None
    page: int | None
    sequence: wg.Value

    def number(self, entry: wg.Value | int) -> wg.Value:
        return self.sequence if self.table is None else wg.read(self.table, at={B: self.sequence, Entry: entry})

    def place(self, key: wg.Value) -> dict[Any, wg.Value]:
        if self.page is None:
            return {Page: self.number(0), Slot: key}
        return {Page: self.number(key // self.page), Slot: key % self.page}

    def any_missing(self, first: wg.Value | int, end: wg.Value, count: Any) -> wg.Value | bool:
        """Whether a key from `first` up to `end` is in none of the cache's `count` pages."""
        if self.table is None:
            return False

        def is_missing(entry: wg.Value | int) -> wg.Value:
            return (self.number(entry) < 0) | (self.number(entry) >= count)

        if (page := self.page) is None:
            return (first < end) & is_missing(0)

        def in_use() -> wg.Value:
            return (wg.index(Entry) >= first // page) & (wg.index(Entry) * page < end)

        @wg.iterate(Entry, init=0, where=in_use)
        def missing(so_far: wg.Value) -> wg.Value:
            return wg.max(wg.where(is_missing(wg.index(Entry)), 1, 0), so_far, dim=Entry)

        return (first < end) & (missing != 0)


def key_span(
    lengths: wg.Memory | None, starts: wg.Memory | None, sequence: wg.Value, capacity: Any
) -> tuple[Any, wg.Value, Any]:
    """A sequence's first key and its end, both within the capacity, and whether they were given otherwise."""

    def clamped(memory: wg.Memory, most: wg.Value) -> tuple[wg.Value, wg.Value]:
        given = wg.read(memory, at={B: sequence})
        within = wg.minimum(wg.maximum(given, 0), most)
        return within, within != given

    end, wrong_end = (capacity, False) if lengths is None else clamped(lengths, capacity)
    first, wrong_first = (0, False) if starts is None else clamped(starts, end)
    return first, end, wrong_end | wrong_first


@dataclass(frozen=True)
class Rotary:
    """It turns the first `dim` channels in pairs: of neighbours if `interleaved`, else of one from each half."""

    dim: int
    interleaved: bool
    queries_advance: bool  # or all have the position of the first new key

    def turned(self, memory: wg.Memory, at: dict[Any, Any], position: wg.Value, cos: wg.Memory, sin: wg.Memory) -> Any:
        channel, half = wg.index(D), self.dim // 2
        if self.interleaved:
            pair, partner, leads = channel // 2, channel ^ 1, channel % 2 == 0
        else:
            leads = channel < half
            pair, partner = wg.where(leads, channel, channel - half), wg.where(leads, channel + half, channel - half)
        x, other = (wg.read(memory, at=at | own).to(wg.f32) for own in ({}, {D: partner}))
        cosine, sine = (wg.read(table, at={Position: position, Pair: pair}).to(wg.f32) for table in (cos, sin))
        return wg.where(channel < self.dim, x * cosine + wg.where(leads, -other, other) * sine, x)


def append(
    q: wg.Memory[B, G, R, Query, D],
    k: wg.Memory[B, G, New, D],
    v: wg.Memory[B, G, New, E],
    k_cache: wg.Memory[Page, G, Slot, D],
    v_cache: wg.Memory[Page, G, Slot, E],
    lengths: wg.Memory[B],
    starts: wg.Memory[B],
    table: wg.Memory[B, Entry],
    cos: wg.Memory[Position, Pair],
    sin: wg.Memory[Position, Pair],
    turned_q: wg.Memory[B, G, R, Query, D],
    ends: wg.Memory[B],
    tokens: wg.Size[Token],
    capacity: int,
    *,
    page: int | None,
    rotary: Rotary | None,
) -> None:
    """Puts k and v behind each sequence's keys. `ends` gets the new lengths, and -1 for a wrong sequence."""
    pages, token = Pages(table, page, wg.index(B)), wg.index(Token)
    _, length, wrong = key_span(lengths, None, wg.index(B), capacity - wg.size(New))
    end = length + wg.size(New)
    wrong = wrong | (length < 0) | pages.any_missing(length, end, wg.size(Page))
    if starts is not None:
        wrong = wrong | (wg.read(starts) < 0) | (wg.read(starts) > end)
    keys = wg.read(k, at={New: token})
    if rotary:
        positions = wg.maximum(wg.size(New), wg.size(Query) if rotary.queries_advance else 1)
        wrong = wrong | (length + positions > wg.size(Position))
        keys = rotary.turned(k, {New: token}, length + token, cos, sin)

        @wg.iterate(R, init=0)
        def _(nothing: wg.Value) -> wg.Value:
            position = length + token if rotary.queries_advance else length
            wg.write(rotary.turned(q, {Query: token}, position, cos, sin), turned_q, at={Query: token})
            return nothing

    @wg.when(~wrong & (token < wg.size(New)))
    def _appended() -> None:
        wg.write(keys, k_cache, at=pages.place(length + token))
        wg.write(wg.read(v, at={New: token}), v_cache, at=pages.place(length + token))

    wg.write(wg.where(wrong, -1, end), ends)


def dequantise(x: wg.Memory[B, G, N, D], scales: wg.Memory[B, G], out: wg.Memory[B, G, N, D]) -> None:
    wg.write(wg.read(x).to(wg.f32) * (1.0 if scales is None else wg.read(scales)), out)
