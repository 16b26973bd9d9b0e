"""Norms along rows."""

import wavegen as wg

M, N = wg.dims("M N")

Rows, Weights = wg.Memory[M, N], wg.Memory[N]


@wg.function
def layer_norm(x: Rows, weight: Weights, bias: Weights, eps: float = 1e-5) -> Rows:
    centred = wg.read(x) - wg.mean(wg.read(x), dim=N)
    scale = wg.rsqrt(wg.mean(centred * centred, dim=N) + eps)
    return (centred * scale * wg.read(weight) + wg.read(bias)).to(x.dtype)


@wg.function
def add_rms_norm(x: Rows, residual: Rows, weight: Weights, eps: float = 1e-6) -> tuple[Rows, Rows]:
    """The norm of the sum, and the sum."""
    total = wg.read(x) + wg.read(residual)
    wide = total.to(wg.f32)
    return (wide * wg.rsqrt(wg.mean(wide * wide, dim=N) + eps) * wg.read(weight)).to(x.dtype), total
