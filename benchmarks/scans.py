"""The examples that scan and rank: a gated linear recurrence, and a mixture-of-experts layer."""

from __future__ import annotations

from functools import partial

import torch

from examples import gated_recurrence, mixture_of_experts

from .everyday.case import BF16, Everyday, Setup, nbytes, randn


def _recurrence(device: str, small: bool, channels_last: bool) -> Setup:
    shape = (1, 8, 600) if small and not channels_last else (1, 72, 150) if small else (8, 4096, 4096)
    x, decay = randn(device, *shape), (randn(device, *shape) + 3).sigmoid()
    if channels_last:
        x, decay = (tensor.mT.contiguous().mT for tensor in (x, decay))
    moved = nbytes(x, decay, x)
    source, copy = (torch.empty(moved // 2, device=device, dtype=torch.uint8) for _ in range(2))
    ours = partial(gated_recurrence.gated_recurrence, x, decay)
    return Setup(ours, gated_recurrence.reference, [x, decay], partial(copy.copy_, source), bytes_moved=moved)


def _experts(device: str, small: bool) -> Setup:
    tokens, top, experts, width, inner = (150, 2, 3, 64, 32) if small else (8192, 8, 64, 2048, 768)
    layer = mixture_of_experts.random_layer(tokens, experts, width, inner, device, BF16)
    return Setup(
        partial(mixture_of_experts.mixture_of_experts, *layer, top=top),
        partial(mixture_of_experts.reference, top=top),
        layer,
        flops=6 * tokens * top * width * inner,
    )


CASES = [
    Everyday("gated recurrence 8x4096x4096, steps contiguous", partial(_recurrence, channels_last=False)),
    Everyday("gated recurrence 8x4096x4096, channels contiguous", partial(_recurrence, channels_last=True)),
    Everyday("mixture of experts, 8192 tokens, 8 of 64, 2048x768", _experts),
]
