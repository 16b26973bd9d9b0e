"""A matrix product, `c = a @ b.T`, checked against torch."""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")


@wg.kernel(grid={M: None, N: None}, loop={K: None})
def gemm(a: wg.Memory[M, K], b: wg.Memory[N, K], c: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(a), wg.read(b), acc)

    wg.write(product, c)


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    a, b = (torch.randn(rows, 520, device=device, dtype=dtype) for rows in (1000, 600))
    c = torch.empty(1000, 600, device=device)
    gemm(a, b, c)
    expected = a.double() @ b.double().T
    torch.testing.assert_close(c.double(), expected, rtol=0, atol=1e-3)
    print(f"gemm on {device} matches torch: the largest error is {(c - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
