"""Finds the keys that each row keeps under causal top-k attention, and copies them to where tiles can load them.

A key's *merit* is its place by importance, from 1 for the least; 0 stands for no key. A key *enters* if its own row
keeps it. Once `keep` have entered, each further one drives out the least of those left, which never returns. So the
n-th to go is the n-th least of all that enter, and two prefix sums give every key's interval of rows.

Rows are taken in chunks. A chunk's *slots* hold the `keep` best keys before it, the least first, and then those that
enter within it, in order. The keys of neighbouring rows thus lie in one short run of slots.

A *place* is a key's position plus a padding that makes the chunks of keys and of rows meet.
"""

from collections.abc import Callable

import wavegen as wg

from .attention import B, D, E, G

Chunk, KeyChunk, Within, Earlier, Best, Key, Place, Slot, Halving = wg.dims(
    "Chunk KeyChunk Within Earlier Best Key Place Slot Halving"
)


def _count(holds: Callable[[wg.Value], wg.Value], length: wg.Value | int) -> wg.Value:
    """By bisection, how many of the first `length` positions meet a condition that holds for a prefix of them."""

    @wg.iterate(Halving, init=0)
    def count(found: wg.Value) -> wg.Value:
        more = found + (1 << (wg.size(Halving) - 1 - wg.index(Halving)))
        return wg.where((more <= length) & holds(more - 1), more, found)

    return count


def merge_best(
    best: wg.Memory[B, G, KeyChunk, Best],
    merged: wg.Memory[B, G, KeyChunk, Best],
    distance: int,
    halvings: wg.Size[Halving],
) -> None:
    """One step of a scan over ascending lists of merits: the upper half of each and the one `distance` before it."""
    before, keep = wg.index(KeyChunk) - distance, wg.size(Best)
    own, other = wg.read(best), wg.read(best, at={KeyChunk: before})
    below_own = _count(lambda i: wg.read(best, at={KeyChunk: before, Best: i}) < own, keep)
    below_other = _count(lambda i: wg.read(best, at={Best: i}) <= other, keep)
    wg.write(own, merged, at={Best: wg.index(Best) + below_own - keep})
    wg.write(other, merged, at={Best: wg.index(Best) + below_other - keep})


def mark_entries(
    merits: wg.Memory[B, G, KeyChunk, Within],
    same_merits: wg.Memory[B, G, KeyChunk, Earlier],
    best: wg.Memory[B, G, KeyChunk, Best],
    by_place: wg.Memory[B, G, Place],
    by_merit: wg.Memory[B, G, Place],
    halvings: wg.Size[Halving],
) -> None:
    """Sets `by_place` one past the place of each key that enters, and `by_merit` at its merit."""
    merit, chunk = wg.read(merits), wg.index(KeyChunk)
    beaten = _count(lambda i: wg.read(best, at={KeyChunk: chunk - 1, Best: i}) < merit, wg.size(Best))

    @wg.iterate(Earlier, init=0.0, where=lambda: wg.index(Earlier) < wg.index(Within))
    def rivals(count: wg.Value) -> wg.Value:
        return wg.sum(wg.where(wg.read(same_merits) > merit, 1.0, 0.0), count, dim=Earlier)

    @wg.when(rivals < beaten)
    def _() -> None:
        wg.write(1, by_place, at={Place: chunk * wg.size(Within) + wg.index(Within) + 1})
        wg.write(1, by_merit, at={Place: merit})


def assign_slots(
    importance: wg.Memory[B, G, Key],
    order: wg.Memory[B, G, Key],
    merits: wg.Memory[B, G, KeyChunk, Within],
    best: wg.Memory[B, G, KeyChunk, Best],
    entered: wg.Memory[B, G, Place],
    up_to_merit: wg.Memory[B, G, Place],
    keys: wg.Memory[B, G, Chunk, Slot],
    biases: wg.Memory[B, G, Chunk, Slot],
    starts: wg.Memory[B, G, Chunk, Slot],
    ends: wg.Memory[B, G, Chunk, Slot],
    chunks_before: int,
    padding: int,
    halvings: wg.Size[Halving],
) -> None:
    """Each slot's key, or -1, and the rows of the chunk that it serves. `entered` counts the entries before a place."""
    keep, length, slot, chunk = wg.size(Best), wg.size(Within), wg.index(Slot), wg.index(Chunk) + chunks_before

    def place_of(entry: wg.Value) -> wg.Value:
        """Entries count from 1. One that never comes is past every chunk."""
        return _count(lambda i: wg.read(entered, at={Place: i + 1}) < entry, wg.size(Place) - 1)

    def row_at(place: wg.Value) -> wg.Value:
        return wg.index(Chunk) * length + wg.minimum(wg.maximum(place - chunk * length, 0), length)

    within = place_of(wg.read(entered, at={Place: chunk * length}) + slot - keep + 1) - chunk * length
    old, new = (
        wg.read(best, at={KeyChunk: chunk - 1, Best: slot}),
        wg.read(merits, at={KeyChunk: chunk, Within: within}),
    )
    merit = wg.where(slot < keep, old, new)
    key = wg.where(merit > 0, wg.read(order, at={Key: wg.size(Key) - merit}).to(wg.i32), -1)
    end = place_of(wg.read(up_to_merit, at={Place: merit}) + keep)
    wg.write(key, keys)
    wg.write(wg.read(importance, at={Key: key}), biases)
    wg.write(row_at(wg.where(merit > 0, key + padding, wg.size(Place))), starts)
    wg.write(row_at(wg.where(merit > 0, end, chunk * length)), ends)


def bound_rows(
    entered: wg.Memory[B, G, Place],
    ends: wg.Memory[B, G, Chunk, Slot],
    firsts: wg.Memory[B, G, Chunk, Within],
    stops: wg.Memory[B, G, Chunk, Within],
    keep: int,
    chunks_before: int,
    halvings: wg.Size[Halving],
) -> None:
    """The run of slots that holds a row's keys. All before its stop have entered, but some may have gone again."""
    row = wg.index(Chunk) * wg.size(Within) + wg.index(Within)
    origin = (wg.index(Chunk) + chunks_before) * wg.size(Within)
    wg.write(_count(lambda i: wg.read(ends, at={Slot: i}) <= row, keep), firsts)
    so_far = wg.read(entered, at={Place: origin + wg.index(Within) + 1})
    wg.write(keep + so_far - wg.read(entered, at={Place: origin}), stops)


def fill_slots(
    k: wg.Memory[B, G, Key, D],
    v: wg.Memory[B, G, Key, E],
    keys: wg.Memory[B, G, Slot],
    slot_k: wg.Memory[B, G, Slot, D],
    slot_v: wg.Memory[B, G, Slot, E],
) -> None:
    """An empty slot gets zeros, since a product with its probability of 0 must be 0."""
    at = {Key: wg.read(keys)}
    gathered_k, gathered_v = wg.read(k, at=at), wg.read(v, at=at)
    wg.write(gathered_k, slot_k)
    wg.write(gathered_v, slot_v)
