"""Products with a 2:4 sparse matrix."""

import wavegen as wg

M, N, K = wg.dims("M N K")


@wg.kernel(grid={M: 256, N: 128}, loop={K: 128})
def sparse_gemm(
    values: wg.Memory[M, K / 2],
    metadata: wg.Memory[M, K / 32, wg.i32],
    b: wg.Memory[N, K],
    c: wg.Memory[M, N],
    bias: wg.Memory[M] | None = None,
) -> None:
    @wg.iterate(K, init=0)
    def product(acc: wg.Value) -> wg.Value:
        return wg.sparse_mma(wg.read(values), wg.read(metadata), wg.read(b), acc)

    wg.write(product if bias is None else product + wg.read(bias), c)
