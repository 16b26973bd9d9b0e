"""The two kernels of `examples/block_fp8.py`."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from examples import block_fp8 as example

from .everyday.case import BF16, F32, FP8, Everyday, Setup, giving, nbytes, operand_dtype, randn, unwritten

_GROUP = 128


def _plain_product(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    wide_a, wide_b = a.float() * example.repeated(a_scales, a.shape, 1), b.float() * example.repeated(b_scales, b.shape)
    return wide_a.to(operand_dtype(a.dtype)) @ wide_b.to(operand_dtype(b.dtype)).T


def _product(device: str, small: bool) -> Setup:
    m, n, k = (128, 256, 256) if small else (4096, 7168, 4096)
    (a, a_scales), b = example.quantised(randn(device, m, k)), randn(device, n, k, dtype=FP8)
    b_scales, out = torch.rand(n // _GROUP, k // _GROUP, device=device) + 0.5, unwritten(device, m, n)
    return Setup(
        giving(out, example.block_fp8, a, b, a_scales, b_scales, out),
        _plain_product,
        [a, b, a_scales, b_scales],
        lambda: torch._scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=BF16),
        flops=2 * m * n * k,
    )


def _plain_quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """The check asks for the exact result by a wider dtype."""
    values, scales = example.plain_quantised(x)
    return values if x.dtype == BF16 else x / example.repeated(scales, x.shape, 1), scales


def _quantiser(device: str, small: bool, rows: int) -> Setup:
    m, k = (12, 640) if small else (rows, 4096)
    x = randn(device, m, k)
    results = unwritten(device, m, k, dtype=FP8), unwritten(device, k // _GROUP, m, dtype=F32).T
    moved = nbytes(x, *results)
    source, copy = (torch.empty(moved // 2, device=device, dtype=torch.uint8) for _ in range(2))
    ours = giving(results, example.quantise, x, *results)
    return Setup(ours, _plain_quantised, [x], partial(copy.copy_, source), bytes_moved=moved)


CASES = [
    Everyday("product 4096x7168x4096, against _scaled_mm", _product),
    # The first fits the L2 cache, and the second does not.
    *(Everyday(f"quantise {rows}x4096, against a copy", partial(_quantiser, rows=rows)) for rows in (4096, 32768)),
]
