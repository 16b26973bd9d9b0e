"""The products of `examples/gptq.py` and `examples/mxfp4.py`, on weights that do not fit the L2 cache.

Their speed hangs on how workgroups fill the multiprocessors, so each is tuned among a few tiles on its first call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

import wavegen as wg
from examples import gptq, mxfp4
from examples.gptq import K, M, N

from .everyday.case import BF16, Everyday, Setup, giving, nbytes, randn, unwritten

FEW_ROWS = [
    {"grid": {N: 64}, "loop": {K: 64}, "stages": 8},
    {"grid": {N: 128}, "waves": 8, "stages": 8},
    {"grid": {N: 256}, "waves": 16, "stages": 8},
    {"grid": {N: 256}, "waves": 16, "stages": 8, "cluster": 1},
    {"grid": {N: 256}, "loop": {K: 64}, "waves": 16, "stages": 8},
]
MANY_ROWS = [{"stages": 5}, {"cluster": 1}, {"grid": {M: 128, N: 128}, "loop": {K: 128}}]


def _setup(
    kernel: Any, x: Tensor, weights: Sequence[Tensor], dense: Callable[..., Tensor], outputs: int, small: bool
) -> Setup:
    """`dense(*weights, dtype)` is `[outputs, inputs]`."""
    out, few = unwritten(x.device.type, len(x), outputs), len(x) <= 16
    tuned = kernel if small else wg.autotune(kernel, candidates=FEW_ROWS if few else MANY_ROWS)
    return Setup(
        giving(out, tuned, x, *(weight.flatten(1) for weight in weights), out),
        lambda x, *weights: linear(x, dense(*weights, x.dtype)),
        [x, *weights],
        partial(linear, x, dense(*weights, BF16).contiguous()),
        flops=None if few else 2 * x.numel() * outputs,
        bytes_moved=nbytes(x, out, *weights) if few else None,
    )


def _gptq(device: str, small: bool, m: int, n: int, k: int) -> Setup:
    m, n, k = (min(m, 70), 128, 256) if small else (m, n, k)
    kernel, weights = gptq.gptq_decode if m <= 16 else gptq.gptq_linear, gptq.checkpoint(k, n, device)
    return _setup(kernel, randn(device, m, k), weights, lambda *parts: gptq.dequantised(*parts).T, n, small)


def _mxfp4(device: str, small: bool) -> Setup:
    n, k = (128, 512) if small else (28672, 8192)
    weights = mxfp4.checkpoint(randn(device, n, k, scale=0.02))
    return _setup(mxfp4.mxfp4_linear, randn(device, 16, k), weights, mxfp4.dequantised, n, small)


CASES = [
    Everyday("gptq 16x28672x8192", partial(_gptq, m=16, n=28672, k=8192)),
    Everyday("gptq 4096x14336x4096", partial(_gptq, m=4096, n=14336, k=4096)),
    Everyday("mxfp4 16x28672x8192", _mxfp4),
]
