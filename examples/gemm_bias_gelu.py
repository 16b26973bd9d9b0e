"""A linear layer and its activation in one kernel, `out = gelu(x @ weight.T + bias)`, checked against torch."""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")


@wg.kernel(grid={M: None, N: None}, loop={K: None})
def gemm_bias_gelu(x: wg.Memory[M, K], weight: wg.Memory[N, K], bias: wg.Memory[N], out: wg.Memory[M, N]):
    @wg.iterate(K, init=0.0)
    def product(acc):
        return wg.mma(wg.read(x), wg.read(weight), acc)

    y = product + wg.read(bias)
    wg.write(0.5 * y * (1 + wg.erf(y * 0.5**0.5)), out)


def reference(x, weight, bias):
    return torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias))


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    x, weight, bias = (torch.randn(shape, device=device, dtype=dtype) for shape in ((1000, 520), (600, 520), (600,)))
    weight *= 520**-0.5
    out = torch.empty(1000, 600, device=device)
    gemm_bias_gelu(x, weight, bias, out)
    expected = reference(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-4)
    print(f"gemm_bias_gelu on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
