"""Matrix products."""

from typing import Literal

import wavegen as wg

A, B, M, N, K = wg.dims("A B M N K")
Precision = Literal["tf32"] | None


def _multiply(a: wg.Memory, b: wg.Memory, c: wg.Memory, precision: Precision) -> None:
    @wg.iterate(K, init=0)
    def product(acc: wg.Value) -> wg.Value:
        if a.dtype in (wg.f8e4m3, wg.f8e5m2):  # Hopper's fp8 instructions keep too few bits to carry a long sum
            return acc + wg.mma(wg.read(a), wg.read(b))
        return wg.mma(wg.read(a), wg.read(b), acc, precision=precision)

    wg.write(product, c)


def gemm(a: wg.Memory[M, K], b: wg.Memory[K, N], c: wg.Memory[M, N], *, precision: Precision = None) -> None:
    _multiply(a, b, c, precision)


def batched_gemm(
    a: wg.Memory[A, B, M, K], b: wg.Memory[A, B, K, N], c: wg.Memory[A, B, M, N], *, precision: Precision = None
) -> None:
    """Two batch dims, so that `[batch, heads, ...]` views need no copy."""
    _multiply(a, b, c, precision)
