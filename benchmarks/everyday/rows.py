"""Kernels that memory bounds, against `torch.compile` of their references."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from wavegen.functional import softmax

from ..case import Function, compiled
from ..timing import Call
from . import kernels
from .case import BF16, F32, FP8, Everyday, Setup, giving, nbytes, randn, unwritten


def _against_compiled(ours: Call, reference: Function, inputs: Sequence[Tensor], bytes_moved: int) -> Setup:
    return Setup(ours, reference, inputs, lambda: compiled(reference)(*inputs), bytes_moved=bytes_moved)


def _plain_transpose(x: Tensor) -> Tensor:
    return x.T.contiguous()


def _transpose(device: str, small: bool) -> Setup:
    m, n = (72, 136) if small else (8192, 8192)
    x, out = randn(device, m, n), unwritten(device, n, m)
    return _against_compiled(giving(out, kernels.transpose, x, out), _plain_transpose, [x], nbytes(x, out))


def _plain_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    h = x.float() + residual
    y = h * torch.rsqrt(h.square().mean(1, keepdim=True) + 1e-6) * weight
    scale = y.abs().amax(1).clamp(min=1e-10) / 448
    return h.to(x.dtype), (y / scale[:, None]).to(FP8 if x.dtype == BF16 else x.dtype), scale


def _add_rms_norm(device: str, small: bool) -> Setup:
    m, n = (9, 208) if small else (16384, 7168)
    inputs = randn(device, m, n), randn(device, m, n), randn(device, n)
    results = unwritten(device, m, n), unwritten(device, m, n, dtype=FP8), unwritten(device, m, dtype=F32)
    ours = giving(results, kernels.add_rms_norm_fp8, *inputs, *results)
    return _against_compiled(ours, _plain_add_rms_norm, inputs, nbytes(*inputs[:2], *results))


def _plain_rope(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    c, s = cos[positions, None], sin[positions, None]
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * c - b * s, b * c + a * s], -1 if interleaved else -2).flatten(-2).to(x.dtype)


def _rope(device: str, small: bool, interleaved: bool) -> Setup:
    t, h, d = (7, 3, 32) if small else (16384, 32, 128)
    x, out, angles = randn(device, t, h, d), unwritten(device, t, h, d), randn(device, 4096, d // 2, dtype=F32)
    inputs = x, torch.arange(t, device=device) % 4096, angles.cos(), angles.sin()
    return Setup(
        giving(out, kernels.rope, *inputs, out, interleaved=interleaved),
        partial(_plain_rope, interleaved=interleaved),
        inputs,
        lambda: compiled(_plain_rope)(*inputs, interleaved),
        bytes_moved=nbytes(x, out),
    )


def _plain_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _softmax(device: str, small: bool) -> Setup:
    x = randn(device, 37 if small else 262144, 197)
    return _against_compiled(partial(softmax, x), _plain_softmax, [x], 2 * x.nbytes)


CASES = [
    Everyday("transpose, against torch.compile", _transpose),
    Everyday("add_rms_norm_fp8, against torch.compile", _add_rms_norm),
    Everyday("rope_half, against torch.compile", partial(_rope, interleaved=False)),
    Everyday("rope_interleaved, against torch.compile", partial(_rope, interleaved=True)),
    Everyday("softmax 262144x197, against torch.compile", _softmax),
]
