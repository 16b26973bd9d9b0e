"""Matrix products whose operands are quantised or gathered, or whose result is never stored."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv2d, cross_entropy, pad

from wavegen.functional import matmul

from ..case import Function, compiled
from . import kernels
from .case import BF16, F32, FP8, Everyday, Setup, giving, nbytes, operand_dtype, randn, unwritten
from .kernels import M, N

_GROUP = 128  # elements along the depth that share a scale
_ROWS_OF_LOGITS = 2048  # that torch holds at once


def _dequantised(q: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return ((q.view(len(q), -1, _GROUP).to(scales.dtype) - zeros[..., None]) * scales[..., None]).view(q.shape)


def _w4a16(device: str, small: bool, m: int, repacked: bool) -> Setup:
    decode = m == 16
    m, n, k = (min(m, 70), 128, 256) if small else (m, 28672, 8192) if decode else (m, 14336, 4096)  # past the L2 cache
    x, q, out = (
        randn(device, m, k),
        torch.randint(16, (n, k), device=device, dtype=torch.uint8),
        unwritten(device, m, n),
    )
    scales = (torch.rand(n, k // _GROUP, device=device) * 0.01 + 0.005).to(BF16)
    zeros = torch.randint(6, 10, (n, k // _GROUP), device=device).to(BF16)
    by_group = scales.T.contiguous(), zeros.T.contiguous()
    packed, halves = q[:, ::2] | q[:, 1::2] << 4, q.view(n, -1, 2, _GROUP // 2)
    if repacked:
        kernel, weights = kernels.w4a16_repacked, ((halves[:, :, 0] | halves[:, :, 1] << 4).view(torch.int8), *by_group)
    else:
        kernel, weights = kernels.w4a16, (packed.view(torch.int8), scales, zeros)

    def with_triton() -> Tensor:
        from .triton_kernels import triton_w4a16

        y = torch.empty_like(out)
        triton_w4a16[1, n // 64](x, packed, *by_group, y, m, n, k, 16, 64, num_warps=4)
        return y

    return Setup(
        giving(out, kernel.configure(grid={M: 16, N: 64}) if decode else kernel, x, *weights, out),
        lambda x, *weights: x @ _dequantised(*weights).T,
        [x, q, scales, zeros],
        with_triton if decode else partial(torch.matmul, x, _dequantised(q, scales, zeros).T),
        flops=None if decode else 2 * m * n * k,
        bytes_moved=nbytes(x, out, *weights) if decode else None,
    )


def _plain_block_fp8(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    wide_a = a.float() * a_scales.repeat_interleave(_GROUP, 1)
    wide_b = b.float() * b_scales.repeat_interleave(_GROUP, 0).repeat_interleave(_GROUP, 1)
    return wide_a.to(operand_dtype(a.dtype)) @ wide_b.to(operand_dtype(b.dtype)).T


def _block_fp8(device: str, small: bool) -> Setup:
    m, n, k = (128, 256, 256) if small else (4096, 7168, 4096)
    a, b, groups = randn(device, m, k, dtype=FP8), randn(device, n, k, dtype=FP8), k // _GROUP
    a_scales = (torch.rand(groups, m, device=device) + 0.5).T
    b_scales, out = torch.rand(n // _GROUP, groups, device=device) + 0.5, unwritten(device, m, n)
    return Setup(
        giving(out, kernels.block_fp8, a.view(m, groups, _GROUP), b.view(n, groups, _GROUP), a_scales, b_scales, out),
        _plain_block_fp8,
        [a, b, a_scales, b_scales],
        lambda: torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=BF16),
        flops=2 * m * n * k,
    )


def _moe(device: str, small: bool) -> Setup:
    t, e, top, n, k = (50, 3, 2, 256, 128) if small else (8192, 64, 8, 1536, 2048)
    x, weights = randn(device, t, k), randn(device, e, n, k, scale=k**-0.5)
    gates, out = torch.rand(t * top, device=device), unwritten(device, t * top, n)
    choice = torch.rand(t, e).topk(top).indices.flatten()
    groups = choice.argsort(stable=True).split(choice.bincount(minlength=e).tolist())
    blocks = [pad(rows, (0, -len(rows) % 128), value=t * top).view(-1, 128) for rows in groups]
    slots = torch.cat(blocks).int().to(device)
    experts = torch.tensor([i for i, block in enumerate(blocks) for _ in block], dtype=torch.int32).to(device)

    def reference(x: Tensor, weights: Tensor, gates: Tensor) -> Tensor:
        y = x.new_empty(out.shape)
        for weight, rows in zip(weights, (rows.to(device) for rows in groups)):
            y[rows] = (x[rows // top] @ weight.T * gates[rows, None]).to(x.dtype)
        return y

    def with_triton() -> Tensor:
        from .triton_kernels import triton_moe

        y = torch.empty_like(out)
        launch = triton_moe[n // 256, len(slots)]
        launch(x, weights, slots, experts, gates, y, t * top, n, k, top, num_warps=8, num_stages=4)
        return y

    ours = giving(out, kernels.moe_gemm, x, weights, slots, experts, gates, out, top=top)
    return Setup(ours, reference, [x, weights, gates], with_triton, flops=2 * t * top * n * k)


def _plain_conv(x: Tensor, weight: Tensor) -> Tensor:
    return conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)


def _conv(device: str, small: bool) -> Setup:
    b, side, c, n = (2, 7, 64, 32) if small else (32, 56, 256, 256)
    x, weight = randn(device, b, side, side, c), randn(device, n, 3, 3, c, scale=(9 * c) ** -0.5)
    out = unwritten(device, b, side, side, n)
    ours = giving(out, kernels.conv3x3, x, weight.view(n, 9, c), out.view(-1, n))
    return Setup(ours, _plain_conv, [x, weight], partial(_plain_conv, x, weight), flops=18 * out.numel() * c)


def _plain_loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy((x @ weight.T).float(), labels, reduction="none")


def _in_chunks(loss: Function, x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    chunks = zip(x.split(_ROWS_OF_LOGITS), labels.split(_ROWS_OF_LOGITS))
    return torch.cat([loss(rows, weight, own) for rows, own in chunks])


def _linear_cross_entropy(device: str, small: bool) -> Setup:
    m, v, k = (70, 600, 128) if small else (16384, 128256, 2048)
    inputs = randn(device, m, k), randn(device, v, k, scale=k**-0.5), torch.randint(v, (m,), device=device)
    loss = unwritten(device, m, dtype=F32)
    return Setup(
        giving(loss, kernels.linear_cross_entropy, *inputs, loss),
        partial(_in_chunks, _plain_loss),
        inputs,
        lambda: _in_chunks(compiled(_plain_loss), *inputs),
        flops=2 * m * v * k,
    )


def _against_cublas(a: Tensor, b: Tensor) -> Setup:
    flops = 2 * a.numel() * b.shape[-1]
    return Setup(partial(matmul, a, b), torch.matmul, [a, b], partial(torch.matmul, a, b), flops=flops)


def _true_f32(device: str, small: bool) -> Setup:
    m, n, k = (130, 136, 72) if small else (4096, 4096, 4096)
    return _against_cublas(randn(device, m, k, dtype=F32), randn(device, k, n, dtype=F32))


def _odd_batch(device: str, small: bool, scores: bool) -> Setup:
    """The two products of a vision transformer's attention, with its 197 tokens."""
    batch = 2 if small else 384
    b = randn(device, batch, 197, 64)
    return _against_cublas(randn(device, batch, 197, 64 if scores else 197), b.mT if scores else b)


CASES = [
    Everyday("w4a16_m4096, against cuBLAS on bf16", partial(_w4a16, m=4096, repacked=False)),
    Everyday("w4a16_repacked_m4096, against cuBLAS on bf16", partial(_w4a16, m=4096, repacked=True)),
    Everyday("w4a16_m16, against Triton", partial(_w4a16, m=16, repacked=False)),
    Everyday("w4a16_repacked_m16, against Triton", partial(_w4a16, m=16, repacked=True)),
    Everyday("block_fp8_gemm, against _scaled_mm", _block_fp8),
    Everyday("moe_gemm, against Triton", _moe),
    Everyday("conv2d_3x3, against cuDNN", _conv),
    Everyday("linear_cross_entropy, against torch.compile", _linear_cross_entropy),
    Everyday("matmul f32 4096^3, against cuBLAS", _true_f32),
    Everyday("matmul 384 of 197x197x64, against cuBLAS", partial(_odd_batch, scores=True)),
    Everyday("matmul 384 of 197x64x197, against cuBLAS", partial(_odd_batch, scores=False)),
]
