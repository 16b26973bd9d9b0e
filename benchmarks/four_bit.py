"""The products of `examples/gptq.py` and `examples/mxfp4.py`, on weights that do not fit the L2 cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from examples import gptq, mxfp4

from .everyday.case import BF16, Everyday, Setup, giving, nbytes, randn, unwritten


def _setup(
    kernel: Any, x: Tensor, taken: Sequence[Tensor], stored: Sequence[Tensor], dense: Callable[..., Tensor]
) -> Setup:
    """The kernel has the weights as `taken`, and `dense(*stored, dtype)` is `[outputs, inputs]`."""
    weight, few = dense(*stored, BF16).contiguous(), len(x) <= 16
    out = unwritten(x.device.type, len(x), len(weight))
    return Setup(
        giving(out, kernel, x, *taken, out),
        lambda x, *stored: linear(x, dense(*stored, x.dtype)),
        [x, *stored],
        partial(linear, x, weight),
        flops=None if few else 2 * x.numel() * len(weight),
        bytes_moved=nbytes(x, out, *taken) if few else None,
    )


def _gptq(device: str, small: bool, m: int, n: int, k: int) -> Setup:
    m, n, k = (min(m, 70), 128, 256) if small else (m, n, k)
    stored = gptq.checkpoint(k, n, device)
    kernel, taken = (gptq.gptq_decode, gptq.repacked(*stored)) if m <= 16 else (gptq.gptq_linear, stored)
    return _setup(kernel, randn(device, m, k), taken, stored, lambda *parts: gptq.dequantised(*parts).T)


def _mxfp4(device: str, small: bool) -> Setup:
    n, k = (128, 512) if small else (28672, 8192)
    stored = mxfp4.checkpoint(randn(device, n, k, scale=0.02))
    return _setup(mxfp4.mxfp4_decode, randn(device, 16, k), mxfp4.repacked(*stored), stored, mxfp4.dequantised)


CASES = [
    Everyday("gptq 16x28672x8192", partial(_gptq, m=16, n=28672, k=8192)),
    Everyday("gptq 4096x14336x4096", partial(_gptq, m=4096, n=14336, k=4096)),
    Everyday("mxfp4 16x28672x8192", _mxfp4),
]
