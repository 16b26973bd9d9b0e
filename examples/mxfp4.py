"""A product with MXFP4 weights, read as a gpt-oss checkpoint stores them, checked against torch.

For each expert, `blocks` is uint8 `[outputs, inputs / 32, 16]`. A byte holds two f4e2m1, the first in its low half.
`scales` is uint8 `[outputs, inputs / 32]`, and holds each block's power of two as an f8e8m0.

The example takes one expert's tensors, and adds no bias. It does not read GGUF's MXFP4, which orders a block otherwise.
"""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")
BLOCK = 32
VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


@wg.kernel(grid={M: 16, N: 64}, loop={K: 128})
def mxfp4_linear(
    x: wg.Memory[M, K], blocks: wg.Memory[N, K / 2, wg.u8], scales: wg.Memory[N, K / BLOCK, wg.u8], out: wg.Memory[M, N]
):
    """For a few rows. It takes `blocks.flatten(1)`, which is a view."""

    @wg.iterate(K, init=0.0)
    def product(acc):
        values, powers = wg.unpack(wg.read(blocks), wg.f4e2m1), wg.bitcast(wg.read(scales), wg.f8e8m0)
        return wg.mma(wg.read(x), (values.to(wg.f32) * powers).to(x.dtype), acc)

    wg.write(product, out)


@wg.kernel(grid={N: 16, K: 256})
def quantise(weight: wg.Memory[N, K], blocks: wg.Memory[N, K / 2, wg.u8], scales: wg.Memory[N, K / BLOCK, wg.u8]):
    """As the MX formats define it, a block's scale is the power of two at or below its peak, over f4e2m1's own 4."""
    values = wg.read(weight).to(wg.f32)
    exponents = wg.bitcast(wg.max(wg.abs(values), dim=K % BLOCK), wg.i32) >> 23
    powers = wg.where(exponents == 255, 255, wg.maximum(exponents - 2, 0)).to(wg.u8)
    wg.write(wg.pack((values / wg.bitcast(powers, wg.f8e8m0)).to(wg.f4e2m1), wg.u8, dim=K), blocks)
    wg.write(powers, scales)


def checkpoint(weight):
    """`blocks` and `scales` for a weight of `[outputs, inputs]`."""
    outputs, inputs = weight.shape
    blocks = weight.new_empty(outputs, inputs // BLOCK, BLOCK // 2, dtype=torch.uint8)
    scales = blocks.new_empty(blocks.shape[:2])
    quantise(weight, blocks.flatten(1), scales)
    return blocks, scales


def dequantised(blocks, scales, dtype):
    """The weights, as `[outputs, inputs]`."""
    table = torch.tensor([*VALUES, *(-value for value in VALUES)], device=blocks.device)
    values = table[torch.stack([blocks & 15, blocks >> 4], -1).flatten(2).int()]
    return (values * torch.exp2(scales[..., None] - 127.0)).flatten(1).to(dtype)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = (torch.randn(rows, 2880, device=device, dtype=torch.bfloat16) for rows in (5, 200))
    (blocks, scales), out = checkpoint(weight * 0.02), torch.empty(5, 200, device=device)
    mxfp4_linear(x, blocks.flatten(1), scales, out)
    expected = x.double() @ dequantised(blocks, scales, x.dtype).double().T
    torch.testing.assert_close(out.double(), expected, rtol=1e-3, atol=1e-3)
    print(f"mxfp4 on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
