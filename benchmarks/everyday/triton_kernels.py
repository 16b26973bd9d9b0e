"""Peers in Triton. It comes only with torch's CUDA builds, so this file is imported when one of them is called."""

import triton
import triton.language as tl


@triton.jit
def triton_w4a16(
    x, packed, scales, zeros, out, m, n: tl.constexpr, k: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BN, BM), tl.float32)
    for g in range(k // 128):
        byte = tl.load(packed + columns[:, None] * (k // 2) + g * 64 + tl.arange(0, 64)[None, :])
        scale, zero = tl.load(scales + g * n + columns), tl.load(zeros + g * n + columns)
        w = (tl.interleave(byte & 15, byte >> 4).to(scale.dtype) - zero[:, None]) * scale[:, None]
        a = tl.load(x + rows[None, :] * k + g * 128 + tl.arange(0, 128)[:, None], mask=rows[None, :] < m, other=0.0)
        acc = tl.dot(w, a, acc)
    tl.store(out + rows[None, :] * n + columns[:, None], acc.to(out.dtype.element_ty), mask=rows[None, :] < m)


@triton.jit
def triton_moe(x, weights, slots, experts, gates, out, rows, n: tl.constexpr, k: tl.constexpr, top: tl.constexpr):
    slot = tl.load(slots + tl.program_id(1) * 128 + tl.arange(0, 128))
    columns, live = tl.program_id(0) * 256 + tl.arange(0, 256), slot < rows
    weights += tl.load(experts + tl.program_id(1)).to(tl.int64) * n * k
    acc = tl.zeros((128, 256), tl.float32)
    for step in range(k // 64):
        ks = step * 64 + tl.arange(0, 64)
        a = tl.load(x + (slot // top)[:, None] * k + ks[None, :], mask=live[:, None], other=0.0)
        acc = tl.dot(a, tl.load(weights + columns[None, :] * k + ks[:, None]), acc)
    acc *= tl.load(gates + slot, mask=live, other=0.0)[:, None]
    tl.store(out + slot[:, None] * n + columns[None, :], acc.to(out.dtype.element_ty), mask=live[:, None])
