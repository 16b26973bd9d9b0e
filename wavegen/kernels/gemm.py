"""Matrix products."""

import wavegen as wg

A, B, M, N, K = wg.dims("A B M N K")


def _multiply(a: wg.Memory, b: wg.Memory, c: wg.Memory) -> None:
    @wg.iterate(K, init=0)
    def product(acc: wg.Value) -> wg.Value:
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(product, c)


def gemm(a: wg.Memory[M, K], b: wg.Memory[K, N], c: wg.Memory[M, N]) -> None:
    _multiply(a, b, c)


def batched_gemm(a: wg.Memory[A, B, M, K], b: wg.Memory[A, B, K, N], c: wg.Memory[A, B, M, N]) -> None:
    """Two batch dims, so that `[batch, heads, ...]` views need no copy."""
    _multiply(a, b, c)
