"""A product with 4-bit weights, read as a GPTQ checkpoint stores them, checked against torch.

An int32 of `qweight` holds eight weights along the inputs, the first in its lowest bits. Each group of 128 inputs has a
scale and a zero point for each output. An int32 of `qzeros` holds eight zero points along the outputs, each less one.

That is the `checkpoint_format` called `gptq`, with 4 bits and a `group_size` of 128. The example does not read:

- `g_idx`. An input's group is its position over 128, which is wrong for a checkpoint that `desc_act` has reordered.
- `gptq_v2`, which stores the zero points themselves. Drop the `+ 1` for that.
- A zero point of 0, which only `sym=False` gives. It underflows when it is stored, and a stored 15 counts as 16 here.
"""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")
GROUP = 128


@wg.kernel(grid={M: 256, N: 128}, loop={K: 64})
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


gptq_decode = gptq_linear.configure(grid={M: 16, N: 64}, loop={K: 128})  # for a few rows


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
    shifts = torch.arange(0, 32, 4, device=qweight.device, dtype=torch.int32)
    levels = (qweight[:, None] >> shifts[:, None] & 15).flatten(0, 1)
    zeros = (qzeros[..., None] >> shifts & 15).flatten(1) + 1
    group = torch.arange(len(levels), device=qweight.device) // GROUP
    return (levels - zeros[group]).to(dtype) * scales.to(dtype)[group]


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = checkpoint(1024, 520, device)
    for rows, kernel in ((300, gptq_linear), (3, gptq_decode)):
        x, out = torch.randn(rows, 1024, device=device).half(), torch.empty(rows, 520, device=device)
        kernel(x, *weights, out)
        expected = x.double() @ dequantised(*weights, x.dtype).double()
        torch.testing.assert_close(out.double(), expected, rtol=1e-3, atol=1e-3)
        print(f"gptq of {rows} rows on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
