"""Softmax and its gradient for long rows that follow each other in memory, and so may start at any element.

A row is taken as the aligned vectors that lie within it, and the few elements at its two ends. One workgroup walks the
vectors twice, and the second time they are still in the L2 cache. Each thread keeps sums of its own, so the workgroup
reduces only once.
"""

import math
from typing import Any

import wavegen as wg

from .rows import LEAST_FINITE, M, N

# The elements of all rows; the steps of a walk, a step's vectors and a vector's elements; the two vectors at the ends.
Flat, S, W, V, E = wg.dims("Flat S W V E")
_At = dict[Any, wg.Value]


def _bounds() -> tuple[wg.Value, wg.Value, wg.Value, wg.Value]:
    """Where the row starts and ends, in elements and then in whole vectors."""
    start = wg.index(M) * wg.size(N)
    end = start + wg.size(N)
    return start, end, (start + wg.size(V) - 1) // wg.size(V), end // wg.size(V)


def _ends() -> tuple[_At, wg.Value]:
    """The vector before the whole ones and the one after them, and which of their elements are this row's."""
    start, end, first, last = _bounds()
    place = wg.where(wg.index(E) < wg.size(V), first - 1, last - 1) * wg.size(V) + wg.index(E)
    return {Flat: place}, (place >= start) & (place < end)


def _vectors(backwards: bool = False) -> tuple[_At, wg.Value]:
    """A step's, and which of them are this row's. The others lie out of range."""
    _, _, first, last = _bounds()
    step = wg.size(S) - 1 - wg.index(S) if backwards else wg.index(S)
    vector = first + step * wg.size(W) + wg.index(W)
    own = (vector >= first) & (vector < last)
    return {Flat: wg.where(own, vector, -1) * wg.size(V) + wg.index(V)}, own


def _floats(memory: wg.Memory, at: _At) -> wg.Value:
    return wg.read(memory, at).to(wg.f32)


def flat_softmax(
    x: wg.Memory[Flat],
    out: wg.Memory[Flat],
    rows: wg.Size[M],
    length: wg.Size[N],
    steps: wg.Size[S],
    width: wg.Size[W],
    vector: wg.Size[V],
    two_vectors: wg.Size[E],
) -> None:
    at_ends, in_row = _ends()
    ends = wg.where(in_row, _floats(x, at_ends), -math.inf)

    @wg.iterate(S, init=(LEAST_FINITE, 0.0))
    def state(peaks: wg.Value, totals: wg.Value) -> tuple[wg.Value, wg.Value]:
        at, own = _vectors()
        part = _floats(x, at)
        new_peaks = wg.max(wg.where(own, wg.max(part, dim=V), -math.inf), peaks, dim=S)
        sums = wg.where(own, wg.sum(wg.exp(part - new_peaks), dim=V), 0.0)
        return new_peaks, wg.sum(sums, totals * wg.exp(peaks - new_peaks), dim=S)

    peaks, totals = state
    peak = wg.max(peaks, wg.max(ends, dim=E), dim=W)
    scale = 1 / wg.sum(totals * wg.exp(peaks - peak), wg.sum(wg.exp(ends - peak), dim=E), dim=W)

    @wg.iterate(S)
    def _() -> None:
        at, _ = _vectors(backwards=True)  # what was read last is the likeliest to be cached
        wg.write(wg.exp(_floats(x, at) - peak) * scale, out, at)

    @wg.when(in_row)
    def _() -> None:
        wg.write(wg.exp(ends - peak) * scale, out, at_ends)


def flat_softmax_gradient(
    out: wg.Memory[Flat],
    d_out: wg.Memory[Flat],
    d_x: wg.Memory[Flat],
    rows: wg.Size[M],
    length: wg.Size[N],
    steps: wg.Size[S],
    width: wg.Size[W],
    vector: wg.Size[V],
    two_vectors: wg.Size[E],
) -> None:
    at_ends, in_row = _ends()
    weights, upstream = _floats(out, at_ends), _floats(d_out, at_ends)

    @wg.iterate(S, init=0.0)
    def totals(totals: wg.Value) -> wg.Value:
        at, _ = _vectors()
        return wg.sum(wg.sum(_floats(out, at) * _floats(d_out, at), dim=V), totals, dim=S)

    mean = wg.sum(totals, wg.sum(wg.where(in_row, weights * upstream, 0.0), dim=E), dim=W)

    @wg.iterate(S)
    def _() -> None:
        at, _ = _vectors(backwards=True)
        wg.write(_floats(out, at) * (_floats(d_out, at) - mean), d_x, at)

    @wg.when(in_row)
    def _() -> None:
        wg.write(weights * (upstream - mean), d_x, at_ends)
