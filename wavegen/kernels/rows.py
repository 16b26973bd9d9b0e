"""Normalisations along one dim. Each has a form that holds a row whole, and one that walks it twice.

A whole row is held along W, which is at least as long. Only that length is compiled in, so one binary serves many.
"""

import math

import sympy

import wavegen as wg

B, M, N, W = wg.dims("B M N W")
At = dict[sympy.Symbol, wg.Value] | None

LEAST_FINITE = -3.4028234663852886e38  # not -inf, so that a row may start with a tile of -inf


def whole_row() -> At:
    return {N: wg.index(W)}


def _probabilities(row: wg.Value, dim: sympy.Symbol) -> wg.Value:
    weights = wg.exp(row - wg.max(row, dim=dim))
    return weights * (1 / wg.sum(weights, dim=dim))


def unpadded_softmax(x: wg.Memory[B, M, N], out: wg.Memory[B, M, N]) -> None:
    """With the length compiled in, no element needs a mask."""
    wg.write(_probabilities(wg.read(x).to(wg.f32), N), out)


def softmax(x: wg.Memory[B, M, N], out: wg.Memory[B, M, N], width: wg.Size[W]) -> None:
    row = wg.where(wg.index(W) < wg.size(N), wg.read(x, whole_row()).to(wg.f32), -math.inf)
    wg.write(_probabilities(row, W), out, whole_row())


def looped_softmax(x: wg.Memory[B, M, N], out: wg.Memory[B, M, N]) -> None:
    @wg.iterate(N, init=(LEAST_FINITE, 0.0))
    def state(peak: wg.Value, total: wg.Value) -> tuple[wg.Value, wg.Value]:
        part = wg.read(x).to(wg.f32)
        new_peak = wg.max(part, peak, dim=N)
        return new_peak, wg.sum(wg.exp(part - new_peak), total * wg.exp(peak - new_peak), dim=N)

    peak, total = state

    @wg.iterate(N)
    def _() -> None:
        wg.write(wg.exp(wg.read(x).to(wg.f32) - peak) * (1 / total), out)


def _scaled(row: wg.Value, squares: wg.Value, gain: wg.Value | None, eps: float) -> wg.Value:
    scaled = row * wg.rsqrt(squares / wg.size(N) + eps)
    return scaled if gain is None else scaled * gain


def rms_norm(
    x: wg.Memory[B, M, N], weight: wg.Memory[N], out: wg.Memory[B, M, N], eps: float, width: wg.Size[W]
) -> None:
    row, gain = wg.read(x, whole_row()).to(wg.f32), None if weight is None else wg.read(weight, whole_row())
    wg.write(_scaled(row, wg.sum(row * row, dim=W), gain, eps), out, whole_row())


def looped_rms_norm(x: wg.Memory[B, M, N], weight: wg.Memory[N], out: wg.Memory[B, M, N], eps: float) -> None:
    @wg.iterate(N, init=0.0)
    def squares(total: wg.Value) -> wg.Value:
        part = wg.read(x).to(wg.f32)
        return wg.sum(part * part, total, dim=N)

    @wg.iterate(N)
    def _() -> None:
        wg.write(_scaled(wg.read(x).to(wg.f32), squares, None if weight is None else wg.read(weight), eps), out)
