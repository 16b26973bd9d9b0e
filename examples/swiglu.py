"""Two products that share an operand, `out = silu(x @ gate.T) * (x @ up.T)`, checked against torch."""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")


@wg.kernel(grid={M: None, N: None}, loop={K: None})
def swiglu(x: wg.Memory[M, K], gate: wg.Memory[N, K], up: wg.Memory[N, K], out: wg.Memory[M, N]):
    @wg.iterate(K, init=(0.0, 0.0))
    def products(gated, lifted):
        rows = wg.read(x)
        return wg.mma(rows, wg.read(gate), gated), wg.mma(rows, wg.read(up), lifted)

    gated, lifted = products
    wg.write(gated * wg.sigmoid(gated) * lifted, out)


def reference(x, gate, up):
    return torch.nn.functional.silu(x @ gate.T) * (x @ up.T)


def main():
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    x = torch.randn(1000, 520, device=device, dtype=dtype)
    gate, up = torch.randn(2, 600, 520, device=device, dtype=dtype) * 520**-0.5
    out = torch.empty(1000, 600, device=device)
    swiglu(x, gate, up, out)
    expected = reference(x.double(), gate.double(), up.double())
    torch.testing.assert_close(out.double(), expected, rtol=1e-3, atol=1e-3)
    print(f"swiglu on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
