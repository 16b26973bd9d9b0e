"""A product with 4-bit weights, read as a GPTQ checkpoint stores them, checked against torch.

An int32 of `qweight` holds eight weights along the inputs, the first in its lowest bits. Each group of 128 inputs has a
scale and a zero point for each output. An int32 of `qzeros` holds eight zero points along the outputs, each less one.

That is the `checkpoint_format` called `gptq`, with 4 bits and a `group_size` of 128. The example does not read:

- `g_idx`. An input's group is its position over 128, which is wrong for a checkpoint that `desc_act` has reordered.
- `gptq_v2`, which stores the zero points themselves. Drop the `+ 1` for that.
- A zero point of 0, which only `sym=False` gives. It underflows when it is stored, and a stored 15 counts as 16 here.

`gptq_linear` takes those tensors. `gptq_decode` is quicker for a few rows, and takes them once they are `repacked`.
"""

import torch

import wavegen as wg

M, N, K, G, P, W = wg.dims("M N K G P W")
GROUP, WORDS = 128, 64


@wg.kernel(grid={M: 256, N: 128}, loop={K: 128})
def gptq_linear(
    x: wg.Memory[M, K],
    qweight: wg.Memory[K / 8, N, wg.i32],
    qzeros: wg.Memory[K / GROUP, N / 8, wg.i32],
    scales: wg.Memory[K / GROUP, N],
    out: wg.Memory[M, N],
):
    """Each tile of rows unpacks the weights anew, so it is tall."""

    @wg.iterate(K, init=0.0)
    def product(acc):
        levels = wg.unpack(wg.read(qweight), wg.u4).to(x.dtype)
        zeros = wg.unpack(wg.read(qzeros), wg.u4).to(x.dtype) + 1
        return wg.mma(wg.read(x), (levels - zeros) * wg.read(scales).to(x.dtype), acc)

    wg.write(product, out)


@wg.kernel(grid={M: 16, N: 64}, loop={P: 1})
def _decode(
    x: wg.Memory[M, K],
    words: wg.Memory[N, P, W, wg.i16],
    zeros: wg.Memory[G, N, wg.u8],
    scales: wg.Memory[G, N],
    out: wg.Memory[M, N],
):
    """For a few rows, where unpacking takes the time. A group's sum is scaled, and not each of its weights."""

    @wg.iterate(P, init=0.0)
    def product(acc):
        four = wg.read(words)
        for half in range(2):
            group, part = {G: 2 * wg.index(P) + half}, 0.0
            zero = (wg.read(zeros, at=group) & 15).to(x.dtype) + 1
            for field in (2 * half, 2 * half + 1):
                rows = wg.read(x, at={K: (4 * wg.index(P) + field) * WORDS + wg.index(W)})
                part = wg.mma((four >> 4 * field & 15).to(x.dtype) - zero, rows, part)
            acc += part * wg.read(scales, at=group)
        return acc

    wg.write(product, out)


gptq_decode = _decode.configure(splits=2, stages=2)


def unpacked(qweight, qzeros):
    shifts = torch.arange(0, 32, 4, device=qweight.device, dtype=torch.int32)
    return (qweight[:, None] >> shifts[:, None] & 15).flatten(0, 1), (qzeros[..., None] >> shifts & 15).flatten(1)


def repacked(qweight, qzeros, scales):
    """An int16 holds four weights that lie 64 apart. One mask then takes two neighbours, as an MMA wants them."""
    levels, zeros = unpacked(qweight, qzeros)
    fields = torch.nn.functional.pad(levels.T, (0, -len(levels) % (4 * WORDS))).unflatten(1, (-1, 4, WORDS))
    return sum(fields[:, :, field] << 4 * field for field in range(4)).short().contiguous(), zeros.byte(), scales


def checkpoint(inputs, outputs, device="cpu"):
    """Random `qweight`, `qzeros` and `scales`."""
    groups = -(-inputs // GROUP)
    qweight, qzeros = (
        torch.randint(-(2**31), 2**31, shape, device=device).int()
        for shape in ((inputs // 8, outputs), (groups, outputs // 8))
    )
    return qweight, qzeros, (torch.rand(groups, outputs, device=device) * 0.01 + 0.005).half()


def dequantised(qweight, qzeros, scales, dtype):
    """The weights, as `[inputs, outputs]`."""
    levels, zeros = unpacked(qweight, qzeros)
    group = torch.arange(len(levels), device=qweight.device) // GROUP
    return (levels - zeros[group] - 1).to(dtype) * scales.to(dtype)[group]


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = checkpoint(1024, 520, device)
    # The first kernel rounds each weight to the dtype of x, and the second scales its sums in f32.
    cases = (300, gptq_linear, weights, torch.float16), (3, gptq_decode, repacked(*weights), torch.float64)
    for rows, kernel, tensors, dtype in cases:
        x, out = torch.randn(rows, 1024, device=device).half(), torch.empty(rows, 520, device=device)
        kernel(x, *tensors, out)
        expected = x.double() @ dequantised(*weights, dtype).double()
        torch.testing.assert_close(out.double(), expected, rtol=1e-3, atol=1e-3)
        print(f"gptq of {rows} rows on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
