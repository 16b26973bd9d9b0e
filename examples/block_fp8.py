"""A linear layer in block-scaled fp8, as DeepSeek-V3 stores and runs it. Checked against torch.

A checkpoint's `weight` is fp8, and its `weight_scale_inv` holds an f32 factor for each block of 128 x 128. Activations
are quantised on the way in, with a factor for each 128 channels of a token.

The example does not read the checkpoint's `quantization_config`. It takes `fmt` to be e4m3, `weight_block_size` to be
128 x 128 and `activation_scheme` to be dynamic.
"""

import torch

import wavegen as wg

M, N, K = wg.dims("M N K")

LARGEST = 448.0  # of f8e4m3
LEAST_PEAK = 1e-4  # so that a group of zeros is not divided by zero


@wg.kernel(grid={M: 8, K: 512})
def quantise(x: wg.Memory[M, K], out: wg.Memory[M, K, wg.f8e4m3], scales: wg.Memory[M, K / 128, wg.f32]):
    values = wg.read(x).to(wg.f32)
    scale = wg.max(wg.abs(values), LEAST_PEAK, dim=K % 128) * (1 / LARGEST)
    wg.write(values / scale, out)
    wg.write(scale, scales)


@wg.kernel(grid={M: 128, N: 128}, loop={K: 128})
def block_fp8(
    a: wg.Memory[M, K],
    b: wg.Memory[N, K],
    a_scales: wg.Memory[M, K / 128],
    b_scales: wg.Memory[N / 128, K / 128],
    out: wg.Memory[M, N],
):
    @wg.iterate(K, init=0.0)
    def product(acc):
        parts = wg.mma(wg.read(a), wg.read(b), dim=K % 128) * wg.read(a_scales) * wg.read(b_scales)
        return wg.sum(parts, acc, dim=K / 128)

    wg.write(product, out)


def quantised(x):
    """The scales of one group lie together, since a step of the product loads them for many rows."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(-(-x.shape[1] // 128), -(-len(x) // 4) * 4, dtype=torch.float32).T[: len(x)]
    quantise(x, values, scales)
    return values, scales


def linear(x, weight, weight_scale_inv):
    values, scales = quantised(x)
    block_fp8(values, weight, scales, weight_scale_inv, out := x.new_empty(len(x), len(weight)))
    return out


def repeated(scales, shape, rows=128):
    return scales.repeat_interleave(rows, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def plain_quantised(x):
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128))
    scales = groups.abs().amax(2).clamp(min=LEAST_PEAK) * (1 / LARGEST)
    return (x / repeated(scales, x.shape, rows=1)).to(torch.float8_e4m3fn), scales


def reference(x, weight, weight_scale_inv):
    values, scales = plain_quantised(x)
    weights = weight.double() * repeated(weight_scale_inv, weight.shape)
    return (values.double() * repeated(scales, x.shape, rows=1)) @ weights.T


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(200, 576, device=device, dtype=torch.bfloat16)
    weight = (torch.randn(320, 576, device=device) * 64).to(torch.float8_e4m3fn)
    weight_scale_inv = (torch.rand(3, 5, device=device) + 0.5) / 64 * 576**-0.5
    out, expected = linear(x, weight, weight_scale_inv), reference(x, weight, weight_scale_inv)
    torch.testing.assert_close(out.double(), expected, rtol=1e-2, atol=1e-2)
    print(f"block_fp8 on {device} matches torch: the largest error is {(out - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
