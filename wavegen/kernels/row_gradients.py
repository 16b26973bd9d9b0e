"""The gradients of the kernels in rows.py, in the same two forms."""

import wavegen as wg

from .rows import At, B, M, N, W, whole_row

P, R = wg.dims("P R")  # parts of the rows, and the rows of a part


def _floats(memory: wg.Memory, at: At = None) -> wg.Value:
    return wg.read(memory, at).to(wg.f32)


def softmax(out: wg.Memory[B, M, N], d_out: wg.Memory[B, M, N], d_x: wg.Memory[B, M, N], width: wg.Size[W]) -> None:
    weights, upstream = _floats(out, whole_row()), _floats(d_out, whole_row())
    wg.write(weights * (upstream - wg.sum(weights * upstream, dim=W)), d_x, whole_row())


def looped_softmax(out: wg.Memory[B, M, N], d_out: wg.Memory[B, M, N], d_x: wg.Memory[B, M, N]) -> None:
    @wg.iterate(N, init=0.0)
    def mean(total: wg.Value) -> wg.Value:
        return wg.sum(_floats(out) * _floats(d_out), total, dim=N)

    @wg.iterate(N)
    def _() -> None:
        wg.write(_floats(out) * (_floats(d_out) - mean), d_x)


def _weighted(d_out: wg.Memory, weight: wg.Memory | None, at: At = None) -> wg.Value:
    return _floats(d_out, at) if weight is None else _floats(d_out, at) * wg.read(weight, at)


def _factors(squares: wg.Value, overlap: wg.Value, scales: wg.Memory | None, eps: float) -> tuple[wg.Value, wg.Value]:
    """A row's scale, and how much of the row the norm takes back from its gradient."""
    scale = wg.rsqrt(squares / wg.size(N) + eps)
    if scales is not None:
        wg.write(scale, scales)
    return scale, overlap / wg.size(N) * scale * scale


def rms_norm(
    x: wg.Memory[B, M, N],
    weight: wg.Memory[N],
    d_out: wg.Memory[B, M, N],
    d_x: wg.Memory[B, M, N],
    scales: wg.Memory[B, M],
    eps: float,
    width: wg.Size[W],
) -> None:
    row, upstream = _floats(x, whole_row()), _weighted(d_out, weight, whole_row())
    scale, share = _factors(wg.sum(row * row, dim=W), wg.sum(row * upstream, dim=W), scales, eps)
    if d_x is not None:
        wg.write((upstream - row * share) * scale, d_x, whole_row())


def looped_rms_norm(
    x: wg.Memory[B, M, N],
    weight: wg.Memory[N],
    d_out: wg.Memory[B, M, N],
    d_x: wg.Memory[B, M, N],
    scales: wg.Memory[B, M],
    eps: float,
) -> None:
    @wg.iterate(N, init=(0.0, 0.0))
    def sums(squares: wg.Value, overlap: wg.Value) -> tuple[wg.Value, wg.Value]:
        part = _floats(x)
        return wg.sum(part * part, squares, dim=N), wg.sum(part * _weighted(d_out, weight), overlap, dim=N)

    scale, share = _factors(sums[0], sums[1], scales, eps)
    if d_x is not None:

        @wg.iterate(N)
        def _() -> None:
            wg.write((_weighted(d_out, weight) - _floats(x) * share) * scale, d_x)


def rms_norm_weight(
    x: wg.Memory[M, N], d_out: wg.Memory[M, N], scales: wg.Memory[M], parts: wg.Memory[P, N], rows: wg.Size[R]
) -> None:
    """Each part goes to a place of its own, since atomics would add them in no fixed order."""

    @wg.iterate(R, init=0.0)
    def part(total: wg.Value) -> wg.Value:
        at = {M: wg.index(P) * rows + wg.index(R)}
        return wg.sum(wg.read(x, at).to(wg.f32) * wg.read(scales, at) * wg.read(d_out, at), total, dim=R)

    wg.write(part, parts)
