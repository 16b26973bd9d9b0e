"""A product with MXFP4 weights, read as a gpt-oss checkpoint stores them, checked against torch.

For each expert, `blocks` is uint8 `[outputs, inputs / 32, 16]`. A byte holds two f4e2m1, the first in its low half.
`scales` is uint8 `[outputs, inputs / 32]`, and holds each block's power of two as an f8e8m0.

The example takes one expert's tensors, and adds no bias. It does not read GGUF's MXFP4, which orders a block otherwise.

`mxfp4_linear` takes those tensors. `mxfp4_decode` is quicker for a few rows, and takes them once they are `repacked`.
"""

import torch

import wavegen as wg

M, N, K, G, P, W = wg.dims("M N K G P W")
BLOCK, WORDS = 32, 64
VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
SHIFTS = ((0, 0), (3, 3), (1, 6), (2, -3))  # that bring a field's sign and its other bits to their places in a bf16


@wg.kernel(grid={M: 16, N: 64}, loop={K: 128})
def mxfp4_linear(
    x: wg.Memory[M, K], blocks: wg.Memory[N, K / 2, wg.u8], scales: wg.Memory[N, K / BLOCK, wg.u8], out: wg.Memory[M, N]
):
    """It takes `blocks.flatten(1)`, which is a view."""

    @wg.iterate(K, init=0.0)
    def product(acc):
        values, powers = wg.unpack(wg.read(blocks), wg.f4e2m1), wg.bitcast(wg.read(scales), wg.f8e8m0)
        return wg.mma(wg.read(x), (values.to(wg.f32) * powers).to(x.dtype), acc)

    wg.write(product, out)


def shifted(bits, count):
    return bits << count if count >= 0 else bits >> -count


@wg.kernel(grid={M: 16, N: 64}, loop={P: 1})
def mxfp4_decode(
    x: wg.Memory[M, K, wg.bf16],
    words: wg.Memory[N, P, W, wg.i16],
    scales: wg.Memory[G, N],
    peaks: wg.Memory[N, wg.u8],
    out: wg.Memory[M, N],
):
    """For a few rows, where unpacking takes the time. Three bits at 0x1C0 of a bf16 are their value times 2^-126."""

    @wg.iterate(P, init=0.0)
    def product(acc):
        four = wg.read(words).to(wg.i32)
        for field, (sign, rest) in enumerate(SHIFTS):
            k = (4 * wg.index(P) + field) * WORDS + wg.index(W)
            tiny = wg.bitcast((four << sign & 0x8000 | shifted(four, rest) & 0x1C0).to(wg.i16), wg.bf16)
            acc = wg.mma(tiny * wg.read(scales, at={G: k // BLOCK}), wg.read(x, at={K: k}), acc)
        return acc

    wg.write(product * wg.bitcast(wg.read(peaks), wg.f8e8m0), out)


def repacked(blocks, scales):
    """An int16 holds four weights that lie 64 apart. A scale is taken over its row's peak, and times 2^126."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(1).int()
    fields = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (4 * WORDS))).unflatten(1, (-1, 4, WORDS)).unbind(2)
    words = sum(code >> 3 << 15 - sign | (code & 7) << 6 - rest for code, (sign, rest) in zip(fields, SHIFTS))
    peaks = scales.amax(1)
    return words.short(), torch.exp2(scales.T + 126.0 - peaks).bfloat16().contiguous(), peaks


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
    expected = x.double() @ dequantised(blocks, scales, x.dtype).double().T
    for kernel, tensors in ((mxfp4_linear, (blocks.flatten(1), scales)), (mxfp4_decode, repacked(blocks, scales))):
        kernel(x, *tensors, out)
        torch.testing.assert_close(out.double(), expected, rtol=1e-3, atol=1e-3)
    print(f"mxfp4 on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
