"""Attention with a sigmoid in place of the softmax, `sigmoid(scale * q @ k.T + bias) @ v`, checked against torch."""

import math

import torch

import wavegen as wg

B, H, M, N, D, E = wg.dims("B H M N D E")


@wg.kernel(grid={B: 1, H: 1, M: None}, loop={N: None})
def sigmoid_attention(
    q: wg.Memory[B, H, M, D],
    k: wg.Memory[B, H, N, D],
    v: wg.Memory[B, H, N, E],
    out: wg.Memory[B, H, M, E],
    scale: float,
    bias: float,
    *,
    causal: bool = False,
):
    queries = wg.read(q)
    visible = (lambda: wg.index(N) <= wg.index(M)) if causal else None

    @wg.iterate(N, init=0.0, where=visible)
    def weighted(acc):
        p = wg.sigmoid(wg.mma(queries, wg.read(k)) * scale + bias)
        return wg.mma(p.to(v.dtype), wg.read(v), acc)

    wg.write(weighted, out)


def reference(q, k, v, scale, bias, causal=False):
    p = torch.sigmoid(q @ k.mT * scale + bias)
    return (p.tril() if causal else p) @ v


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    q, k, v = torch.randn(3, 2, 4, 1000, 64, device=device, dtype=dtype)
    out, scale, bias = torch.empty_like(q), 64**-0.5, -math.log(1000)  # so that a row's weights sum to about 1
    sigmoid_attention(q, k, v, out, scale, bias, causal=True)
    expected = reference(q.double(), k.double(), v.double(), scale, bias, causal=True)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-2 if device == "cuda" else 1e-4)
    print(f"sigmoid_attention on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
